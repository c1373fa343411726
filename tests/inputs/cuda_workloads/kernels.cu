#include "launches.h"
#include "settings.cuh"

namespace {

constexpr int kWarp = 32;

int64_t blocks_for(int64_t count) {
  return (count + kThreads - 1) / kThreads;
}

template <typename Index>
__global__ void add_kernel(const float* x, const float* y, float* out, int64_t count) {
  const Index at = static_cast<Index>(blockIdx.x) * kThreads + threadIdx.x;  // FAULT overflow
  if (at < count) {
    out[at] = x[at] + y[at];
  }
}

__global__ void scale_rows_kernel(const float* x, float* out, int64_t cols) {
  const int64_t row = blockIdx.x + blockIdx.y;
  for (int64_t col = threadIdx.x; col < cols; col += kThreads) {
    out[row * cols + col] = 2 * x[row * cols + col];
  }
}

__global__ void norm_kernel(const float* x, const float* weight, float* out, int64_t cols) {
  const int64_t start = blockIdx.x * cols;
  float squares = 0;
  for (int64_t col = threadIdx.x; col < cols; col += kWarp) {
    squares += x[start + col] * x[start + col];
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(0xffffffff, squares, distance);
  }
  const float scale = rsqrtf(squares / cols + kEpsilon);
  for (int64_t col = threadIdx.x; col < cols; col += kWarp) {
    out[start + col] = x[start + col] * scale * weight[col];
  }
}

template <int kFactor>
__global__ void times_kernel(const float* x, float* out, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < count; at += stride) {
    out[at] = kFactor * x[at];
  }
}

}  // namespace

void launch_add(const float* x, const float* y, float* out, int64_t count, int index_bits) {
  const auto kernel = index_bits == 32 ? add_kernel<int> : add_kernel<int64_t>;
  kernel<<<blocks_for(count), kThreads>>>(x, y, out, count);
}

void launch_scale_rows(const float* x, float* out, int64_t rows, int64_t cols, bool rows_along_y) {
  scale_rows_kernel<<<rows_along_y ? dim3(1, rows) : dim3(rows), kThreads>>>(x, out, cols);
}

void launch_norm(const float* x, const float* weight, float* out, int64_t rows, int64_t cols) {
  norm_kernel<<<rows, kWarp>>>(x, weight, out, cols);
}

void launch_negate(const float* x, float* out, int64_t count, bool is_wrong_when_large) {
  const bool is_wrong = is_wrong_when_large && count > 100'000;
  (is_wrong ? times_kernel<-2> : times_kernel<-1>)<<<8, kThreads>>>(x, out, count);
}
