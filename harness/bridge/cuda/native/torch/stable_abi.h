// The functions of torch's stable ABI that concern CUDA. Each returns 0 for success.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAGuard.h>

#include <cstring>

#include "allocator.h"

extern "C" {

int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  *stream = c10::cuda::getCurrentCUDAStream(device).stream();
  return 0;
}

int32_t torch_set_current_cuda_stream(cudaStream_t stream, int32_t device) {
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal(stream, device));
  return 0;
}

int32_t torch_get_cuda_stream_from_pool(bool is_urgent, int32_t device, void** stream) {
  *stream = c10::cuda::getStreamFromPool(is_urgent, device).stream();
  return 0;
}

int32_t torch_cuda_stream_synchronize(cudaStream_t stream, int32_t) {
  return cudaStreamSynchronize(stream);
}

int32_t aoti_torch_create_cuda_guard(int32_t device, c10::cuda::CUDAGuard** guard) {
  *guard = new c10::cuda::CUDAGuard(device);
  return 0;
}

int32_t aoti_torch_cuda_guard_set_index(c10::cuda::CUDAGuard* guard, int32_t device) {
  guard->set_index(device);
  return 0;
}

int32_t aoti_torch_delete_cuda_guard(c10::cuda::CUDAGuard* guard) {
  delete guard;
  return 0;
}

int32_t aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** pointer) {
  *pointer = kernelgauge::allocator::raw_alloc(nullptr, bytes);
  return 0;
}

int32_t aoti_torch_cuda_caching_allocator_raw_delete(void* pointer) {
  kernelgauge::allocator::release(pointer);
  return 0;
}

int32_t torch_c10_cuda_check_msg(cudaError_t error, const char*, const char*, uint32_t, bool,
                                 char** message) {
  *message = error == cudaSuccess ? nullptr : strdup(cudaGetErrorString(error));
  return 0;
}

void torch_c10_cuda_free_error_msg(char* message) {
  free(message);
}

// Torch has the functions below too, but there they ask which accelerator it was built for.

int32_t aoti_torch_create_device_guard(int32_t device, c10::DeviceGuard** guard) {
  *guard = new c10::DeviceGuard(c10::Device(c10::kCUDA, device));
  return 0;
}

int32_t aoti_torch_get_current_stream(int32_t device, c10::Stream** stream) {
  *stream = new c10::Stream(c10::cuda::getCurrentCUDAStream(device).unwrap());
  return 0;
}

int32_t aoti_torch_get_current_device_index(int32_t* device) {
  *device = c10::cuda::current_device();
  return 0;
}

}  // extern "C"
