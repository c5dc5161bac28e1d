#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

namespace ffi = tvm::ffi;

__global__ void AddOneKernel(const float* x, float* y, int64_t size) {
  int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < size) y[i] = x[i] + 1;
}

void AddOneInto(ffi::TensorView x, ffi::TensorView y) {
  if (x.device().device_type != kDLCUDA) TVM_FFI_THROW(ValueError) << "x must be on a GPU";
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  AddOneKernel<<<(x.numel() + 255) / 256, 256, 0, stream>>>(static_cast<float*>(x.data_ptr()),
                                                            static_cast<float*>(y.data_ptr()), x.numel());
}

ffi::Tensor PlusOne(ffi::TensorView x) {
  auto y = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  AddOneInto(x, y);
  return y;
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_one_into, AddOneInto);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plus_one, PlusOne);
