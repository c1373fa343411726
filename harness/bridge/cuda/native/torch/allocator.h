// Torch's caching allocator. Its class has dozens of pure virtual methods, and each release of
// torch adds more. So its table of methods is filled here: those that allocate work, and the rest
// refuse.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <array>
#include <cstring>

#include "../requests.h"

namespace kernelgauge::allocator {

using c10::cuda::CUDACachingAllocator::CUDAAllocator;

constexpr size_t kMostMethods = 256;

void* raw_alloc(CUDAAllocator*, size_t bytes) {
  void* pointer = reinterpret_cast<void*>(ask("allocate", "the caching allocator", bytes, false));
  TORCH_CHECK_WITH(OutOfMemoryError, pointer != nullptr || bytes == 0, "CUDA out of memory");
  return pointer;
}

void release(void* pointer) {
  ask("free", pointer, false);
}

void raw_delete(CUDAAllocator*, void* pointer) {
  release(pointer);
}

c10::DataPtr allocate(CUDAAllocator* self, size_t bytes) {
  void* pointer = raw_alloc(self, bytes);
  return {pointer, pointer, release, c10::Device(c10::kCUDA, c10::cuda::current_device())};
}

c10::DeleterFnPtr raw_deleter(CUDAAllocator*) {
  return release;
}

void do_nothing() {}

void refuse() {
  kernelgauge_refuse("a method of the caching allocator that allocates nothing");
}

// In the Itanium ABI, a pointer to a virtual method begins with its offset in the table.
template <typename Method>
size_t slot_of(Method method) {
  size_t offset = 0;
  std::memcpy(&offset, &method, sizeof offset);
  return offset / sizeof(void*);
}

CUDAAllocator* make() {
  using RecordStream = void (CUDAAllocator::*)(const c10::DataPtr&, c10::cuda::CUDAStream);
  static std::array<void*, kMostMethods> methods;
  methods.fill(reinterpret_cast<void*>(refuse));
  methods[slot_of(&CUDAAllocator::allocate)] = reinterpret_cast<void*>(allocate);
  methods[slot_of(&CUDAAllocator::raw_deleter)] = reinterpret_cast<void*>(raw_deleter);
  methods[slot_of(&CUDAAllocator::raw_alloc)] = reinterpret_cast<void*>(raw_alloc);
  methods[slot_of(&CUDAAllocator::raw_alloc_with_stream)] = reinterpret_cast<void*>(raw_alloc);
  methods[slot_of(&CUDAAllocator::raw_delete)] = reinterpret_cast<void*>(raw_delete);
  methods[slot_of(&CUDAAllocator::emptyCache)] = reinterpret_cast<void*>(do_nothing);
  methods[slot_of<RecordStream>(&CUDAAllocator::recordStream)] =
      reinterpret_cast<void*>(do_nothing);
  static void* object = methods.data();
  return reinterpret_cast<CUDAAllocator*>(&object);
}

}  // namespace kernelgauge::allocator

namespace c10::cuda::CUDACachingAllocator {
std::atomic<CUDAAllocator*> allocator = kernelgauge::allocator::make();
}
