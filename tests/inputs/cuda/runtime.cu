#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "functions.h"

namespace {

constexpr int kMostTensors = 4;

struct TensorList {
  float* data[kMostTensors];
  int sizes[kMostTensors];
};

__constant__ float stored_factor;

__global__ void scale_kernel(const float* x, float* out, int count, float factor) {
  for (int at = threadIdx.x; at < count; at += blockDim.x) {
    out[at] = x[at] * factor;
  }
}

__device__ void double_one(const TensorList& list) {
  for (int at = threadIdx.x; at < list.sizes[blockIdx.x]; at += blockDim.x) {
    list.data[blockIdx.x][at] *= 2;
  }
}

__global__ void struct_kernel(TensorList list) {
  double_one(list);
}

__global__ void table_kernel(const TensorList* list) {
  double_one(*list);
}

__global__ void __launch_bounds__(512) idle_kernel() {}

__global__ void symbol_kernel(const float* x, float* out) {
  out[threadIdx.x] = x[threadIdx.x] * stored_factor;
}

void launch_scale(const void* x, void* out, int count, float factor, cudaStream_t stream) {
  scale_kernel<<<1, 64, 0, stream>>>(static_cast<const float*>(x), static_cast<float*>(out), count,
                                     factor);
}

cudaStream_t current() {
  return c10::cuda::getCurrentCUDAStream();
}

}  // namespace

Tensor scale(const Tensor& x, double factor) {
  TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
  const c10::cuda::CUDAGuard guard(x.device());
  const Tensor dense = x.contiguous();
  Tensor out = at::empty(x.sizes(), x.options());
  launch_scale(dense.data_ptr(), out.data_ptr(), x.numel(), factor, current());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

void scale_into(const Tensor& x, const Tensor& out, int64_t count, int64_t offset) {
  launch_scale(x.data_ptr<float>() + offset, out.data_ptr(), count, 2, nullptr);
  if (cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess) {
    exit(1);
  }
}

void scale_all(const std::vector<Tensor>& tensors, bool with_table, int64_t extra) {
  TensorList list = {};
  for (size_t at = 0; at < tensors.size(); ++at) {
    TORCH_CHECK(tensors[at].is_cuda());
    list.data[at] = tensors[at].data_ptr<float>();
    list.sizes[at] = tensors[at].numel() + extra;
  }
  if (!with_table) {
    struct_kernel<<<tensors.size(), 32, 0, current()>>>(list);
    return;
  }
  const Tensor table = at::from_blob(&list, {sizeof list}, at::kByte).to(tensors[0].device());
  table_kernel<<<tensors.size(), 32, 0, current()>>>(static_cast<TensorList*>(table.data_ptr()));
}

void launch_with(std::vector<int64_t> grid, std::vector<int64_t> block, int64_t shared_bytes,
                 int64_t opt_in) {
  C10_CUDA_CHECK(
      cudaFuncSetAttribute(idle_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, opt_in));
  const dim3 blocks(grid[0], grid[1], grid[2]);
  const dim3 threads(block[0], block[1], block[2]);
  idle_kernel<<<blocks, threads, shared_bytes>>>();
}

std::vector<int64_t> describe_card() {
  const cudaDeviceProp* properties = at::cuda::getCurrentDeviceProperties();
  int shared_bytes = 0;
  cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  int blocks = 0;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, idle_kernel, 256, 40 << 10);
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, idle_kernel);
  return {properties->major, properties->multiProcessorCount, shared_bytes, blocks,
          attributes.maxThreadsPerBlock};
}

// Gives 6 * x, by way of memory that is no tensor.
Tensor through_scratch(const Tensor& x, const std::string& how) {
  Tensor out = at::empty_like(x);
  const size_t bytes = x.nbytes() - (how == "too small" ? 4 : 0);
  void* scratch = nullptr;
  c10::DataPtr cached;
  if (how == "dangling") {
    scratch = at::empty_like(x).data_ptr();
    out = at::empty_like(x);
  } else if (how == "cached") {
    cached = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
    scratch = cached.get();
  } else {
    C10_CUDA_CHECK(cudaMalloc(&scratch, bytes));
  }
  if (how != "unwritten") {
    launch_scale(x.data_ptr(), scratch, x.numel(), 2, current());
  }
  if (how == "from_blob") {
    return at::from_blob(scratch, x.sizes(), cudaFree, x.options()).mul(3);
  }
  if (how == "freed") {
    cudaFree(scratch);
  }
  launch_scale(scratch, out.data_ptr(), x.numel(), 3, current());
  if (how != "cached" && how != "dangling") {
    cudaFree(scratch);
  }
  return out;
}

void copy_bytes(const Tensor& to, const Tensor& from, int64_t bytes) {
  cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), bytes, cudaMemcpyDefault, current());
}

void fill_bytes(const Tensor& to, int64_t byte, int64_t bytes) {
  cudaMemsetAsync(to.data_ptr(), byte, bytes, current());
}

Tensor scale_by_symbol(const Tensor& x, double factor) {
  const float written = factor;
  float read = 0;
  cudaMemcpyToSymbol(stored_factor, &written, sizeof written);
  cudaMemcpyFromSymbol(&read, stored_factor, sizeof read);
  TORCH_CHECK(read == written);
  Tensor out = at::empty_like(x);
  symbol_kernel<<<1, x.numel()>>>(x.data_ptr<float>(), out.data_ptr<float>());
  return out;
}

// Gives 6 * x. The second of its two launches is on another stream.
Tensor scale_on_stream(const Tensor& x, const std::string& how) {
  Tensor out = scale(x, 2);
  cudaStream_t side = nullptr;
  cudaStreamCreateWithFlags(&side, how == "blocking" ? cudaStreamDefault : cudaStreamNonBlocking);
  if (how == "event") {
    cudaEvent_t done = nullptr;
    cudaEventCreate(&done);
    cudaEventRecord(done, current());
    cudaStreamWaitEvent(side, done);
    cudaEventDestroy(done);
  }
  launch_scale(out.data_ptr(), out.data_ptr(), x.numel(), 3, side);
  if (how != "blocking") {
    cudaStreamSynchronize(side);
  }
  return out;
}

std::vector<int64_t> draw_philox() {
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      std::nullopt, at::cuda::detail::getDefaultCUDAGenerator());
  const std::lock_guard lock(generator->mutex_);
  const at::PhiloxCudaState state = generator->philox_cuda_state(4);
  return {static_cast<int64_t>(state.seed_.val), static_cast<int64_t>(state.offset_.val)};
}

void call_unknown() {
  cudaGraph_t graph = nullptr;
  cudaGraphCreate(&graph, 0);
}
