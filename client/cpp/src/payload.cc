#include "payload.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <set>
#include <sstream>

#include "memory.h"

namespace packcall::detail {
namespace {

constexpr int kMaxDepth = 30;
constexpr int64_t kChunkBytes = 2 << 20;
// With a chunk, a frame's values stay well within gRPC's 4 MiB.
constexpr size_t kFrameBytes = 1 << 20;
// Larger values go in the body, and so do all once this much is in the tree.
constexpr size_t kInlineBytes = 4 << 10;
constexpr size_t kAllInlineBytes = 256 << 10;

bool is_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const auto first = static_cast<uint8_t>(text[at++]);
    if (first < 0x80) continue;
    const size_t more = first >= 0xF0 ? 3 : first >= 0xE0 ? 2 : 1;
    if (first < 0xC2 || first > 0xF4 || text.size() - at < more) return false;
    uint32_t point = first & (0x3FU >> more);
    for (const char next : text.substr(at, more)) {
      if ((next & 0xC0) != 0x80) return false;
      point = point << 6U | (static_cast<uint8_t>(next) & 0x3FU);
    }
    at += more;
    const bool is_overlong = (more == 2 && point < 0x800) || (more == 3 && point < 0x10000);
    if (is_overlong || point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF)) return false;
  }
  return true;
}

void check_depth(int depth) {
  if (depth > kMaxDepth) throw LimitExceeded("values nest more than " + std::to_string(kMaxDepth) + " deep");
}

void check_elements(const Tensor& tensor) {
  if (tensor.dtype().code == DType::kBool) {
    const auto* first = static_cast<const uint8_t*>(tensor.bytes());
    if (std::any_of(first, first + tensor.byte_size(), [](uint8_t byte) { return byte > 1; })) {
      throw BadArgument("a tensor of bool has a byte that is neither 0 nor 1");
    }
  } else if (tensor.dtype().code == DType::kText) {
    const std::vector<std::string> texts = tensor.strings();
    if (!std::all_of(texts.begin(), texts.end(), is_utf8)) throw BadArgument("a tensor's text is not UTF-8");
  }
}

bool can_be_key(const Value& key) {
  if (const auto* tuple = std::get_if<Tuple>(&key.variant())) {
    return std::all_of(tuple->items.begin(), tuple->items.end(), can_be_key);
  }
  return !key.is<List>() && !key.is<Dict>() && !key.is<Tensor>();
}

void check_keys(const Dict& entries) {
  std::set<std::string> seen;
  std::ostringstream printed;
  for (const auto& [key, value] : entries) {
    if (!can_be_key(key)) throw UnsupportedValue("a dict's key is, or holds, a list, dict or tensor");
    printed.str("");
    printed << key;
    if (!seen.insert(printed.str()).second) throw BadArgument("a dict has the key " + printed.str() + " twice");
  }
}

DType decode_dtype(const v1::DType& wire) {
  if (wire.lanes() > 1) throw UnsupportedValue("a dtype has several lanes");
  return {wire.code(), wire.bits()};
}

// The start of a protobuf field that holds this many bytes.
std::string field_header(int field, size_t size) {
  std::string header(1, static_cast<char>(field << 3 | 2));
  for (; size >= 0x80; size >>= 7U) header += static_cast<char>(size | 0x80U);
  return header + static_cast<char>(size);
}

}  // namespace

const std::string& checked_text(const std::string& text) {
  if (!is_utf8(text)) throw UnsupportedValue("a text is not UTF-8: send other data as Bytes");
  return text;
}

class Outgoing::Encoder {
 public:
  Encoder(Outgoing& out, const Lease& lease) : out_(out), lease_(lease) {}

  void encode(const Value& value, v1::Value& wire) {
    std::visit([&](const auto& held) { put(held, wire); }, value.variant());
  }

 private:
  static void put(None /*none*/, v1::Value& wire) { wire.mutable_none(); }
  static void put(bool truth, v1::Value& wire) { wire.set_boolean(truth); }
  static void put(int64_t number, v1::Value& wire) { wire.set_int64(number); }
  static void put(uint64_t number, v1::Value& wire) { wire.set_uint64(number); }
  static void put(double number, v1::Value& wire) { wire.set_float64(number); }
  static void put(std::complex<double> number, v1::Value& wire) {
    wire.mutable_complex()->set_real(number.real());
    wire.mutable_complex()->set_imag(number.imag());
  }
  void put(const std::string& text, v1::Value& wire) {
    stays_inline(checked_text(text)) ? wire.set_text(text) : add_to_body(text, *wire.mutable_text_segment());
  }
  void put(const Bytes& bytes, v1::Value& wire) {
    stays_inline(bytes.data) ? wire.set_binary(bytes.data) : add_to_body(bytes.data, *wire.mutable_binary_segment());
  }
  static void put(DType dtype, v1::Value& wire) { put(dtype, *wire.mutable_dtype()); }
  static void put(DType dtype, v1::DType& wire) {
    wire.set_code(static_cast<v1::TypeCode>(dtype.code));
    wire.set_bits(dtype.bits);
  }
  static void put(const Engine& engine, v1::Value& wire) {
    wire.mutable_engine()->set_kind(checked_text(engine.kind));
    wire.mutable_engine()->set_index(engine.index);
  }
  void put(const Tensor& tensor, v1::Value& wire) {
    check_elements(tensor);
    v1::Tensor& target = *wire.mutable_tensor();
    put(tensor.dtype(), *target.mutable_dtype());
    target.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
    const std::string_view bytes(static_cast<const char*>(tensor.bytes()), tensor.byte_size());
    if (bytes.empty()) return;
    stays_inline(bytes) ? target.set_data(std::string(bytes)) : add_to_body(bytes, *target.mutable_segment());
  }
  void put(const List& items, v1::Value& wire) { put(items, *wire.mutable_list()); }
  void put(const Tuple& tuple, v1::Value& wire) { put(tuple.items, *wire.mutable_tuple()); }
  void put(const List& items, v1::Sequence& wire) {
    check_depth(++depth_);
    for (const Value& item : items) encode(item, *wire.add_items());
    --depth_;
  }
  void put(const Dict& entries, v1::Value& wire) {
    check_depth(++depth_);
    v1::Dict& target = *wire.mutable_dict();
    for (const auto& [key, value] : entries) {
      v1::DictEntry& entry = *target.add_entries();
      encode(key, *entry.mutable_key());
      encode(value, *entry.mutable_value());
    }
    check_keys(entries);
    --depth_;
  }
  void put(const Extension& extension, v1::Value& wire) {
    check_depth(++depth_);
    wire.mutable_extension()->set_name(checked_text(extension.name()));
    encode(extension.value(), *wire.mutable_extension()->mutable_value());
    --depth_;
  }
  void put(const Ref& ref, v1::Value& wire) { wire.mutable_ref()->set_id(ref.state().id_for(lease_)); }
  void put(const std::shared_ptr<StreamState>& stream, v1::Value& wire) {
    wire.mutable_stream()->set_id(static_cast<uint32_t>(out_.streams_.size()));
    out_.streams_.push_back(stream);
  }

  bool stays_inline(std::string_view bytes) {
    if (bytes.size() > std::min(kInlineBytes, inline_room_)) return false;
    inline_room_ -= bytes.size();
    return true;
  }
  void add_to_body(std::string_view bytes, v1::Segment& segment) {
    segment.set_begin(out_.payload_.body_size());
    segment.set_end(segment.begin() + static_cast<int64_t>(bytes.size()));
    out_.payload_.set_body_size(segment.end());
    out_.parts_.push_back(bytes);
  }

  Outgoing& out_;
  const Lease& lease_;
  size_t inline_room_ = kAllInlineBytes;
  int depth_ = 0;
};

Outgoing::Outgoing(Arguments arguments, const Lease& lease) : arguments_(std::move(arguments)) {
  Encoder encoder(*this, lease);
  for (const Value& value : arguments_.values) encoder.encode(value, *payload_.add_values());
  std::set<std::string_view> names;
  for (const auto& [name, value] : arguments_.keywords) {
    if (!names.insert(name).second) throw BadArgument("the keyword \"" + name + "\" is given twice");
    v1::Keyword& keyword = *payload_.add_keywords();
    keyword.set_name(checked_text(name));
    encoder.encode(value, *keyword.mutable_value());
  }
  if (payload_.ByteSizeLong() <= kFrameBytes) return;

  v1::Payload tree;
  tree.mutable_values()->Swap(payload_.mutable_values());
  tree.mutable_keywords()->Swap(payload_.mutable_keywords());
  if (!tree.SerializeToString(&tree_)) throw LimitExceeded("separate values take over 2 GiB: send a tensor");
  payload_.set_tree_size(static_cast<int64_t>(tree_.size()));
  parts_.insert(parts_.begin(), tree_);
}

// The bytes are copied because gRPC can keep a message after its call has ended, when their owner may free them.
void Outgoing::append_chunk(std::string& message, int field) {
  const bool in_tree = sent_ < payload_.tree_size();
  v1::Chunk chunk;
  v1::Segment& segment = *chunk.mutable_segment();
  segment.set_begin(in_tree ? sent_ : sent_ - payload_.tree_size());
  segment.set_end(std::min(segment.begin() + kChunkBytes, in_tree ? payload_.tree_size() : payload_.body_size()));
  sent_ += segment.end() - segment.begin();

  auto left = static_cast<size_t>(segment.end() - segment.begin());
  const std::string head = chunk.SerializeAsString() + field_header(v1::Chunk::kDataFieldNumber, left);
  message += field_header(field, head.size() + left) + head;
  message.reserve(message.size() + left);
  while (left > 0) {
    const std::string_view piece = parts_[part_].substr(sent_of_part_, left);
    message += piece;
    left -= piece.size();
    sent_of_part_ += piece.size();
    if (sent_of_part_ == parts_[part_].size()) {
      ++part_;
      sent_of_part_ = 0;
    }
  }
}

void Outgoing::rewind() {
  sent_ = 0;
  part_ = sent_of_part_ = 0;
}

Incoming::Incoming(v1::Payload payload, const Options& options) : payload_(std::move(payload)) {
  if (payload_.tree_size() < 0 || payload_.body_size() < 0) throw ProtocolError("a payload has a negative size");
  const auto tree = static_cast<uint64_t>(payload_.tree_size());
  const uint64_t whole = tree + static_cast<uint64_t>(payload_.body_size());
  if (tree > options.max_tree_bytes) {
    throw LimitExceeded("its separate values take " + std::to_string(tree) + " bytes, more than max_tree_bytes");
  }
  if (whole > options.max_result_bytes) {
    throw LimitExceeded("it takes " + std::to_string(whole) + " bytes, more than max_result_bytes");
  }
  size_ = static_cast<int64_t>(whole);
  if (tree == 0) {
    plan_body();
  } else if (!payload_.values().empty()) {
    throw ProtocolError("a payload has both values and a tree");
  }
}

void Incoming::add(const v1::Chunk& chunk) {
  const bool in_tree = payload_.tree_size() != 0;
  std::string_view data = chunk.data();
  const int64_t end = received_ + static_cast<int64_t>(data.size());
  if (data.empty() || chunk.segment().begin() != received_ || chunk.segment().end() != end ||
      end > (in_tree ? payload_.tree_size() : payload_.body_size())) {
    throw ProtocolError("a chunk is not the next bytes of its body");
  }
  if (!in_tree) {
    for (auto part = std::prev(parts_.upper_bound(received_)); !data.empty(); ++part) {
      const size_t size = std::min(data.size(), static_cast<size_t>(part->second.end - received_));
      std::memcpy(static_cast<char*>(part->second.memory.get()) + (received_ - part->first), data.data(), size);
      data.remove_prefix(size);
      received_ += static_cast<int64_t>(size);
    }
    return;
  }
  tree_ += data;
  received_ = end;
  if (end < payload_.tree_size()) return;
  v1::Payload tree;
  if (!tree.ParseFromString(std::exchange(tree_, {})) || tree.tree_size() != 0 || tree.body_size() != 0) {
    throw ProtocolError("a tree is not a Payload of values alone");
  }
  tree.set_body_size(payload_.body_size());
  payload_ = std::move(tree);
  received_ = 0;
  plan_body();
}

void Incoming::plan_body() {
  for (const v1::Value& value : payload_.values()) find_segments(value, 1);
  int64_t covered = 0;
  for (const auto& [begin, part] : parts_) {
    if (begin != covered) throw ProtocolError("segments overlap or leave a gap");
    covered = part.end;
  }
  if (covered != payload_.body_size()) throw ProtocolError("segments do not end where their body does");
  for (auto& [begin, part] : parts_) part.memory = allocate(static_cast<size_t>(part.end - begin));
}

void Incoming::find_segments(const v1::Value& wire, int depth) {
  if (wire.kind_case() == v1::Value::KIND_NOT_SET) throw UnsupportedValue("a value is of an unknown kind");
  if (wire.has_text_segment()) add_segment(wire.text_segment());
  if (wire.has_binary_segment()) add_segment(wire.binary_segment());
  if (wire.tensor().has_segment()) add_segment(wire.tensor().segment());
  if (!wire.has_list() && !wire.has_tuple() && !wire.has_dict() && !wire.has_extension()) return;
  check_depth(depth);
  for (const v1::Value& item : (wire.has_list() ? wire.list() : wire.tuple()).items()) find_segments(item, depth + 1);
  for (const v1::DictEntry& entry : wire.dict().entries()) {
    find_segments(entry.key(), depth + 1);
    find_segments(entry.value(), depth + 1);
  }
  if (wire.has_extension()) find_segments(wire.extension().value(), depth + 1);
}

void Incoming::add_segment(const v1::Segment& segment) {
  if (segment.end() <= segment.begin() || !parts_.emplace(segment.begin(), Part{segment.end(), nullptr}).second) {
    throw ProtocolError("a segment is empty, or begins where another does");
  }
}

List Incoming::values(const std::shared_ptr<Lease>& lease) const {
  List values;
  for (const v1::Value& wire : payload_.values()) values.push_back(decode(wire, lease));
  return values;
}

Value Incoming::decode(const v1::Value& wire, const std::shared_ptr<Lease>& lease) const {
  switch (wire.kind_case()) {
    case v1::Value::kNone: return {};
    case v1::Value::kBoolean: return wire.boolean();
    case v1::Value::kInt64: return wire.int64();
    case v1::Value::kUint64: return wire.uint64();
    case v1::Value::kFloat64: return wire.float64();
    case v1::Value::kComplex: return std::complex(wire.complex().real(), wire.complex().imag());
    case v1::Value::kText: return wire.text();
    case v1::Value::kBinary: return Bytes{wire.binary()};
    case v1::Value::kBinarySegment: return Bytes{bytes_of(wire.binary_segment())};
    case v1::Value::kDtype: return decode_dtype(wire.dtype());
    case v1::Value::kEngine: return Engine{wire.engine().kind(), wire.engine().index()};
    case v1::Value::kTensor: return decode(wire.tensor());
    case v1::Value::kRef: return Ref(std::make_shared<RefState>(lease, wire.ref()));
    case v1::Value::kExtension: return Extension(wire.extension().name(), decode(wire.extension().value(), lease));
    case v1::Value::kTextSegment: {
      std::string text = bytes_of(wire.text_segment());
      if (!is_utf8(text)) throw ProtocolError("a text is not UTF-8");
      return text;
    }
    case v1::Value::kList:
    case v1::Value::kTuple: {
      List items;
      for (const v1::Value& item : (wire.has_list() ? wire.list() : wire.tuple()).items()) {
        items.push_back(decode(item, lease));
      }
      return wire.has_list() ? Value(std::move(items)) : Value(Tuple{std::move(items)});
    }
    case v1::Value::kDict: {
      Dict entries;
      for (const v1::DictEntry& entry : wire.dict().entries()) {
        entries.emplace_back(decode(entry.key(), lease), decode(entry.value(), lease));
      }
      check_keys(entries);
      return entries;
    }
    default: throw ProtocolError("a value is of a kind that a server does not send to this client");
  }
}

Tensor Incoming::decode(const v1::Tensor& wire) const {
  const v1::Segment& segment = wire.segment();
  const size_t size = wire.has_segment() ? static_cast<size_t>(segment.end() - segment.begin()) : wire.data().size();
  const std::shared_ptr<void> memory = wire.has_segment() ? parts_.at(segment.begin()).memory : allocate(size);
  wire.data().copy(static_cast<char*>(memory.get()), size);
  Tensor tensor(decode_dtype(wire.dtype()), {wire.shape().begin(), wire.shape().end()}, memory, size);
  check_elements(tensor);
  return tensor;
}

std::string Incoming::bytes_of(const v1::Segment& segment) const {
  const auto* first = static_cast<const char*>(parts_.at(segment.begin()).memory.get());
  return {first, static_cast<size_t>(segment.end() - segment.begin())};
}

}  // namespace packcall::detail
