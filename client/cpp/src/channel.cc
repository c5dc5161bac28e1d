#include "channel.h"

#include <arpa/inet.h>
#include <grpc/support/time.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <set>

namespace packcall::detail {
namespace {

using Handler = std::function<void(bool)>;

constexpr const char* kService = "/packcall.v1.PackcallService/";

bool is_unix(const std::string& address) { return address.rfind("unix:", 0) == 0; }

bool is_local(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr number{};
  if (inet_pton(AF_INET, host.c_str(), &number) == 1) return ntohl(number.s_addr) >> 24U == 127;
  return is_unix(address) || host == "localhost" || host == "[::1]";
}

void check_settings(const std::string& address, const Options& options) {
  const std::string port = address.substr(address.rfind(':') + 1);
  const bool has_port = port != address && !port.empty() && port.find_first_not_of("0123456789") == std::string::npos;
  if (!is_unix(address) && (!has_port || address.find('/') != std::string::npos)) {
    throw BadArgument("the address \"" + address + "\" is neither HOST:PORT nor unix:PATH");
  }
  if (std::any_of(options.token.begin(), options.token.end(), [](char c) { return c <= ' ' || c > '~'; })) {
    throw BadArgument("the token has a space, a line break or a character that is not ASCII");
  }
  if (!options.token.empty() && !options.tls && !options.insecure && !is_local(address)) {
    throw BadArgument("the token would travel in clear: set `tls`, or `insecure` if the network is safe");
  }
  if (!options.tls) return;
  if (options.tls->cert.empty() != options.tls->key.empty()) throw BadArgument("`cert` and `key` go together");
  for (const std::string& pem : {options.tls->ca, options.tls->cert, options.tls->key}) {
    if (!pem.empty() && pem.find("-----BEGIN") == std::string::npos) {
      throw BadArgument("`ca`, `cert` and `key` take the contents of PEM files, not their paths");
    }
  }
}

gpr_timespec after(Seconds time) {
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(time).count();
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_micros(micros, GPR_TIMESPAN));
}

grpc::ByteBuffer to_buffer(std::string message) {
  auto* const kept = new std::string(std::move(message));
  const grpc::Slice slice(
      kept->data(), kept->size(), [](void* owner) { delete static_cast<std::string*>(owner); }, kept);
  return {&slice, 1};
}

}  // namespace

struct Channel::State {
  void* tag(Handler handler) {
    ++pending;
    return new Handler(std::move(handler));
  }

  void add_metadata(grpc::ClientContext& context) const {
    if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
    context.AddMetadata("packcall-route", route);
  }

  std::string target, token, route;
  std::shared_ptr<grpc::ChannelCredentials> credentials;
  grpc::ChannelArguments arguments;
  std::optional<grpc::GenericStub> stub;
  grpc::CompletionQueue queue;
  size_t pending = 0;
  std::set<grpc::ClientContext*> questions;
};

// Each of its operations keeps it alive. A read is always pending, so its end is seen at once.
class Channel::Stream : public Wire, public std::enable_shared_from_this<Stream> {
 public:
  Stream(State& state, Handlers handlers) : state_(state), handlers_(std::move(handlers)) {}

  void start() {
    state_.add_metadata(context_);
    rpc_ = state_.stub->PrepareCall(&context_, std::string(kService) + "Exchange", &state_.queue);
    rpc_->StartCall(then([this](bool ok) { ok ? read() : finish(); }));
  }  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): `poll` frees the tag.

  bool is_writable() const override { return is_writable_; }

  void write(std::string message) override {
    is_writable_ = false;
    rpc_->Write(to_buffer(std::move(message)), then([this](bool ok) {
                  // After a failure the read goes on, since a Goodbye may be on its way.
                  is_writable_ = ok && !is_finishing_;
                  if (is_writable_ && !is_cancelled_) handlers_.on_writable();
                }));
  }

  void cancel() override {
    is_cancelled_ = true;
    context_.TryCancel();
  }

 private:
  void* then(Handler handler) {
    return state_.tag([self = shared_from_this(), handler = std::move(handler)](bool ok) { handler(ok); });
  }

  void read() {
    rpc_->Read(&received_, then([this](bool ok) {
      if (!ok || is_cancelled_) return finish();
      v1::ExchangeResponse frame;
      if (grpc::ProtoBufferReader reader(&received_); !frame.ParseFromZeroCopyStream(&reader)) frame.Clear();
      received_.Clear();
      read();
      handlers_.on_frame(frame);
    }));
  }

  void finish() {
    is_finishing_ = true;
    is_writable_ = false;
    rpc_->Finish(&status_, then([this](bool /*ok*/) {
      if (is_cancelled_) return;
      std::optional<v1::Error> error;
      for (const auto& [name, value] : context_.GetServerTrailingMetadata()) {
        if (name == "packcall-error-bin" && !error.emplace().ParseFromString({value.begin(), value.end()}))
          error.reset();
      }
      handlers_.on_end(error, status_.ok() ? "the server ended the stream" : status_.error_message());
    }));
  }

  State& state_;
  const Handlers handlers_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> rpc_;
  grpc::ByteBuffer received_;
  grpc::Status status_;
  bool is_writable_ = true, is_finishing_ = false, is_cancelled_ = false;
};

Channel::Channel(const std::string& address, const Options& options, std::string route)
    : state_(std::make_unique<State>()) {
  check_settings(address, options);
  state_->target = is_unix(address) ? address : "dns:///" + address;
  state_->token = options.token;
  state_->route = std::move(route);
  const std::optional<Tls>& tls = options.tls;
  state_->credentials = tls ? grpc::SslCredentials({tls->ca, tls->key, tls->cert}) : grpc::InsecureChannelCredentials();
  grpc::ChannelArguments& arguments = state_->arguments;
  if (tls && !tls->server_name.empty()) arguments.SetSslTargetNameOverride(tls->server_name);
  // By default gRPC waits up to two minutes between tries, and half a minute before it looks a name up again.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Without this, a redial would get the same connection again.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (is_local(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  redial();
}

Channel::~Channel() = default;

void Channel::redial() {
  state_->stub.emplace(grpc::CreateCustomChannel(state_->target, state_->credentials, state_->arguments));
}

std::shared_ptr<Wire> Channel::open(Wire::Handlers handlers) {
  const auto stream = std::make_shared<Stream>(*state_, std::move(handlers));
  stream->start();
  return stream;
}

void Channel::ask(const std::string& method, const std::string& request, Seconds timeout, Handler on_done) {
  struct Question {
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> rpc;
    grpc::ByteBuffer answer;
    grpc::Status status;
  };
  const auto question = std::make_shared<Question>();
  state_->add_metadata(question->context);
  question->context.set_deadline(after(timeout));
  state_->questions.insert(&question->context);
  question->rpc =
      state_->stub->PrepareUnaryCall(&question->context, kService + method, to_buffer(request), &state_->queue);
  question->rpc->StartCall();
  void* const tag = state_->tag([this, question, on_done = std::move(on_done)](bool /*ok*/) {
    state_->questions.erase(&question->context);
    const grpc::StatusCode code = question->status.error_code();
    on_done(code != grpc::UNAVAILABLE && code != grpc::DEADLINE_EXCEEDED && code != grpc::CANCELLED);
  });
  question->rpc->Finish(&question->answer, &question->status, tag);
}

void Channel::cancel_questions() {
  for (grpc::ClientContext* context : state_->questions) context->TryCancel();
}

void Channel::poll(std::unique_lock<std::mutex>& lock, Seconds timeout) {
  void* tag = nullptr;
  bool ok = false;
  lock.unlock();
  const auto status = state_->queue.AsyncNext(&tag, &ok, after(timeout));
  lock.lock();
  if (status != grpc::CompletionQueue::GOT_EVENT) return;
  --state_->pending;
  (*std::unique_ptr<Handler>(static_cast<Handler*>(tag)))(ok);
}

bool Channel::is_idle() const { return state_->pending == 0; }

}  // namespace packcall::detail
