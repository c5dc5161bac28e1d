// One library for all of the native tests.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

namespace ffi = tvm::ffi;

namespace {

struct Heap {
  void AllocData(DLTensor* tensor) { tensor->data = std::calloc(ffi::GetDataSize(*tensor) + 1, 1); }
  void FreeData(DLTensor* tensor) { std::free(tensor->data); }
};

std::atomic<int64_t> live_counters{0}, runs{0}, arrivals{0};

struct Counter : ffi::Object {
  Counter() { ++live_counters; }
  ~Counter() { --live_counters; }
  int64_t count = 0;
  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("packcall_test.Counter", Counter, ffi::Object);
};

float* Floats(ffi::TensorView tensor) { return static_cast<float*>(tensor.data_ptr()); }

ffi::Tensor Zeros(ffi::Shape shape, DLDataType dtype) {
  return ffi::Tensor::FromNDAlloc(Heap(), shape, dtype, DLDevice{kDLCPU, 0});
}

ffi::Tensor Axpy(double a, ffi::TensorView x, ffi::TensorView y) {
  ffi::Tensor out = ffi::Tensor::FromNDAlloc(Heap(), x.shape(), x.dtype(), x.device());
  for (int64_t i = 0; i < x.numel(); ++i) Floats(out)[i] = static_cast<float>(a) * Floats(x)[i] + Floats(y)[i];
  return out;
}

ffi::Tensor OnesLike(ffi::TensorView x) {
  ffi::Tensor out = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  for (int64_t i = 0; i < x.numel(); ++i) Floats(out)[i] = 1;
  return out;
}

void AddOne(ffi::TensorView x) {
  for (int64_t i = 0; i < x.numel(); ++i) Floats(x)[i] += 1;
}

ffi::Any Echo(ffi::Any value) { return value; }
int64_t Address(ffi::TensorView x) { return reinterpret_cast<int64_t>(x.data_ptr()); }
DLDataType DtypeOf(ffi::TensorView x) { return x.dtype(); }
ffi::String KindOf(ffi::Any value) { return value.GetTypeKey(); }
void Fail(ffi::String kind, ffi::String message) { throw ffi::Error(kind, message, ""); }
ffi::Any Apply(ffi::Function f, ffi::Any value) { return f(value); }
ffi::Any ApplyToView(ffi::Function f, ffi::TensorView x) { return f(x); }

ffi::Any ApplyOnThread(ffi::Function f, ffi::Any value) {
  ffi::Any result;
  std::thread([&] { result = f(value); }).join();
  return result;
}

ffi::String Catch(ffi::Function f) {
  try {
    f();
  } catch (const ffi::Error& error) {
    return error.kind() + ": " + error.message();
  }
  return "";
}

ffi::Function Adder(int64_t n) {
  return ffi::Function::FromTyped([n](int64_t x) { return x + n; });
}

ffi::Function Curry(ffi::Function f, ffi::Any first) {
  return ffi::Function::FromTyped([f, first](ffi::Any second) { return f(first, second); });
}

ffi::Function Failer() { return ffi::Function::FromTyped(Fail); }
ffi::Function Maker() { return ffi::Function::FromTyped(Zeros); }

ffi::ObjectRef MakeCounter() { return ffi::ObjectRef(ffi::make_object<Counter>()); }
int64_t Increment(Counter* counter) { return ++counter->count; }
int64_t LiveCounters() { return live_counters; }
void* Pointer() { return &runs; }
void TakePointer(void*) {}

int64_t Nap(int64_t milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  return ++runs;
}

// True only if another thread enters while this one is still inside.
bool Meet() {
  int64_t pair_complete = (arrivals++ / 2 + 1) * 2;
  for (int i = 0; i < 30000 && arrivals < pair_complete; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return arrivals >= pair_complete;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(zeros, Zeros);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(axpy, Axpy);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(ones_like, OnesLike);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_one, AddOne);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(echo, Echo);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(address, Address);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dtype_of, DtypeOf);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kind_of, KindOf);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fail, Fail);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(apply, Apply);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(apply_to_view, ApplyToView);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(apply_on_thread, ApplyOnThread);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(catch_error, Catch);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(adder, Adder);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(curry, Curry);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(failer, Failer);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(maker, Maker);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_counter, MakeCounter);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(increment, Increment);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(live_counters, LiveCounters);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(pointer, Pointer);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(take_pointer, TakePointer);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(nap, Nap);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(meet, Meet);

// None of these is a function to serve.
extern "C" {
int __tvm_ffi_some_data = 0;
void* __tvm_ffi__library_ctx = nullptr;
void __tvm_ffi__helper() {}
void plain_function() {}
}
