// Registration, launches and the attributes of kernels.

#include "kernels.h"

#include <map>
#include <mutex>
#include <vector>

#include "errors.h"

using kernelgauge::ask;
using kernelgauge::DeviceSymbol;
using kernelgauge::forward;
using kernelgauge::symbol_at;

namespace {

// What nvcc's code passes to __cudaRegisterFatBinary.
struct FatbinWrapper {
  int magic;
  int version;
  void* fatbin;
};

// What stood between `<<<` and `>>>`.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// Python fills this in. `KernelFacts` in requests/kernels.py has the same fields.
struct KernelFacts {
  int64_t static_shared_bytes;
  int64_t most_dynamic_shared_bytes;
  int64_t most_threads;
  int64_t ptx_version;
  int64_t binary_version;
};

// The number of registers is known only to ptxas. This many never limit the occupancy.
constexpr int kAssumedRegisters = 32;

std::mutex mutex;
auto& symbols = *new std::map<const void*, DeviceSymbol>;  // It outlives every extension's statics.
thread_local std::vector<Configuration> configurations;

void remember(void** handle, const void* host_address, const char* name) {
  const std::lock_guard lock(mutex);
  symbols[host_address] = {*handle, name};
}

cudaError_t launch(const void* function, void** arguments, const Configuration& configuration,
                   bool is_cooperative) {
  const auto& [grid, block, shared_bytes, stream] = configuration;
  const DeviceSymbol kernel = symbol_at(function);
  return forward("launch", kernel.fatbin, kernel.name, arguments, grid.x, grid.y, grid.z, block.x,
                 block.y, block.z, shared_bytes, stream, is_cooperative);
}

}  // namespace

DeviceSymbol kernelgauge::symbol_at(const void* host_address) {
  const std::lock_guard lock(mutex);
  const auto found = symbols.find(host_address);
  return found == symbols.end() ? DeviceSymbol{} : found->second;
}

// Only the code that nvcc generates calls these, so CUDA's public headers do not declare them.
extern "C" {

void** __cudaRegisterFatBinary(FatbinWrapper* wrapper) {
  return &wrapper->fatbin;
}

void __cudaRegisterFatBinaryEnd(void**) {}

void __cudaUnregisterFatBinary(void**) {}

char __cudaInitModule(void**) {
  return 1;
}

void __cudaRegisterFunction(void** handle, const char* host_address, char*, const char* name, int,
                            uint3*, uint3*, dim3*, dim3*, int*) {
  remember(handle, host_address, name);
}

void __cudaRegisterVar(void** handle, char* host_address, char*, const char* name, int, size_t, int,
                       int) {
  remember(handle, host_address, name);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  const Configuration configuration = configurations.back();
  configurations.pop_back();
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return launch(kernel, arguments, {grid, block, shared_bytes, stream}, false);
}

}  // extern "C"

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch(function, arguments, {grid, block, shared_bytes, stream}, false);
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block,
                                        void** arguments, size_t shared_bytes,
                                        cudaStream_t stream) {
  return launch(function, arguments, {grid, block, shared_bytes, stream}, true);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  bool is_cooperative = false;
  for (unsigned at = 0; at < config->numAttrs; ++at) {
    const cudaLaunchAttribute& attribute = config->attrs[at];
    if (attribute.id == cudaLaunchAttributeCooperative) {
      is_cooperative = attribute.val.cooperative != 0;
    } else if (attribute.id == cudaLaunchAttributeClusterDimension) {
      const auto& cluster = attribute.val.clusterDim;
      if (cluster.x * cluster.y * cluster.z > 1) {
        kernelgauge_refuse("cudaLaunchKernelEx with clusters");
        return cudaSuccess;
      }
    }
  }
  return launch(function, arguments,
                {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream},
                is_cooperative);
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
    return cudaSuccess;  // The others are hints, or concern clusters.
  }
  const DeviceSymbol kernel = symbol_at(function);
  return forward("allow_shared_memory", kernel.fatbin, kernel.name, value);
}

cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) {
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  const DeviceSymbol kernel = symbol_at(function);
  KernelFacts facts = {};
  ask("describe_kernel", kernel.fatbin, kernel.name, &facts);
  *attributes = {};
  attributes->sharedSizeBytes = facts.static_shared_bytes;
  attributes->maxDynamicSharedSizeBytes = facts.most_dynamic_shared_bytes;
  attributes->maxThreadsPerBlock = facts.most_threads;
  attributes->ptxVersion = facts.ptx_version;
  attributes->binaryVersion = facts.binary_version;
  attributes->numRegs = kAssumedRegisters;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int threads, size_t shared_bytes) {
  const DeviceSymbol kernel = symbol_at(function);
  *blocks = ask("count_resident_blocks", kernel.fatbin, kernel.name, threads, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}
