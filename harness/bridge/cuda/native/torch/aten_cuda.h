// ATen's functions for CUDA. They are not taken from its header, which needs those of cuBLAS.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>

#include "../requests.h"

extern "C" int cublasCreate_v2(void** handle);

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device) {
  // A caller may keep the pointer, and a process may pass for several cards in turn.
  static cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  return &properties;
}

cudaDeviceProp* getCurrentDeviceProperties() {
  return getDeviceProperties(c10::cuda::current_device());
}

int warp_size() {
  return getCurrentDeviceProperties()->warpSize;
}

c10::Allocator* getCUDADeviceAllocator() {
  return c10::cuda::CUDACachingAllocator::get();
}

void* getCurrentCUDABlasHandle() {
  void* handle = nullptr;
  cublasCreate_v2(&handle);
  return handle;
}

// Later releases of torch have this form.
void* getCurrentCUDABlasHandle(bool) {
  return getCurrentCUDABlasHandle();
}

}  // namespace at::cuda

// This overrides torch's own `from_blob`. On the GPU, the result is a view of the allocation that
// holds the address, so that it has that allocation's bounds and shadows.
at::Tensor at::TensorMaker::make_tensor() {
  if (!opts_.device().is_cuda()) {
    void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    void* real = dlsym(torch, "_ZN2at11TensorMaker11make_tensorEv");
    return reinterpret_cast<Tensor (*)(TensorMaker*)>(real)(this);
  }
  if (data_ == nullptr) {
    return at::empty(sizes_, opts_);
  }
  Tensor tensor = at::empty({0}, opts_);
  const int64_t offset = storage_offset_.value_or(0) * tensor.element_size();
  // The view keeps the allocation alive, and so takes the place of a deleter.
  const bool takes_ownership = deleter_ || ctx_.release() != nullptr;
  kernelgauge::ask("view_allocation", tensor.unsafeGetTensorImpl(),
                   static_cast<char*>(data_) + offset, sizes_.size(), sizes_.data(),
                   strides_ ? strides_->data() : nullptr, takes_ownership);
  return tensor;
}
