// The CUDA twin of row_scale.cpp: one warp for each row.

#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

namespace {

constexpr int kWarp = 32;

template <typename T>
__global__ void row_scale_kernel(const T* x, T* out, int64_t cols, float eps) {
  const int64_t start = blockIdx.x * cols;
  float largest = 0;
  for (int64_t col = threadIdx.x; col < cols; col += kWarp) {
    largest = fmaxf(largest, fabsf(static_cast<float>(x[start + col])));
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(0xffffffff, largest, distance));
  }
  for (int64_t col = threadIdx.x; col < cols; col += kWarp) {
    out[start + col] = static_cast<float>(x[start + col]) / (largest + eps);
  }
}

at::Tensor row_scale(const at::Tensor& given, double eps) {
  TORCH_CHECK(given.dim() == 2, "x must be a matrix");
  const c10::cuda::CUDAGuard on_its_device(given.device());
  const at::Tensor x = given.contiguous();
  at::Tensor out = at::empty_like(x);
  if (x.numel() == 0) {
    return out;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "row_scale", [&] {
    row_scale_kernel<<<x.size(0), kWarp, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.const_data_ptr<scalar_t>(), out.mutable_data_ptr<scalar_t>(), x.size(1), eps);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(example, CUDA, library) {
  library.impl("row_scale", &row_scale);
}
