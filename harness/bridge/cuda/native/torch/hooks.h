// What ATen and torch's C++ API say of CUDA. These override torch's own for the extension alone.
#pragma once

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>

namespace kernelgauge {

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}

  bool hasCUDA() const override {
    return true;
  }

  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return true;
  }

  int getNumGPUs() const override {
    return c10::cuda::device_count();
  }

  c10::DeviceIndex deviceCount() const override {
    return c10::cuda::device_count();
  }

  c10::DeviceIndex getCurrentDevice() const override {
    return c10::cuda::current_device();
  }

  c10::Allocator* getCUDADeviceAllocator() const override {
    return c10::cuda::CUDACachingAllocator::get();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return at::cuda::detail::getDefaultCUDAGenerator(device);
  }
};

}  // namespace kernelgauge

const at::CUDAHooksInterface& at::detail::getCUDAHooks() {
  static const auto& hooks = *new kernelgauge::Hooks;
  return hooks;
}

namespace torch::cuda {

c10::DeviceIndex device_count() {
  return c10::cuda::device_count();
}

bool is_available() {
  return true;
}

void synchronize(int64_t) {
  c10::cuda::device_synchronize();
}

}  // namespace torch::cuda
