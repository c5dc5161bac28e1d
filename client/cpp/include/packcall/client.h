// Calls a packcall server. Every class here may be used from many threads at once, and none runs your code on a
// thread of its own.
#pragma once

#include <chrono>
#include <cstddef>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "packcall/error.h"
#include "packcall/tensor.h"
#include "packcall/value.h"

namespace packcall {

using Seconds = std::chrono::duration<double>;

// A keyword argument: client.call("add", 1, Keyword{"b", 2}).
struct Keyword {
  std::string name;
  Value value;
};

namespace detail {

class Connection;
struct Call;

struct Arguments {
  template <class... Args>
  static Arguments of(Args&&... args) {
    Arguments all;
    (all.add(std::forward<Args>(args)), ...);
    return all;
  }
  void add(Value value) { values.push_back(std::move(value)); }
  void add(Keyword keyword) { keywords.push_back(std::move(keyword)); }

  List values;
  std::vector<Keyword> keywords;
};

enum class Mode { kCall, kSubmit, kIterate };

}  // namespace detail

// A call under way. It is cancelled when its last copy is destroyed.
class [[nodiscard]] Future {
 public:
  explicit Future(std::shared_ptr<detail::Call> call) : call_(std::move(call)) {}

  // Waits for the result, or throws the call's Error.
  Value get() const;
  // Whether the call has ended, now or within this time.
  bool ready(Seconds within = Seconds(0)) const;
  // Ends the call at once with Cancelled, unless it has ended, and tells the server.
  void cancel() const;

 private:
  std::shared_ptr<detail::Call> call_;
};

// A generator's items, for a range-based `for`. The generator is closed when the last copy is destroyed.
class [[nodiscard]] Iteration {
 public:
  class Iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = Value;
    using difference_type = std::ptrdiff_t;
    using pointer = const Value*;
    using reference = const Value&;

    Iterator(const Iteration* source, std::optional<Value> item) : source_(source), item_(std::move(item)) {}
    const Value& operator*() const { return *item_; }
    Iterator& operator++() {
      item_ = source_->next();
      return *this;
    }
    bool operator==(const Iterator& other) const { return item_.has_value() == other.item_.has_value(); }
    bool operator!=(const Iterator& other) const { return !(*this == other); }

   private:
    const Iteration* source_;
    std::optional<Value> item_;
  };

  explicit Iteration(std::shared_ptr<detail::Call> call) : call_(std::move(call)) {}

  // Waits for an item, and is empty at the end. The call's Error is thrown after the items that came before it.
  std::optional<Value> next() const;
  void cancel() const;
  Iterator begin() const { return {this, next()}; }
  Iterator end() const { return {this, std::nullopt}; }

 private:
  std::shared_ptr<detail::Call> call_;
};

// An argument whose values follow. Pass it to one `submit` or `iterate`, then write to it and close it.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  // Cancels the call unless this was closed, so that the function never takes a part for the whole.
  ~Stream();

  // Waits until the server has room and the item is sent, after which its memory may change. Returns false if the
  // call has ended: its Future or Iteration says why.
  bool write(Value item);
  void close();

 private:
  friend class Value;
  std::shared_ptr<detail::StreamState> state_;
};

// A function or method, and how to call it. Each option returns a changed copy.
class [[nodiscard]] Function {
 public:
  Function(std::weak_ptr<detail::Connection> connection, std::string name, std::optional<Ref> target = std::nullopt)
      : connection_(std::move(connection)), name_(std::move(name)), target_(std::move(target)) {}

  // From the call's start to the end of its result or iteration.
  Function timeout(Seconds limit) const;
  // A newer such call takes the place of one that has not begun, which fails with Superseded.
  Function latest() const;
  // The result, or each item, stays on the server, and a Ref comes back.
  Function keep() const;
  // For the function to read, as current_call().metadata.
  Function metadata(std::map<std::string, std::string> entries) const;

  // Waits for the result.
  template <class... Args>
  Value operator()(Args&&... args) const {
    return Future(start(detail::Arguments::of(std::forward<Args>(args)...), detail::Mode::kCall)).get();
  }
  // These two return at once. They throw only if the call cannot be sent at all.
  template <class... Args>
  Future submit(Args&&... args) const {
    return Future(start(detail::Arguments::of(std::forward<Args>(args)...), detail::Mode::kSubmit));
  }
  template <class... Args>
  Iteration iterate(Args&&... args) const {
    return Iteration(start(detail::Arguments::of(std::forward<Args>(args)...), detail::Mode::kIterate));
  }

 private:
  std::shared_ptr<detail::Call> start(detail::Arguments arguments, detail::Mode mode) const;

  std::weak_ptr<detail::Connection> connection_;
  std::string name_;
  std::optional<Ref> target_;
  std::optional<Seconds> timeout_;
  bool latest_ = false;
  bool keep_ = false;
  std::map<std::string, std::string> metadata_;
};

struct Tls {
  // The contents of PEM files. With no `ca`, the system's roots are trusted.
  std::string ca, cert, key;
  // The name on the server's certificate, if that is not the address's host.
  std::string server_name;
};

struct Options {
  // Beyond loopback it needs `tls`, or `insecure`.
  std::string token;
  std::optional<Tls> tls;
  bool insecure = false;
  // For calls that set none.
  std::optional<Seconds> timeout;
  // A call fails once its server has sent nothing for this long, not even a heartbeat.
  Seconds silence{60};
  // Further calls wait in the client. Iterations, and calls with a Stream, don't count.
  size_t max_concurrent_calls = 64;
  // A larger result is a RemoteError of the kind "LimitExceeded". The default is half of the machine's memory.
  std::optional<size_t> max_result_bytes;
  // The same, for the part of a result that is separate values.
  size_t max_tree_bytes = size_t{32} << 20;
};

class Client {
 public:
  // The address is HOST:PORT or unix:PATH. This does not wait: calls connect, and connect again, as they need to.
  explicit Client(const std::string& address, Options options = {});
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  // Cancels its calls and releases its refs.
  ~Client();

  Function function(std::string name) const { return {connection_, std::move(name)}; }
  template <class... Args>
  Value call(std::string name, Args&&... args) const {
    return function(std::move(name))(std::forward<Args>(args)...);
  }
  // Stores a value on the server.
  Ref put(Value value, const std::optional<Engine>& engine = std::nullopt) const;

 private:
  std::shared_ptr<detail::Connection> connection_;
};

template <class... Args>
Value Ref::call(std::string method, Args&&... args) const {
  return function(std::move(method))(std::forward<Args>(args)...);
}

}  // namespace packcall
