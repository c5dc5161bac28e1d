#include "conversation.h"

#include <algorithm>

namespace packcall::detail {
namespace {

using Frame = v1::ExchangeResponse;

// How far a generator may run ahead of its reader.
constexpr uint32_t kItemsAhead = 16;
constexpr uint32_t kMostItemsAhead = 1024;
constexpr uint64_t kBytesAhead = 64 << 20;

bool has_feature(const v1::Hello& hello, const std::string& name) {
  return std::find(hello.features().begin(), hello.features().end(), name) != hello.features().end();
}

// What went wrong with a frame, as the caller should see it: the function ran, if its result is merely unwelcome.
Error error_of_receiving(const Error& error) {
  if (error.code != Code::kUnsupportedValue && error.code != Code::kLimitExceeded) {
    return ProtocolError(std::string("the server broke the protocol: ") + error.what());
  }
  Error remote(Code::kRemoteError, std::string("the result cannot be received: ") + error.what());
  remote.kind = error.code == Code::kLimitExceeded ? "LimitExceeded" : "UnsupportedValue";
  return remote;
}

Error wrong_way(const char* message) {
  Error error(Code::kBadArgument, message);
  error.ran = true;
  return error;
}

}  // namespace

Error decode_error(const v1::Error& wire) {
  const auto is_known = [](int code) { return code > 0 && code <= static_cast<int>(Code::kSuperseded); };
  const int code = is_known(wire.finer_code()) ? wire.finer_code() : wire.code();
  Error error(is_known(code) ? Code{code} : Code::kOutcomeUnknown, wire.message());
  if (wire.has_ran()) error.ran = wire.ran();
  error.reason = wire.reason();
  error.kind = wire.kind();
  error.builtin = wire.builtin();
  error.traceback = wire.traceback();
  return error;
}

Conversation::Conversation(v1::Call call, Arguments arguments, bool iterates, std::shared_ptr<Lease> lease,
                           const Options& options)
    : call_(std::move(call)),
      arguments_(std::move(arguments), *lease),
      iterates_(iterates),
      lease_(std::move(lease)),
      options_(options),
      inputs_(arguments_.streams().size()) {
  call_.set_lease(lease_->id);
  call_.add_features("first_chunk");
}

void Conversation::begin(const v1::Hello& hello, double timeout_seconds) {
  // An older server would ignore these in silence.
  for (const auto& [feature, is_used] :
       {std::pair("latest", call_.latest() != 0), std::pair("metadata", !call_.metadata().empty()),
        std::pair("streams", !inputs_.empty())}) {
    if (is_used && !has_feature(hello, feature)) {
      return give_up(BadArgument(std::string("the server is too old for ") + feature));
    }
  }
  call_.set_timeout_seconds(timeout_seconds);
  lease_->release_with(call_);
  server_reads_first_chunk_ = has_feature(hello, "first_chunk");
  arguments_.rewind();
  sending_ = nullptr;
  incoming_.reset();
  for (Input& input : inputs_) input.end_was_sent = false;
  stage_ = Stage::kDue;
}

std::optional<std::string> Conversation::next_message() {
  if (has_ended_ || stage_ == Stage::kUnsent) return std::nullopt;
  std::string message;
  if (sending_ != nullptr) {
    sending_->append_chunk(message, v1::ExchangeRequest::kChunkFieldNumber);
  } else {
    const std::optional<v1::ExchangeRequest> frame = next_frame();
    if (!frame) return std::nullopt;
    message = frame->SerializeAsString();
    if (sending_ != nullptr && sending_->has_chunk() && server_reads_first_chunk_) {
      sending_->append_chunk(message, v1::ExchangeRequest::kFirstChunkFieldNumber);
    }
  }
  if (sending_ != nullptr && !sending_->has_chunk()) {
    sending_ = nullptr;
    stage_ = std::max(stage_, Stage::kSent);
    if (sending_from_ != nullptr) std::exchange(sending_from_, nullptr)->items.pop_front();
  }
  return message;
}

std::optional<v1::ExchangeRequest> Conversation::next_frame() {
  v1::ExchangeRequest frame;
  if (stage_ == Stage::kDue) {
    stage_ = Stage::kSending;
    sending_ = &arguments_;
    *frame.mutable_call() = call_;
    *frame.mutable_call()->mutable_arguments() = arguments_.payload();
    return frame;
  }
  if (const uint64_t items = items_allowed() - items_granted_; items > 0 || bytes_to_grant_ > 0) {
    frame.mutable_credit()->set_items(static_cast<uint32_t>(items));
    frame.mutable_credit()->set_bytes(std::exchange(bytes_to_grant_, 0));
    items_granted_ += items;
    return frame;
  }
  for (Input& input : inputs_) {
    const bool has_item = !input.items.empty() && input.items_allowed > 0 && input.bytes_sent < input.bytes_allowed;
    const bool has_end = input.items.empty() && input.is_closed && !input.end_was_sent;
    if (!has_item && !has_end) continue;
    v1::StreamItems& items = *frame.mutable_stream_items();
    items.set_stream(static_cast<uint32_t>(&input - inputs_.data()));
    items.set_end(has_end);
    input.end_was_sent = has_end;
    if (has_item) {
      sending_ = input.items.front();
      sending_from_ = &input;
      *items.mutable_payload() = sending_->payload();
      input.items_allowed -= 1;
      input.bytes_sent += static_cast<uint64_t>(sending_->size());
    }
    return frame;
  }
  return std::nullopt;
}

void Conversation::receive(Frame& frame) {
  try {
    take_frame(frame);
    if (frame.has_first_chunk() && !has_ended_) {
      if (!incoming_ || incoming_->is_whole()) throw ProtocolError("a chunk came outside a body");
      incoming_->add(frame.first_chunk());
    }
    if (incoming_ && incoming_->is_whole()) take_payload();
  } catch (const Error& error) {
    give_up(error_of_receiving(error));
  } catch (const std::bad_alloc&) {
    give_up(error_of_receiving(LimitExceeded("there is no memory for it")));
  }
}

void Conversation::take_frame(Frame& frame) {
  if (frame.has_chunk() != incoming_.has_value()) {
    throw ProtocolError(incoming_ ? "a frame came inside a body" : "a chunk came outside a body");
  }
  if (!may_have_run() && !frame.has_failure() && !frame.has_chunk()) throw ProtocolError("an answer came too early");
  switch (frame.frame_case()) {
    case Frame::kChunk: return incoming_->add(frame.chunk());
    case Frame::kReceipt: stage_ = std::max(stage_, Stage::kPlaced); return;
    case Frame::kIteration:
      if (stage_ == Stage::kIterating) throw ProtocolError("an iteration began twice");
      stage_ = Stage::kIterating;
      if (!iterates_) return give_up(wrong_way("the function is a generator: call it with iterate()"));
      items_ahead_ = frame.iteration().has_ahead() ? std::min(frame.iteration().ahead(), kMostItemsAhead) : kItemsAhead;
      bytes_to_grant_ = kBytesAhead;
      return;
    case Frame::kStreamCredit: {
      const v1::StreamCredit& credit = frame.stream_credit();
      if (credit.stream() >= inputs_.size()) throw ProtocolError("credit came for no stream");
      inputs_[credit.stream()].items_allowed += credit.items();
      inputs_[credit.stream()].bytes_allowed += credit.bytes();
      return;
    }
    case Frame::kItems:
      if (stage_ != Stage::kIterating) throw ProtocolError("an item came with no iteration");
      incoming_.emplace(std::move(*frame.mutable_items()->mutable_payload()), options_);
      break;
    case Frame::kResult: incoming_.emplace(std::move(*frame.mutable_result()->mutable_payload()), options_); break;
    case Frame::kFailure: incoming_.emplace(std::move(*frame.mutable_failure()->mutable_full_text()), options_); break;
    default: throw ProtocolError("a frame came that nothing asked for");
  }
  incoming_kind_ = frame.frame_case();
  incoming_error_ = frame.failure().error();
}

void Conversation::take_payload() {
  List values = incoming_->values(lease_);
  const auto size = static_cast<uint64_t>(incoming_->size());
  incoming_.reset();
  if (incoming_kind_ == Frame::kFailure) {
    if (values.size() == 2 && values[0].is<std::string>() && values[1].is<std::string>()) {
      incoming_error_.set_message(values[0].as<std::string>());
      incoming_error_.set_traceback(values[1].as<std::string>());
    }
    return end(decode_error(incoming_error_));
  }
  const bool ends_iteration = incoming_kind_ == Frame::kResult && stage_ == Stage::kIterating;
  if (values.size() != (ends_iteration ? 0 : 1)) throw ProtocolError("a payload has the wrong number of values");
  if (ends_iteration) return end(std::nullopt);
  if (incoming_kind_ == Frame::kItems) {
    items_.emplace_back(std::move(values[0]), size);
    ++items_received_;
  } else if (iterates_) {
    end(wrong_way("the function is no generator: call it without iterate()"));
  } else {
    result_ = std::move(values[0]);
    end(std::nullopt);
  }
}

// A generator starts at its first item, as Python's does, unless a Stream is waiting for it to read.
uint64_t Conversation::items_allowed() const {
  const bool has_started = stage_ == Stage::kIterating && (items_asked_ > 0 || !inputs_.empty());
  return has_started ? items_asked_ + items_ahead_ : 0;
}

void Conversation::note_unread(const Conversation& iteration) {
  v1::OpenIteration& open = *call_.add_reading();
  open.set_number(iteration.call_.number());
  open.set_credit(iteration.items_allowed());
}

std::optional<Value> Conversation::take_item() {
  if (items_.empty()) return std::nullopt;
  auto [item, size] = std::move(items_.front());
  items_.pop_front();
  bytes_to_grant_ += size;
  return std::move(item);
}

void Conversation::write(uint32_t stream, Outgoing& item) {
  if (inputs_[stream].is_closed) throw BadArgument("the Stream is closed");
  inputs_[stream].items.push_back(&item);
}

bool Conversation::is_queued(uint32_t stream, const Outgoing& item) const {
  const std::deque<Outgoing*>& items = inputs_[stream].items;
  return std::find(items.begin(), items.end(), &item) != items.end();
}

void Conversation::give_up(Error error) {
  if (has_ended_) return;
  if (!may_have_run()) error.ran = false;
  if (items_received_ > 0) error.ran = true;
  if (may_have_run()) lease_->abandon(call_.number(), items_received_);
  end(std::move(error));
  left_stream_clean_ = stage_ <= Stage::kDue;
}

void Conversation::end(std::optional<Error> error) {
  has_ended_ = true;
  left_stream_clean_ = sending_ == nullptr;
  error_ = std::move(error);
  incoming_.reset();
}

}  // namespace packcall::detail
