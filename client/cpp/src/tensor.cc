#include "packcall/tensor.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <string_view>

#include "memory.h"
#include "packcall/error.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements go on the wire as they lie in memory");

namespace packcall {
namespace {

const char* dtype_name(int code, uint32_t bits) {
  static const std::map<std::pair<int, uint32_t>, const char*> names = {
      {{0, 2}, "int2"},
      {{0, 4}, "int4"},
      {{0, 8}, "int8"},
      {{0, 16}, "int16"},
      {{0, 32}, "int32"},
      {{0, 64}, "int64"},
      {{1, 2}, "uint2"},
      {{1, 4}, "uint4"},
      {{1, 8}, "uint8"},
      {{1, 16}, "uint16"},
      {{1, 32}, "uint32"},
      {{1, 64}, "uint64"},
      {{2, 16}, "float16"},
      {{2, 32}, "float32"},
      {{2, 64}, "float64"},
      {{4, 16}, "bfloat16"},
      {{5, 64}, "complex64"},
      {{5, 128}, "complex128"},
      {{6, 8}, "bool"},
      {{7, 8}, "float8_e3m4"},
      {{8, 8}, "float8_e4m3"},
      {{9, 8}, "float8_e4m3b11fnuz"},
      {{10, 8}, "float8_e4m3fn"},
      {{11, 8}, "float8_e4m3fnuz"},
      {{12, 8}, "float8_e5m2"},
      {{13, 8}, "float8_e5m2fnuz"},
      {{14, 8}, "float8_e8m0fnu"},
      {{17, 4}, "float4_e2m1fn"},
      {{64, 0}, "text"},
      {{65, 0}, "bytes"},
  };
  const auto found = names.find({code, bits});
  if (found == names.end()) {
    throw UnsupportedValue("no dtype has the code " + std::to_string(code) + " and " + std::to_string(bits) + " bits");
  }
  return found->second;
}

size_t element_count(const Shape& shape) {
  constexpr size_t kMost = std::numeric_limits<size_t>::max() / 256;  // So that the count of bits fits too.
  if (std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; })) {
    throw BadArgument("a tensor has a negative dimension");
  }
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  size_t count = 1;
  for (const int64_t size : shape) {
    if (static_cast<uint64_t>(size) > kMost / count) throw BadArgument("a tensor has too many elements");
    count *= static_cast<size_t>(size);
  }
  return count;
}

size_t bytes_needed(DType dtype, const Shape& shape) { return (element_count(shape) * dtype.bits + 7) / 8; }

Tensor pack_texts(const std::vector<std::string>& texts, Shape shape) {
  const auto packed = std::make_shared<std::string>();
  for (const std::string& text : texts) {
    const auto size = static_cast<uint32_t>(text.size());
    if (size != text.size()) throw BadArgument("a tensor's text has 4 GiB or more");
    packed->append(reinterpret_cast<const char*>(&size), sizeof size).append(text);
  }
  return {{DType::kText, 0}, std::move(shape), {packed, packed->data()}, packed->size()};
}

}  // namespace

DType::DType(int code, uint32_t bits) : code(code), bits(bits) { dtype_name(code, bits); }

std::string DType::name() const { return dtype_name(code, bits); }

Tensor::Tensor(DType dtype, Shape shape, std::shared_ptr<void> data, size_t byte_size)
    : dtype_(dtype), shape_(std::move(shape)), data_(std::move(data)), byte_size_(byte_size) {
  if (!data_ && byte_size > 0) throw BadArgument("a tensor's data is null");
  const size_t has = dtype.bits == 0 ? strings().size() : byte_size;
  const size_t needs = dtype.bits == 0 ? size() : bytes_needed(dtype, shape_);
  if (has != needs) {
    throw BadArgument("a tensor of " + dtype.name() + " has " + std::to_string(has) +
                      (dtype.bits == 0 ? " elements" : " bytes") + ", and its shape needs " + std::to_string(needs));
  }
}

Tensor::Tensor(const std::vector<std::string>& texts, Shape shape) : Tensor(pack_texts(texts, std::move(shape))) {}

Tensor Tensor::view(const void* data, DType dtype, Shape shape) {
  const size_t size = bytes_needed(dtype, shape);
  return {dtype, std::move(shape), {std::shared_ptr<void>(), const_cast<void*>(data)}, size};
}

Tensor Tensor::empty(DType dtype, Shape shape) {
  const size_t size = bytes_needed(dtype, shape);
  return {dtype, std::move(shape), detail::allocate(size), size};
}

size_t Tensor::size() const { return element_count(shape_); }

std::vector<std::string> Tensor::strings() const {
  if (dtype_.bits != 0) require({DType::kText, 0});
  std::vector<std::string> strings;
  std::string_view rest(static_cast<const char*>(bytes()), byte_size_);
  while (!rest.empty()) {
    uint32_t size = 0;
    if (rest.size() >= sizeof size) std::memcpy(&size, rest.data(), sizeof size);
    if (rest.size() < sizeof size + size) throw BadArgument("a tensor's last element is cut short");
    strings.emplace_back(rest.substr(sizeof size, size));
    rest.remove_prefix(sizeof size + size);
  }
  return strings;
}

void Tensor::require(DType dtype) const {
  if (dtype != dtype_) throw WrongType("expected a tensor of " + dtype.name() + ", got one of " + dtype_.name());
}

}  // namespace packcall
