// Allocations, copies and fills. Python holds each to its bounds.

#include "errors.h"
#include "kernels.h"

using kernelgauge::ask;
using kernelgauge::forward;

namespace {

// The rows of a copy or a fill. A plain one has a single row.
struct Rows {
  size_t bytes;
  size_t count = 1;
};

cudaError_t allocate(const char* function, void** pointer, size_t bytes, bool host_has_access) {
  *pointer = reinterpret_cast<void*>(ask("allocate", function, bytes, host_has_access));
  return kernelgauge::kept(*pointer || bytes == 0 ? cudaSuccess : cudaErrorMemoryAllocation);
}

cudaError_t copy(void* to, size_t to_pitch, const void* from, size_t from_pitch, Rows rows,
                 cudaMemcpyKind kind, cudaStream_t stream, bool is_async) {
  return forward("copy", to, to_pitch, from, from_pitch, rows.bytes, rows.count, kind, stream,
                 is_async);
}

char* address_of(const void* symbol, size_t offset) {
  void* address = nullptr;
  cudaGetSymbolAddress(&address, symbol);
  return static_cast<char*>(address) + offset;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate("cudaMalloc", pointer, bytes, false);
}

cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) {
  return allocate("cudaMallocAsync", pointer, bytes, false);
}

cudaError_t cudaMallocManaged(void** pointer, size_t bytes, unsigned) {
  return allocate("cudaMallocManaged", pointer, bytes, true);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate("cudaMallocHost", pointer, bytes, true);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate("cudaHostAlloc", pointer, bytes, true);
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  return forward("free", pointer, true);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) {
  return forward("free", pointer, false);
}

cudaError_t cudaFreeHost(void* pointer) {
  return cudaFree(pointer);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = static_cast<cudaMemoryType>(ask("classify_pointer", pointer));
  if (attributes->type != cudaMemoryTypeUnregistered) {
    attributes->devicePointer = const_cast<void*>(pointer);
    cudaGetDevice(&attributes->device);
  }
  if (attributes->type != cudaMemoryTypeDevice) {
    attributes->hostPointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return copy(to, bytes, from, bytes, {bytes}, kind, nullptr, false);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(to, bytes, from, bytes, {bytes}, kind, stream, true);
}

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t width, size_t height, cudaMemcpyKind kind) {
  return copy(to, to_pitch, from, from_pitch, {width, height}, kind, nullptr, false);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return copy(to, to_pitch, from, from_pitch, {width, height}, kind, stream, true);
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  return forward("fill", to, pitch, static_cast<unsigned char>(value), width, height, stream);
}

cudaError_t cudaMemset2D(void* to, size_t pitch, int value, size_t width, size_t height) {
  return cudaMemset2DAsync(to, pitch, value, width, height, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) {
  const kernelgauge::DeviceSymbol variable = kernelgauge::symbol_at(symbol);
  *address = reinterpret_cast<void*>(ask("locate_variable", variable.fatbin, variable.name));
  return cudaSuccess;
}

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset,
                               cudaMemcpyKind kind) {
  return cudaMemcpy(address_of(symbol, offset), from, bytes, kind);
}

cudaError_t cudaMemcpyToSymbolAsync(const void* symbol, const void* from, size_t bytes,
                                    size_t offset, cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpyAsync(address_of(symbol, offset), from, bytes, kind, stream);
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset,
                                 cudaMemcpyKind kind) {
  return cudaMemcpy(to, address_of(symbol, offset), bytes, kind);
}

cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* symbol, size_t bytes, size_t offset,
                                      cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpyAsync(to, address_of(symbol, offset), bytes, kind, stream);
}
