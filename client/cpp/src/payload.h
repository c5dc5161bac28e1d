// Values to and from a Payload and its chunks. No I/O.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lease.h"
#include "packcall/client.h"
#include "packcall/v1/exchange.pb.h"

namespace packcall::detail {

// Returns the text, or throws UnsupportedValue if it is not UTF-8.
const std::string& checked_text(const std::string& text);

// It points into the values that it holds, and copies their bytes only a chunk at a time.
class Outgoing {
 public:
  Outgoing(Arguments arguments, const Lease& lease);
  Outgoing(const Outgoing&) = delete;
  Outgoing& operator=(const Outgoing&) = delete;

  const v1::Payload& payload() const { return payload_; }
  // In the order of their ids.
  const std::vector<std::shared_ptr<StreamState>>& streams() const { return streams_; }
  // Of the tree and the body together.
  int64_t size() const { return payload_.tree_size() + payload_.body_size(); }

  bool has_chunk() const { return sent_ < size(); }
  // Appends the next Chunk to a serialized ExchangeRequest, as the field with this number.
  void append_chunk(std::string& message, int field);
  void rewind();

 private:
  class Encoder;

  const Arguments arguments_;
  v1::Payload payload_;
  std::vector<std::shared_ptr<StreamState>> streams_;
  std::string tree_;
  std::vector<std::string_view> parts_;
  int64_t sent_ = 0;
  size_t part_ = 0, sent_of_part_ = 0;
};

// Throws ProtocolError or BadArgument for what is malformed, and UnsupportedValue or LimitExceeded for what it
// cannot take.
class Incoming {
 public:
  Incoming(v1::Payload payload, const Options& options);

  int64_t size() const { return size_; }
  bool is_whole() const { return received_ == payload_.body_size() && payload_.tree_size() == 0; }
  void add(const v1::Chunk& chunk);
  List values(const std::shared_ptr<Lease>& lease) const;

 private:
  struct Part {
    int64_t end;
    std::shared_ptr<void> memory;
  };

  void plan_body();
  void find_segments(const v1::Value& wire, int depth);
  void add_segment(const v1::Segment& segment);
  Value decode(const v1::Value& wire, const std::shared_ptr<Lease>& lease) const;
  Tensor decode(const v1::Tensor& wire) const;
  std::string bytes_of(const v1::Segment& segment) const;

  v1::Payload payload_;
  int64_t size_ = 0;
  std::string tree_;
  // By where each begins.
  std::map<int64_t, Part> parts_;
  int64_t received_ = 0;
};

}  // namespace packcall::detail
