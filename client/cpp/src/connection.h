// A client's calls, its streams and its lease, under one lock. One thread takes gRPC's events.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "channel.h"
#include "conversation.h"

namespace packcall::detail {

using Clock = std::chrono::steady_clock;

// Saturates, so that any duration can be a timeout.
Clock::time_point from_now(Seconds time);

// A stream, and the call that it carries.
struct Exchange {
  std::shared_ptr<Wire> wire;
  std::optional<v1::Hello> hello;
  Call* call = nullptr;
  // How many Call frames it carried before this call's.
  uint64_t earlier_calls = 0;
  // Its connection has been replaced, so it gets no further call.
  bool is_outdated = false;
  Clock::time_point heard, wrote;
};

// The connection does not own it, so arguments are destroyed on their caller's thread and outside the lock. It is
// cancelled before it is destroyed.
struct Call {
  Call(std::shared_ptr<Connection> owner, v1::Call header, Arguments arguments, bool iterates,
       std::optional<Ref> target);

  const std::shared_ptr<Connection> connection;
  const std::optional<Ref> target;
  Conversation conversation;
  // Whether max_concurrent_calls applies.
  const bool is_limited;
  Clock::time_point deadline = Clock::time_point::max();
  // Of an iteration: the thread that last asked for an item.
  std::thread::id reader;
  Exchange* exchange = nullptr;
  std::condition_variable changed;
};

class Connection {
 public:
  static std::shared_ptr<Connection> open(const std::string& address, Options options);
  Connection(const std::string& address, Options given);
  void close();

  uint64_t next_number() { return ++last_number_; }
  void start(Call& call, Mode mode);
  void cancel(Call& call, const char* why);
  // Runs `change` under the lock, and sends what it has made due.
  void update(Call& call, const std::function<void()>& change);
  // Waits until `is_done`, which runs under the lock, or the call's end. Returns false if `until` comes first.
  bool wait(Call& call, const std::function<bool()>& is_done, Clock::time_point until = Clock::time_point::max());

  const Options options;
  const std::shared_ptr<Lease> lease;

 private:
  void run();
  void sweep();
  void tend_lease();

  void supersede_older(const Call& call);
  void give_up(Call& call, Error error);
  void expire(Call& call);
  void settle(Call& call);
  void leave_line(const Call& call);
  void dispatch();
  void expect_an_answer();
  Exchange& free_exchange();
  void begin(Exchange& exchange);
  void detach(Call& call);
  void drop(Exchange& exchange);

  void on_frame(Exchange& exchange, v1::ExchangeResponse& frame);
  void on_end(Exchange& exchange, const std::optional<v1::Error>& error, const std::string& account);

  const std::string address_;
  std::atomic<uint64_t> last_number_ = 0;
  std::thread thread_;

  std::mutex mutex_;
  Channel channel_;
  std::list<Exchange> exchanges_;
  // Those that have not ended, by number.
  std::map<uint64_t, Call*> calls_;
  // By object and number: those that have no place on the server yet. Only an object's first may be sent.
  std::map<std::pair<std::string, uint64_t>, Call*> lines_;
  // By `is_limited` and number: those that wait only for a stream.
  std::map<std::pair<bool, uint64_t>, Call*> ready_;
  size_t limited_calls_ = 0;
  // Since when an answer has been expected, and nothing at all has come.
  std::optional<Clock::time_point> unanswered_since_;

  Seconds lease_time_{3};
  Clock::time_point next_renewal_, next_release_;

  bool has_connected_ = false, is_closed_ = false, has_stopped_ = false;
  std::condition_variable stopped_;
};

}  // namespace packcall::detail
