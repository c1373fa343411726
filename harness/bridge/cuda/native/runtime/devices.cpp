// What the runtime says of the card, and of the current device.

#include <cstdio>
#include <string>

#include "errors.h"

using kernelgauge::ask;
using kernelgauge::forward;

namespace {

// Python fills this in. `CardFacts` in requests/card.py has the same fields.
struct Card {
  const char* name;
  int64_t major;
  int64_t minor;
  int64_t multiprocessors;
  int64_t memory;
  int64_t l2_cache;
  int64_t shared_per_block;
  int64_t shared_per_block_with_opt_in;
  int64_t shared_per_multiprocessor;
  int64_t threads_per_multiprocessor;
  int64_t blocks_per_multiprocessor;
  int64_t clock_khz;
  int64_t memory_clock_khz;
  int64_t memory_bus_bits;
};

Card current_card() {
  Card card = {};
  card.name = "";
  ask("describe_card", &card);
  return card;
}

cudaDeviceProp properties_of(const Card& card) {
  cudaDeviceProp properties = {};
  std::snprintf(properties.name, sizeof properties.name, "%s", card.name);
  properties.major = card.major;
  properties.minor = card.minor;
  properties.multiProcessorCount = card.multiprocessors;
  properties.totalGlobalMem = card.memory;
  properties.l2CacheSize = card.l2_cache;
  properties.sharedMemPerBlock = card.shared_per_block;
  properties.sharedMemPerBlockOptin = card.shared_per_block_with_opt_in;
  properties.sharedMemPerMultiprocessor = card.shared_per_multiprocessor;
  properties.reservedSharedMemPerBlock =
      card.shared_per_multiprocessor - card.shared_per_block_with_opt_in;
  properties.maxThreadsPerMultiProcessor = card.threads_per_multiprocessor;
  properties.maxBlocksPerMultiProcessor = card.blocks_per_multiprocessor;
  properties.memoryBusWidth = card.memory_bus_bits;
#if CUDART_VERSION < 13000
  properties.clockRate = card.clock_khz;
  properties.memoryClockRate = card.memory_clock_khz;
#endif
  // The rest is the same on every card since Ampere.
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.maxThreadsDim[0] = 1024;
  properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = 65535;
  properties.maxGridSize[2] = 65535;
  properties.regsPerBlock = 65536;
  properties.regsPerMultiprocessor = 65536;
  properties.totalConstMem = 65536;
  properties.memPitch = INT32_MAX;
  properties.textureAlignment = 512;
  properties.canMapHostMemory = 1;
  properties.concurrentKernels = 1;
  properties.cooperativeLaunch = 1;
  properties.managedMemory = 1;
  properties.memoryPoolsSupported = 1;
  properties.streamPrioritiesSupported = 1;
  properties.unifiedAddressing = 1;
  return properties;
}

int attribute_of(const Card& card, cudaDeviceAttr wanted) {
  const cudaDeviceProp properties = properties_of(card);
  const std::pair<cudaDeviceAttr, int64_t> attributes[] = {
      {cudaDevAttrComputeCapabilityMajor, properties.major},
      {cudaDevAttrComputeCapabilityMinor, properties.minor},
      {cudaDevAttrMultiProcessorCount, properties.multiProcessorCount},
      {cudaDevAttrL2CacheSize, properties.l2CacheSize},
      {cudaDevAttrMaxSharedMemoryPerBlock, properties.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, properties.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, properties.sharedMemPerMultiprocessor},
      {cudaDevAttrReservedSharedMemoryPerBlock, properties.reservedSharedMemPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, properties.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, properties.maxBlocksPerMultiProcessor},
      {cudaDevAttrGlobalMemoryBusWidth, properties.memoryBusWidth},
      {cudaDevAttrClockRate, card.clock_khz},
      {cudaDevAttrMemoryClockRate, card.memory_clock_khz},
      {cudaDevAttrWarpSize, properties.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, properties.maxThreadsPerBlock},
      {cudaDevAttrMaxBlockDimX, properties.maxThreadsDim[0]},
      {cudaDevAttrMaxBlockDimY, properties.maxThreadsDim[1]},
      {cudaDevAttrMaxBlockDimZ, properties.maxThreadsDim[2]},
      {cudaDevAttrMaxGridDimX, properties.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, properties.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, properties.maxGridSize[2]},
      {cudaDevAttrMaxRegistersPerBlock, properties.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, properties.regsPerMultiprocessor},
      {cudaDevAttrTotalConstantMemory, properties.totalConstMem},
      {cudaDevAttrMaxPitch, properties.memPitch},
      {cudaDevAttrTextureAlignment, properties.textureAlignment},
      {cudaDevAttrCanMapHostMemory, properties.canMapHostMemory},
      {cudaDevAttrConcurrentKernels, properties.concurrentKernels},
      {cudaDevAttrCooperativeLaunch, properties.cooperativeLaunch},
      {cudaDevAttrManagedMemory, properties.managedMemory},
      {cudaDevAttrMemoryPoolsSupported, properties.memoryPoolsSupported},
      {cudaDevAttrStreamPrioritiesSupported, properties.streamPrioritiesSupported},
      {cudaDevAttrUnifiedAddressing, properties.unifiedAddressing},
      {cudaDevAttrIntegrated, properties.integrated},
  };
  for (const auto& [attribute, value] : attributes) {
    if (attribute == wanted) {
      return value;
    }
  }
  kernelgauge_refuse(("cudaDeviceGetAttribute for attribute " + std::to_string(wanted)).c_str());
  return 0;
}

}  // namespace

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = properties_of(current_card());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_of(current_card(), attribute);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = current_card().memory;
  *free = *total;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = ask("get_device");
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return forward("set_device", device);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = ask("count_devices");
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// These settings change only the speed.

cudaError_t cudaDeviceSetCacheConfig(cudaFuncCache) {
  return cudaSuccess;
}

cudaError_t cudaSetDeviceFlags(unsigned) {
  return cudaSuccess;
}
