// An extension on torch's stable ABI, whose kernel is launched cooperatively.

#include <cooperative_groups.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace {

using torch::stable::Tensor;

constexpr int kThreads = 32;

__global__ void double_and_flip_kernel(const float* x, float* staged, float* out, int count,
                                       bool waits) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) {
    staged[at] = 2 * x[at];
  }
  if (waits) {
    cooperative_groups::this_grid().sync();
  } else {
    __syncthreads();
  }
  if (at < count) {
    out[at] = staged[count - 1 - at];
  }
}

Tensor double_and_flip(Tensor given, bool waits, bool is_cooperative) {
  STD_TORCH_CHECK(given.is_cuda(), "x must be a CUDA tensor");
  const torch::stable::accelerator::DeviceGuard on_its_device(given.get_device_index());
  const Tensor x = torch::stable::contiguous(given);
  int count = x.numel();
  const Tensor staged = torch::stable::new_zeros(x, {count});
  const Tensor out = torch::stable::empty_like(x);
  void* handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &handle));
  const auto stream = static_cast<cudaStream_t>(handle);
  void* pointers[] = {x.data_ptr(), staged.data_ptr(), out.data_ptr()};
  void* arguments[] = {&pointers[0], &pointers[1], &pointers[2], &count, &waits};
  const int blocks = (count + kThreads - 1) / kThreads;
  if (is_cooperative) {
    cudaLaunchCooperativeKernel(double_and_flip_kernel, blocks, kThreads, arguments, 0, stream);
  } else {
    cudaLaunchKernel(double_and_flip_kernel, blocks, kThreads, arguments, 0, stream);
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY(stable_abi, library) {
  library.def("double_and_flip(Tensor x, bool waits, bool is_cooperative) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(stable_abi, CUDA, library) {
  library.impl("double_and_flip", TORCH_BOX(&double_and_flip));
}
