// All that touches gRPC. Any thread may start an operation under its owner's lock, and the handler runs in `poll`.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "packcall/client.h"
#include "packcall/v1/exchange.pb.h"

namespace packcall::detail {

// One Exchange stream.
class Wire {
 public:
  struct Handlers {
    // A message that cannot be parsed arrives as a frame of no kind.
    std::function<void(v1::ExchangeResponse&)> on_frame;
    std::function<void()> on_writable;
    // The server's own Error, if it gave one, and gRPC's account of the end.
    std::function<void(const std::optional<v1::Error>&, const std::string&)> on_end;
  };

  virtual ~Wire() = default;
  virtual bool is_writable() const = 0;
  virtual void write(std::string message) = 0;
  // No handler runs after this.
  virtual void cancel() = 0;
};

class Channel {
 public:
  // Throws BadArgument for an address or credentials that cannot work, or are not safe.
  Channel(const std::string& address, const Options& options, std::string route);
  ~Channel();

  // Later RPCs get a new connection. Those under way keep theirs.
  void redial();
  std::shared_ptr<Wire> open(Wire::Handlers handlers);
  // A unary RPC. The handler learns whether the server answered, if only with an error.
  void ask(const std::string& method, const std::string& request, Seconds timeout, std::function<void(bool)> on_done);
  void cancel_questions();

  // Waits, with the lock released, for at most this long, and runs at most one handler.
  void poll(std::unique_lock<std::mutex>& lock, Seconds timeout);
  bool is_idle() const;

 private:
  struct State;
  class Stream;

  const std::unique_ptr<State> state_;
};

}  // namespace packcall::detail
