// Tensors to and from other libraries. This header alone needs <dlpack/dlpack.h>, of version 0.6 or later.
// `Managed` is DLManagedTensor or DLManagedTensorVersioned.
#pragma once

#include <dlpack/dlpack.h>

#include <cstring>
#include <memory>
#include <type_traits>

#include "packcall/error.h"
#include "packcall/tensor.h"

namespace packcall {

// Borrows the memory, as Tensor::view does. Elements that are not row-major, or have gaps, are copied.
inline Tensor from_dlpack(const DLTensor& source, const std::shared_ptr<void>& owner = nullptr) {
  if (source.device.device_type != kDLCPU && source.device.device_type != kDLCUDAHost) {
    throw UnsupportedValue("a tensor is not in the host's memory: copy it there first");
  }
  if (source.dtype.lanes != 1) throw UnsupportedValue("a tensor's dtype has several lanes");
  char* const first = static_cast<char*>(source.data) + source.byte_offset;
  const Shape shape(source.shape, source.shape + source.ndim);
  const Tensor whole = Tensor::view(first, {source.dtype.code, source.dtype.bits}, shape);

  // The dimensions from `outer` on make a run of elements with no gap.
  int outer = source.strides != nullptr && whole.size() > 0 ? source.ndim : 0;
  int64_t run = 1;
  while (outer > 0 && (source.shape[outer - 1] == 1 || source.strides[outer - 1] == run)) run *= source.shape[--outer];
  if (outer == 0) return {whole.dtype(), shape, {owner, first}, whole.byte_size()};

  if (source.dtype.bits < 8) throw UnsupportedValue("a tensor of packed elements has gaps");
  Tensor copy = Tensor::empty(whole.dtype(), shape);
  const int64_t width = source.dtype.bits / 8;
  for (int64_t index = 0, runs = static_cast<int64_t>(whole.size()) / run; index < runs; ++index) {
    int64_t offset = 0;
    int64_t rest = index;
    for (int axis = outer - 1; axis >= 0; rest /= source.shape[axis--]) {
      offset += rest % source.shape[axis] * source.strides[axis];
    }
    std::memcpy(static_cast<char*>(copy.bytes()) + index * run * width, first + offset * width,
                static_cast<size_t>(run * width));
  }
  return copy;
}

// Takes the tensor over, even if it throws.
template <class Managed>
Tensor from_dlpack(Managed* source) {
  const std::shared_ptr<Managed> owner(source, [](Managed* managed) {
    if (managed->deleter != nullptr) managed->deleter(managed);
  });
  if constexpr (!std::is_same_v<Managed, DLManagedTensor>) {
    constexpr uint64_t kPaddedElements = 4;  // DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED, which 1.0 lacks.
    if (source->version.major != 1) throw UnsupportedValue("a tensor is of another major version of DLPack");
    if (source->flags & kPaddedElements) throw UnsupportedValue("a tensor's elements of under 8 bits are not packed");
  }
  return from_dlpack(source->dl_tensor, owner);
}

// Shares the memory. Whoever takes the result calls its deleter.
template <class Managed = DLManagedTensor>
Managed* to_dlpack(const Tensor& tensor) {
  if (tensor.dtype().bits == 0) throw UnsupportedValue("DLPack has no tensor of " + tensor.dtype().name());
  struct Export {
    Tensor tensor;
    Shape shape, strides;
    Managed managed;
  };
  auto* const made = new Export{tensor, tensor.shape(), Shape(tensor.shape().size(), 1), {}};
  for (size_t axis = made->shape.size(); axis > 1; --axis) {
    made->strides[axis - 2] = made->strides[axis - 1] * made->shape[axis - 1];
  }
  DLTensor& target = made->managed.dl_tensor;
  target.data = tensor.bytes();
  target.device = {kDLCPU, 0};
  target.ndim = static_cast<int>(made->shape.size());
  target.dtype = {static_cast<uint8_t>(tensor.dtype().code), static_cast<uint8_t>(tensor.dtype().bits), 1};
  target.shape = made->shape.data();
  target.strides = made->strides.data();
  if constexpr (!std::is_same_v<Managed, DLManagedTensor>) made->managed.version = {1, 0};
  made->managed.manager_ctx = made;
  made->managed.deleter = [](Managed* managed) { delete static_cast<Export*>(managed->manager_ctx); };
  return &made->managed;
}

}  // namespace packcall
