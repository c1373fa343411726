// The default CUDA generator, whose seed and offset kernels feed to Philox. Python has its state.
#pragma once

#include <ATen/cuda/CUDAGeneratorImpl.h>

#include "../requests.h"

namespace at {

CUDAGeneratorImpl::CUDAGeneratorImpl(DeviceIndex index)
    : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}

c10::DeviceType CUDAGeneratorImpl::device_type() {
  return kCUDA;
}

uint64_t CUDAGeneratorImpl::current_seed() const {
  return kernelgauge::ask("get_seed");
}

void CUDAGeneratorImpl::set_current_seed(uint64_t seed) {
  kernelgauge::ask("set_seed", seed);
}

uint64_t CUDAGeneratorImpl::get_offset() const {
  return kernelgauge::ask("get_offset");
}

void CUDAGeneratorImpl::set_offset(uint64_t offset) {
  kernelgauge::ask("set_offset", offset);
}

uint64_t CUDAGeneratorImpl::philox_offset_per_thread() const {
  return get_offset();
}

void CUDAGeneratorImpl::set_philox_offset_per_thread(uint64_t offset) {
  set_offset(offset);
}

std::pair<uint64_t, uint64_t> CUDAGeneratorImpl::philox_engine_inputs(uint64_t increment) {
  const uint64_t offset = get_offset();
  set_offset(offset + increment);
  return {current_seed(), offset};
}

PhiloxCudaState CUDAGeneratorImpl::philox_cuda_state(uint64_t increment) {
  if (kernelgauge::ask("is_capturing")) {
    kernelgauge_refuse("philox_cuda_state during a graph's capture");
  }
  const auto [seed, offset] = philox_engine_inputs(increment);
  return PhiloxCudaState(seed, offset);
}

uint64_t CUDAGeneratorImpl::seed() {
  kernelgauge_refuse("CUDAGeneratorImpl::seed");
  return 0;
}

void CUDAGeneratorImpl::set_state(const c10::TensorImpl&) {
  kernelgauge_refuse("CUDAGeneratorImpl::set_state");
}

c10::intrusive_ptr<c10::TensorImpl> CUDAGeneratorImpl::get_state() const {
  kernelgauge_refuse("CUDAGeneratorImpl::get_state");
  return {};
}

void CUDAGeneratorImpl::graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>&) {
  kernelgauge_refuse("CUDAGeneratorImpl::graphsafe_set_state");
}

c10::intrusive_ptr<c10::GeneratorImpl> CUDAGeneratorImpl::graphsafe_get_state() const {
  kernelgauge_refuse("CUDAGeneratorImpl::graphsafe_get_state");
  return {};
}

CUDAGeneratorImpl* CUDAGeneratorImpl::clone_impl() const {
  kernelgauge_refuse("CUDAGeneratorImpl::clone");
  return nullptr;
}

const Generator& cuda::detail::getDefaultCUDAGenerator(DeviceIndex) {
  static const Generator& generator = *new Generator(make_generator<CUDAGeneratorImpl>(0));
  return generator;
}

}  // namespace at

// Torch declares this virtual method from 2.14 on, so it is defined under its mangled name.
void refuse_philox_state() asm("_ZN2at17CUDAGeneratorImpl12philox_stateEmRNS_6TensorES2_S2_");

void refuse_philox_state() {
  kernelgauge_refuse("CUDAGeneratorImpl::philox_state");
}
