// One call's side of exchange.proto: frames in, messages out. No I/O, no clock and no lock.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lease.h"
#include "payload.h"

namespace packcall::detail {

Error decode_error(const v1::Error& wire);

class Conversation {
 public:
  // `call` has all but its arguments and its timeout.
  Conversation(v1::Call call, Arguments arguments, bool iterates, std::shared_ptr<Lease> lease, const Options& options);

  // Starts on a stream, or starts again on another if the server never took the call up.
  void begin(const v1::Hello& hello, double timeout_seconds);
  // A serialized ExchangeRequest, if one is due.
  std::optional<std::string> next_message();
  // Takes any frame but a Heartbeat or Goodbye. One that is wrong ends the call.
  void receive(v1::ExchangeResponse& frame);
  // Ends the call from this side, and works out whether it ran.
  void give_up(Error error);
  // The stream has ended, and the server is known not to have taken the call up.
  void take_back() { stage_ = Stage::kUnsent; }

  void ask_for_item() { ++items_asked_; }
  std::optional<Value> take_item();
  // Tells the server that a generator gets no more credit until this call has ended.
  void note_unread(const Conversation& iteration);
  // The item must live until it is no longer queued, or the call has ended.
  void write(uint32_t stream, Outgoing& item);
  bool is_queued(uint32_t stream, const Outgoing& item) const;
  void close(uint32_t stream) { inputs_[stream].is_closed = true; }

  const v1::Call& call() const { return call_; }
  const Outgoing& arguments() const { return arguments_; }
  bool has_sent_frame() const { return stage_ >= Stage::kSending; }
  bool may_have_run() const { return stage_ >= Stage::kSent; }
  // Whether a later call to its object is sure to run after it.
  bool has_place() const { return stage_ >= Stage::kPlaced || has_ended_; }
  bool is_receiving_body() const { return incoming_.has_value(); }
  bool has_ended() const { return has_ended_; }
  // Whether it has ended so that its stream can carry another call.
  bool left_stream_clean() const { return left_stream_clean_; }
  const Value& result() const { return result_; }
  const std::optional<Error>& error() const { return error_; }

 private:
  enum class Stage { kUnsent, kDue, kSending, kSent, kPlaced, kIterating };
  struct Input {
    std::deque<Outgoing*> items;
    uint64_t items_allowed = 0, bytes_allowed = 0, bytes_sent = 0;
    bool is_closed = false, end_was_sent = false;
  };

  uint64_t items_allowed() const;
  std::optional<v1::ExchangeRequest> next_frame();
  void take_frame(v1::ExchangeResponse& frame);
  void take_payload();
  void end(std::optional<Error> error);

  v1::Call call_;
  Outgoing arguments_;
  const bool iterates_;
  const std::shared_ptr<Lease> lease_;
  const Options& options_;

  Stage stage_ = Stage::kUnsent;
  bool server_reads_first_chunk_ = false;
  std::vector<Input> inputs_;
  // The payload whose chunks are being sent, and the input whose first item it is, if it is not the arguments.
  Outgoing* sending_ = nullptr;
  Input* sending_from_ = nullptr;
  uint64_t items_asked_ = 0, items_ahead_ = 0, items_granted_ = 0, bytes_to_grant_ = 0;

  // The payload whose chunks are being received, the kind of frame that it came in, and that frame's error.
  std::optional<Incoming> incoming_;
  v1::ExchangeResponse::FrameCase incoming_kind_{};
  v1::Error incoming_error_;
  // Each with the bytes of credit that it took.
  std::deque<std::pair<Value, uint64_t>> items_;
  uint64_t items_received_ = 0;

  bool has_ended_ = false, left_stream_clean_ = false;
  Value result_;
  std::optional<Error> error_;
};

}  // namespace packcall::detail
