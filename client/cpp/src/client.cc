#include "packcall/client.h"

#include "connection.h"

namespace packcall {
namespace detail {

// Ties a Stream to the call that it was passed to.
struct StreamState {
  // The call, unless it has been dropped, and the stream's id in it.
  std::pair<std::shared_ptr<Call>, uint32_t> find() {
    const std::lock_guard lock(mutex);
    if (!id) throw BadArgument("pass a Stream to submit() or iterate() before you write to it or close it");
    return {call.lock(), *id};
  }

  std::mutex mutex;
  std::weak_ptr<Call> call;
  std::optional<uint32_t> id;
  std::atomic<bool> is_closed = false, is_destroyed = false;
};

}  // namespace detail

Value Future::get() const {
  call_->connection->wait(*call_, [] { return false; });
  if (const std::optional<Error>& error = call_->conversation.error()) error->raise();
  return call_->conversation.result();
}

bool Future::ready(Seconds within) const {
  return call_->connection->wait(
      *call_, [] { return false; }, detail::from_now(within));
}

void Future::cancel() const { call_->connection->cancel(*call_, "the call was cancelled"); }

std::optional<Value> Iteration::next() const {
  call_->connection->update(*call_, [&] {
    call_->reader = std::this_thread::get_id();
    call_->conversation.ask_for_item();
  });
  std::optional<Value> item;
  call_->connection->wait(*call_, [&] { return (item = call_->conversation.take_item()).has_value(); });
  if (item) {
    call_->connection->update(*call_, [] {});  // Gives its bytes back as credit.
  } else if (const std::optional<Error>& error = call_->conversation.error()) {
    error->raise();
  }
  return item;
}

void Iteration::cancel() const { call_->connection->cancel(*call_, "the iteration was cancelled"); }

Value::Value(const Stream& stream) : held_(stream.state_) {}

Stream::Stream() : state_(std::make_shared<detail::StreamState>()) {}

Stream::~Stream() {
  std::unique_lock lock(state_->mutex);
  state_->is_destroyed = true;
  const std::shared_ptr<detail::Call> call = state_->call.lock();
  lock.unlock();
  if (call && !state_->is_closed) call->connection->cancel(*call, "a Stream was destroyed before it was closed");
}

bool Stream::write(Value item) {
  const auto [call, id] = state_->find();
  if (!call) return false;
  detail::Outgoing outgoing(detail::Arguments::of(std::move(item)), *call->connection->lease);
  if (!outgoing.streams().empty()) throw UnsupportedValue("a Stream's item holds a Stream");
  detail::Conversation& conversation = call->conversation;
  call->connection->update(*call, [&, id = id] { conversation.write(id, outgoing); });
  bool is_sent = false;
  call->connection->wait(*call, [&, id = id] { return is_sent = !conversation.is_queued(id, outgoing); });
  return is_sent;
}

void Stream::close() {
  const auto [call, id] = state_->find();
  state_->is_closed = true;
  if (call) call->connection->update(*call, [&conversation = call->conversation, id = id] { conversation.close(id); });
}

Function Function::timeout(Seconds limit) const {
  Function changed = *this;
  changed.timeout_ = limit;
  return changed;
}

Function Function::latest() const {
  Function changed = *this;
  changed.latest_ = true;
  return changed;
}

Function Function::keep() const {
  Function changed = *this;
  changed.keep_ = true;
  return changed;
}

Function Function::metadata(std::map<std::string, std::string> entries) const {
  Function changed = *this;
  changed.metadata_ = std::move(entries);
  return changed;
}

std::shared_ptr<detail::Call> Function::start(detail::Arguments arguments, detail::Mode mode) const {
  const std::shared_ptr<detail::Connection> connection = connection_.lock();
  if (!connection) {
    Error closed(Code::kCancelled, "the client was closed");
    closed.ran = false;
    closed.raise();
  }
  const std::optional<Seconds> timeout = timeout_ ? timeout_ : connection->options.timeout;
  const auto deadline = timeout ? detail::from_now(*timeout) : detail::Clock::time_point::max();

  v1::Call header;
  header.set_number(connection->next_number());
  header.set_function(detail::checked_text(name_));
  if (target_) header.set_ref(target_->state().id_for(*connection->lease));
  header.set_wants_receipt(target_ && !name_.empty());
  header.set_keep(keep_);
  if (latest_) header.set_latest(header.number());
  for (const auto& [key, text] : metadata_) {
    (*header.mutable_metadata())[detail::checked_text(key)] = detail::checked_text(text);
  }

  auto call = std::make_shared<detail::Call>(connection, std::move(header), std::move(arguments),
                                             mode == detail::Mode::kIterate, target_);
  call->deadline = deadline;
  uint32_t id = 0;
  for (const auto& stream : call->conversation.arguments().streams()) {
    if (mode == detail::Mode::kCall) throw BadArgument("a call that waits cannot write a Stream: use submit()");
    const std::lock_guard lock(stream->mutex);
    if (stream->id || stream->is_destroyed) throw BadArgument("a Stream can be passed only once, and while it exists");
    stream->id = id++;
    stream->call = call;
  }
  // The last Future or Iteration cancels the call, even while a Stream that is being written keeps it alive.
  std::shared_ptr<detail::Call> handle(call.get(), [call](detail::Call* /*same*/) mutable {
    call->connection->cancel(*call, "the call was dropped");
    call.reset();
  });
  connection->start(*call, mode);
  return handle;
}

Function Ref::function(std::string name) const { return {state_->lease->connection, std::move(name), *this}; }

Value Ref::fetch() const { return Function(state_->lease->connection, "packcall.fetch")(*this); }

const std::string& Ref::type_name() const { return state_->type_name; }

Client::Client(const std::string& address, Options options)
    : connection_(detail::Connection::open(address, std::move(options))) {}

Client::~Client() { connection_->close(); }

Ref Client::put(Value value, const std::optional<Engine>& engine) const {
  return call("packcall.put", std::move(value), engine).as<Ref>();
}

}  // namespace packcall
