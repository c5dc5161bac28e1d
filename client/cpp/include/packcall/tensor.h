// Tensors in the host's memory: row-major, with no gaps.
#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace packcall {

using Shape = std::vector<int64_t>;

struct DType {
  // Those below 64 are DLPack's. value.proto has the codes of the 8- and 4-bit floats too.
  enum Code : uint8_t {
    kInt = 0,
    kUInt = 1,
    kFloat = 2,
    kBFloat = 4,
    kComplex = 5,
    kBool = 6,
    kText = 64,
    kBytes = 65
  };

  // Throws UnsupportedValue if the protocol has no such type.
  DType(int code, uint32_t bits);

  template <class T>
  static DType of() {
    constexpr uint32_t kBits = 8 * sizeof(T);
    if constexpr (std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>) {
      return {kComplex, kBits};
    } else {
      static_assert(std::is_arithmetic_v<T> && !std::is_same_v<T, char>, "for bytes, use int8_t or uint8_t");
      if (std::is_same_v<T, bool>) return {kBool, kBits};
      if (std::is_floating_point_v<T>) return {kFloat, kBits};
      return {std::is_signed_v<T> ? kInt : kUInt, kBits};
    }
  }

  // As in Python, such as "float32".
  std::string name() const;
  bool operator==(DType other) const { return code == other.code && bits == other.bits; }
  bool operator!=(DType other) const { return !(*this == other); }

  int code;
  // 0 for texts and bytes.
  uint32_t bits;
};

// Copies share their elements. A constructor throws BadArgument if the bytes are not what the shape needs.
class Tensor {
 public:
  // Shares the ownership of `data`.
  Tensor(DType dtype, Shape shape, std::shared_ptr<void> data, size_t byte_size);

  // Takes the vector over.
  template <class T>
  Tensor(std::vector<T> elements, Shape shape)
      : Tensor(std::make_shared<std::vector<T>>(std::move(elements)), std::move(shape)) {}
  Tensor(const std::vector<std::string>& texts, Shape shape);

  // Borrows the memory, which must stay as it is until the calls that it is passed to have ended.
  static Tensor view(const void* data, DType dtype, Shape shape);
  template <class T>
  static Tensor view(const T* data, Shape shape) {
    return view(data, DType::of<T>(), std::move(shape));
  }

  // With elements that are not yet set.
  static Tensor empty(DType dtype, Shape shape);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  // The number of elements.
  size_t size() const;
  size_t byte_size() const { return byte_size_; }
  void* bytes() const { return data_.get(); }

  // Throws WrongType unless the elements are T.
  template <class T>
  T* data() const {
    require(DType::of<T>());
    return static_cast<T*>(bytes());
  }
  // The elements of a tensor of texts or bytes.
  std::vector<std::string> strings() const;

 private:
  template <class T>
  Tensor(const std::shared_ptr<std::vector<T>>& elements, Shape shape)
      : Tensor(DType::of<T>(), std::move(shape), {elements, elements->data()}, elements->size() * sizeof(T)) {}
  void require(DType dtype) const;

  DType dtype_;
  Shape shape_;
  std::shared_ptr<void> data_;
  size_t byte_size_;
};

}  // namespace packcall
