#include "connection.h"

#include <unistd.h>

#include <algorithm>
#include <random>

namespace packcall::detail {
namespace {

using namespace std::chrono_literals;

// One sweep serves all that needs a clock. A thread that waits for a call keeps its deadline to the moment.
constexpr auto kSweepEvery = 50ms;
constexpr auto kHeartbeatEvery = 5s;
constexpr auto kIdleStreamLife = 60s;
// TCP can take minutes to notice that a lost network is back. A new connection does not.
constexpr auto kRedialAfter = 4s;
constexpr auto kQuestionTimeout = 10s;
constexpr auto kAskAgainAfter = 500ms;
constexpr auto kCloseTimeout = 1s;

std::string random_id() {
  std::random_device source;
  std::string id(32, '0');
  for (char& digit : id) digit = "0123456789abcdef"[source() % 16];
  return id;
}

Options completed(Options options) {
  if (options.max_concurrent_calls == 0) throw BadArgument("max_concurrent_calls is 0");
  if (!(options.silence >= 2s)) throw BadArgument("silence is under 2 s, and heartbeats come only each second");
  if (!options.max_result_bytes) {
    options.max_result_bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE));
  }
  return options;
}

uint64_t number_of(const Call& call) { return call.conversation.call().number(); }
std::pair<bool, uint64_t> rank_of(const Call& call) { return {call.is_limited, number_of(call)}; }

void write_if_due(Exchange& exchange) {
  if (exchange.call == nullptr || !exchange.wire->is_writable()) return;
  if (std::optional<std::string> message = exchange.call->conversation.next_message()) {
    exchange.wire->write(std::move(*message));
    exchange.wrote = Clock::now();
  }
}

}  // namespace

Clock::time_point from_now(Seconds time) {
  if (time > 24h * 365 * 100) return Clock::time_point::max();
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(time > 0s ? time : 0s);
}

Call::Call(std::shared_ptr<Connection> owner, v1::Call header, Arguments arguments, bool iterates,
           std::optional<Ref> target)
    : connection(std::move(owner)),
      target(std::move(target)),
      conversation(std::move(header), std::move(arguments), iterates, connection->lease, connection->options),
      is_limited(!iterates && conversation.arguments().streams().empty()) {}

std::shared_ptr<Connection> Connection::open(const std::string& address, Options options) {
  auto connection = std::make_shared<Connection>(address, std::move(options));
  connection->lease->connection = connection;
  connection->thread_ = std::thread([connection] { connection->run(); });
  return connection;
}

// With a route of its own, a proxy that hashes it keeps this client on the replica that has its refs.
Connection::Connection(const std::string& address, Options given)
    : options(completed(std::move(given))),
      lease(std::make_shared<Lease>(random_id())),
      address_(address),
      channel_(address, options, random_id()) {}

void Connection::close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  while (!calls_.empty()) give_up(*calls_.begin()->second, Cancelled("the client was closed"));
  while (!exchanges_.empty()) drop(exchanges_.front());
  channel_.cancel_questions();
  if (has_connected_) {
    v1::CloseLeaseRequest request;
    request.set_lease(lease->id);
    channel_.ask("CloseLease", request.SerializeAsString(), kCloseTimeout, [](bool /*answered*/) {});
  }
  // gRPC cannot end a write to a peer that has stopped reading. The thread then stays until the socket fails.
  const bool has_stopped = stopped_.wait_for(lock, 2 * kCloseTimeout, [this] { return has_stopped_; });
  lock.unlock();
  has_stopped ? thread_.join() : thread_.detach();
}

void Connection::start(Call& call, Mode mode) {
  const std::lock_guard lock(mutex_);
  if (is_closed_) call.conversation.give_up(Cancelled("the client was closed"));
  if (call.conversation.has_ended()) return;
  const v1::Call& header = call.conversation.call();
  if (header.latest() != 0) supersede_older(call);
  // With this, the server refuses a call that could only run after a generator which its own thread is reading.
  for (const Exchange& exchange : exchanges_) {
    if (mode == Mode::kCall && exchange.call != nullptr && exchange.call->reader == std::this_thread::get_id()) {
      call.conversation.note_unread(exchange.call->conversation);
    }
  }
  if (mode == Mode::kIterate) call.reader = std::this_thread::get_id();
  calls_.emplace(header.number(), &call);
  const auto first = lines_.lower_bound({header.ref(), 0});
  const bool has_line = first != lines_.end() && first->first.first == header.ref();
  if (header.wants_receipt()) lines_.emplace(std::pair(header.ref(), header.number()), &call);
  if (!has_line) ready_.emplace(rank_of(call), &call);
  dispatch();
}

void Connection::cancel(Call& call, const char* why) {
  const std::lock_guard lock(mutex_);
  if (call.conversation.has_ended()) return;
  give_up(call, Cancelled(why));
  dispatch();
}

void Connection::update(Call& call, const std::function<void()>& change) {
  const std::lock_guard lock(mutex_);
  change();
  settle(call);
}

bool Connection::wait(Call& call, const std::function<bool()>& is_done, Clock::time_point until) {
  std::unique_lock lock(mutex_);
  while (!is_done() && !call.conversation.has_ended()) {
    const Clock::time_point now = Clock::now();
    if (now >= call.deadline) {
      expire(call);
      dispatch();
    } else if (now >= until) {
      return false;
    } else {
      call.changed.wait_until(lock, std::min({until, call.deadline, now + 1h}));
    }
  }
  return true;
}

void Connection::run() {
  std::unique_lock lock(mutex_);
  Clock::time_point next_sweep;
  while (!is_closed_ || !channel_.is_idle()) {
    channel_.poll(lock, kSweepEvery);
    if (!is_closed_ && Clock::now() >= next_sweep) {
      sweep();
      tend_lease();
      next_sweep = Clock::now() + kSweepEvery;
    }
    dispatch();
  }
  has_stopped_ = true;
  stopped_.notify_all();
}

void Connection::sweep() {
  const Clock::time_point now = Clock::now();
  for (auto next = calls_.begin(); next != calls_.end();) {
    Call& call = *next++->second;
    if (now >= call.deadline) expire(call);
  }
  for (auto next = exchanges_.begin(); next != exchanges_.end();) {
    Exchange& exchange = *next++;
    if (exchange.call == nullptr) {
      if (now - exchange.wrote > kIdleStreamLife) drop(exchange);
    } else if (now - exchange.heard > options.silence) {
      on_end(exchange, std::nullopt, "the server has gone silent");
    } else if (now - exchange.wrote > kHeartbeatEvery && exchange.hello && exchange.wire->is_writable()) {
      v1::ExchangeRequest frame;
      frame.mutable_heartbeat();
      exchange.wire->write(frame.SerializeAsString());
      exchange.wrote = now;
    }
  }
}

void Connection::tend_lease() {
  const Clock::time_point now = Clock::now();
  // A result's refs exist on the server from before its body is sent.
  const bool may_be_getting_refs = std::any_of(exchanges_.begin(), exchanges_.end(), [&](const Exchange& exchange) {
    return exchange.call != nullptr && exchange.call->conversation.is_receiving_body();
  });
  if (now >= next_renewal_ && (lease->live_refs > 0 || may_be_getting_refs)) {
    v1::RenewLeaseRequest request;
    request.set_lease(lease->id);
    next_renewal_ = from_now(lease_time_ / 3);
    expect_an_answer();
    channel_.ask("RenewLease", request.SerializeAsString(), kQuestionTimeout, [this](bool answered) {
      if (answered) return unanswered_since_.reset();
      next_renewal_ = std::min(next_renewal_, from_now(kAskAgainAfter));
    });
  }
  if (now < next_release_) return;
  v1::ReleaseRequest owed = lease->take_owed();
  if (owed.refs().empty() && owed.abandoned().empty()) return;
  owed.set_lease(lease->id);
  next_release_ = Clock::time_point::max();
  channel_.ask("Release", owed.SerializeAsString(), kQuestionTimeout, [this, owed](bool answered) {
    if (!answered) lease->owe_again(owed);
    next_release_ = from_now(answered ? 0ms : kAskAgainAfter);
  });
}

// The server does this for the calls that it has. Those that still wait here need not be sent first.
void Connection::supersede_older(const Call& call) {
  const v1::Call& header = call.conversation.call();
  for (auto next = calls_.begin(); next != calls_.lower_bound(header.number());) {
    Call& older = *next++->second;
    const v1::Call& its = older.conversation.call();
    if (older.exchange == nullptr && its.latest() != 0 && its.function() == header.function() &&
        its.ref() == header.ref()) {
      give_up(older, Superseded("a newer call took this one's place"));
    }
  }
}

void Connection::give_up(Call& call, Error error) {
  call.conversation.give_up(std::move(error));
  settle(call);
}

void Connection::expire(Call& call) {
  give_up(call, DeadlineExceeded("the call of \"" + call.conversation.call().function() + "\" timed out"));
}

// Acts on whatever has changed in the call's conversation.
void Connection::settle(Call& call) {
  if (call.exchange != nullptr) write_if_due(*call.exchange);
  if (call.conversation.has_place()) leave_line(call);
  if (call.conversation.has_ended()) {
    calls_.erase(number_of(call));
    ready_.erase(rank_of(call));
    if (Exchange* const exchange = call.exchange) {
      detach(call);
      if (!call.conversation.left_stream_clean() || !exchange->hello || exchange->is_outdated) drop(*exchange);
    }
  }
  call.changed.notify_all();
}

void Connection::leave_line(const Call& call) {
  const std::string& object = call.conversation.call().ref();
  if (lines_.erase({object, number_of(call)}) == 0) return;
  // Threads can start their calls out of the order of their numbers, so the one that leaves need not be the first.
  const bool had_the_turn = call.exchange != nullptr || ready_.count(rank_of(call)) > 0;
  const auto next = lines_.lower_bound({object, 0});
  if (had_the_turn && next != lines_.end() && next->first.first == object) {
    ready_.emplace(rank_of(*next->second), next->second);
  }
}

void Connection::dispatch() {
  while (!ready_.empty()) {
    Call& call = *ready_.begin()->second;
    if (call.is_limited && limited_calls_ >= options.max_concurrent_calls) return;
    ready_.erase(ready_.begin());
    Exchange& exchange = free_exchange();
    exchange.call = &call;
    exchange.heard = Clock::now();
    call.exchange = &exchange;
    if (call.is_limited) ++limited_calls_;
    if (exchange.hello) begin(exchange);
  }
}

void Connection::expect_an_answer() {
  if (unanswered_since_ && Clock::now() - *unanswered_since_ > kRedialAfter) {
    channel_.redial();
    unanswered_since_.reset();
    for (auto next = exchanges_.begin(); next != exchanges_.end();) {
      Exchange& exchange = *next++;
      exchange.is_outdated = true;
      if (exchange.call == nullptr) drop(exchange);
    }
  }
  if (!unanswered_since_) unanswered_since_ = Clock::now();
}

Exchange& Connection::free_exchange() {
  expect_an_answer();
  for (Exchange& exchange : exchanges_) {
    if (exchange.call == nullptr) return exchange;
  }
  Exchange& exchange = exchanges_.emplace_back();
  exchange.wire = channel_.open({
      [this, &exchange](v1::ExchangeResponse& frame) { on_frame(exchange, frame); },
      [this, &exchange] {
        if (exchange.call != nullptr) settle(*exchange.call);
      },
      [this, &exchange](const auto& error, const std::string& account) { on_end(exchange, error, account); },
  });
  return exchange;
}

void Connection::begin(Exchange& exchange) {
  Call& call = *exchange.call;
  const Seconds left = call.deadline - Clock::now();
  if (left <= 0s) return expire(call);
  call.conversation.begin(*exchange.hello, call.deadline == Clock::time_point::max() ? 0 : left.count());
  settle(call);
}

void Connection::detach(Call& call) {
  Exchange& exchange = *std::exchange(call.exchange, nullptr);
  exchange.call = nullptr;
  if (call.conversation.has_sent_frame()) ++exchange.earlier_calls;
  if (call.is_limited) --limited_calls_;
}

void Connection::drop(Exchange& exchange) {
  exchange.wire->cancel();
  exchanges_.remove_if([&](const Exchange& other) { return &other == &exchange; });
}

void Connection::on_frame(Exchange& exchange, v1::ExchangeResponse& frame) {
  exchange.heard = Clock::now();
  if (!exchange.is_outdated) unanswered_since_.reset();
  if (frame.has_heartbeat()) return;
  if (exchange.call == nullptr) return drop(exchange);
  Call& call = *exchange.call;
  if (frame.has_goodbye()) {
    if (frame.goodbye().calls_started() <= exchange.earlier_calls) call.conversation.take_back();
    on_end(exchange, std::nullopt, "the server said goodbye");
  } else if (exchange.hello) {
    call.conversation.receive(frame);
    settle(call);
  } else if (frame.hello().protocol_version() == 1) {
    exchange.hello = frame.hello();
    has_connected_ = true;
    if (frame.hello().lease_seconds() > 0) lease_time_ = std::min<Seconds>(Seconds(frame.hello().lease_seconds()), 24h);
    next_renewal_ = std::min(next_renewal_, from_now(lease_time_ / 3));
    begin(exchange);
  } else {
    give_up(call, ProtocolError(address_ + " does not speak version 1 of the protocol"));
  }
}

void Connection::on_end(Exchange& exchange, const std::optional<v1::Error>& error, const std::string& account) {
  if (exchange.call == nullptr) return drop(exchange);
  Call& call = *exchange.call;
  exchange.is_outdated = true;
  if (call.conversation.may_have_run()) {
    give_up(call, error ? decode_error(*error) : OutcomeUnknown("lost the call to " + address_ + ": " + account));
  } else if (exchange.earlier_calls == 0) {
    give_up(call, error ? decode_error(*error) : Unavailable("cannot reach " + address_ + ": " + account));
  } else {
    // The stream ended as it was being used again, which says little about the server. Another gets the call.
    call.conversation.take_back();
    detach(call);
    drop(exchange);
    ready_.emplace(rank_of(call), &call);
  }
}

}  // namespace packcall::detail
