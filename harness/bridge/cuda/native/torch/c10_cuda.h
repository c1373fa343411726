// Torch's devices, streams and error checks, in terms of the stand-in runtime.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAMiscFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include "../requests.h"

namespace c10::cuda {

DeviceIndex device_count() noexcept {
  return kernelgauge::ask("count_devices");
}

DeviceIndex device_count_ensure_non_zero() {
  return device_count();
}

DeviceIndex current_device() {
  return kernelgauge::ask("get_device");
}

void set_device(DeviceIndex device, bool) {
  C10_CUDA_CHECK(cudaSetDevice(device));
}

void device_synchronize() {
  C10_CUDA_CHECK(cudaDeviceSynchronize());
}

void warn_or_error_on_sync() {}

bool hasPrimaryContext(DeviceIndex) {
  return true;
}

cudaError_t GetDeviceCount(int* count) {
  return cudaGetDeviceCount(count);
}

cudaError_t GetDevice(DeviceIndex* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t SetDevice(DeviceIndex device, bool) {
  return cudaSetDevice(device);
}

cudaError_t MaybeSetDevice(DeviceIndex device) {
  return cudaSetDevice(device);
}

DeviceIndex ExchangeDevice(DeviceIndex device) {
  const DeviceIndex earlier = current_device();
  set_device(device);
  return earlier;
}

DeviceIndex MaybeExchangeDevice(DeviceIndex device) {
  return ExchangeDevice(device);
}

void SetTargetDevice() {}

CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex index) {
  const Device device(kCUDA, index < 0 ? current_device() : index);
  return CUDAStream(Stream(Stream::UNSAFE, device, reinterpret_cast<StreamId>(stream)));
}

CUDAStream getDefaultCUDAStream(DeviceIndex device) {
  return getStreamFromExternal(nullptr, device);
}

CUDAStream getCurrentCUDAStream(DeviceIndex device) {
  const int64_t stream = kernelgauge::ask("get_stream");
  return getStreamFromExternal(reinterpret_cast<cudaStream_t>(stream), device);
}

CUDAStream getStreamFromPool(int, DeviceIndex device) {
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return getStreamFromExternal(stream, device);
}

CUDAStream getStreamFromPool(bool, DeviceIndex device) {
  return getStreamFromPool(0, device);
}

void setCurrentCUDAStream(CUDAStream stream) {
  kernelgauge::ask("set_stream", stream.id());
}

cudaStream_t CUDAStream::stream() const {
  return reinterpret_cast<cudaStream_t>(id());
}

std::ostream& operator<<(std::ostream& output, const CUDAStream& stream) {
  return output << stream.unwrap();
}

const char* get_cuda_check_suffix() noexcept {
  return "";
}

}  // namespace c10::cuda

// Only some releases of torch declare the functions below, so they are defined under their mangled
// names. From 2.14 on, each check of an error has a `CUDAErrorLogCapture` for the driver's log.
void check_error(int32_t code, const char* file, const char* function, uint32_t line,
                 bool) asm("_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_jb");
void check_logged_error(int32_t code, const char* file, const char* function, uint32_t line, bool, void* log) asm(
    "_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_jbPNS0_19CUDAErrorLogCaptureE");
void start_log(void* log) asm("_ZN3c104cuda19CUDAErrorLogCaptureC1Ev");
std::string read_log(void* log) asm(
    "_ZN3c104cuda19CUDAErrorLogCapture20get_error_log_suffixB5cxx11Ev");
bool query_stream(const c10::cuda::CUDAStream* stream) asm("_ZNK3c104cuda10CUDAStream5queryEv");
void wait_for_stream(const c10::cuda::CUDAStream* stream) asm(
    "_ZNK3c104cuda10CUDAStream11synchronizeEv");

void check_error(int32_t code, const char* file, const char*, uint32_t line, bool) {
  if (code != cudaSuccess) {
    const char* text = cudaGetErrorString(static_cast<cudaError_t>(code));
    cudaGetLastError();
    TORCH_CHECK(false, "CUDA error: ", text, " (", file, ":", line, ")");
  }
}

void check_logged_error(int32_t code, const char* file, const char* function, uint32_t line,
                        bool with_assertions, void*) {
  check_error(code, file, function, line, with_assertions);
}

void start_log(void*) {}

std::string read_log(void*) {
  return "";
}

bool query_stream(const c10::cuda::CUDAStream* stream) {
  return cudaStreamQuery(stream->stream()) == cudaSuccess;
}

void wait_for_stream(const c10::cuda::CUDAStream* stream) {
  C10_CUDA_CHECK(cudaStreamSynchronize(stream->stream()));
}
