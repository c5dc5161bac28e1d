// Two kernels for `packcall serve kernels.so`. README.md has the command that builds them.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cmath>

namespace ffi = tvm::ffi;

namespace {

// Callers choose the tensors, so a kernel checks all that it assumes of them.
float* Floats(ffi::TensorView x) {
  TVM_FFI_CHECK(x.dtype() == (DLDataType{kDLFloat, 32, 1}), TypeError) << "expected float32, got " << x.dtype();
  TVM_FFI_CHECK(x.device().device_type == kDLCPU && x.IsContiguous(), ValueError) << "expected a dense CPU tensor";
  return reinterpret_cast<float*>(static_cast<char*>(x.data_ptr()) + x.byte_offset());
}

// Returns the softmax of each row of a matrix.
ffi::Tensor Softmax(ffi::TensorView x) {
  const float* in = Floats(x);
  TVM_FFI_CHECK(x.ndim() == 2 && x.size(1) > 0, ValueError) << "expected a matrix with at least one column";
  ffi::Tensor y = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  float* out = Floats(y);
  const int64_t width = x.size(1);
  for (int64_t row = 0; row < x.size(0); ++row, in += width, out += width) {
    const float largest = *std::max_element(in, in + width);
    float sum = 0;
    for (int64_t i = 0; i < width; ++i) sum += out[i] = std::exp(in[i] - largest);
    for (int64_t i = 0; i < width; ++i) out[i] /= sum;
  }
  return y;
}

// Multiplies a tensor in place.
void Scale(ffi::TensorView x, float factor) {
  float* data = Floats(x);
  for (int64_t i = 0, count = x.numel(); i < count; ++i) data[i] *= factor;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(softmax, Softmax);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, Scale);
