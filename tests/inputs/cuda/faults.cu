#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "functions.h"

namespace {

constexpr int kWarp = 32;
constexpr int kBlock = 128;

int blocks_for(int64_t count) {
  return (count + kBlock - 1) / kBlock;
}

at::BFloat16* bfloats(const Tensor& tensor) {
  return static_cast<at::BFloat16*>(tensor.data_ptr());
}

// Each warp's worth of values shares a scale of 2 ** (code - 127).
__global__ void dequantise_kernel(const float* x, const uint8_t* codes, float* out, int count,
                                  bool is_broken) {
  const int at = blockIdx.x * kBlock + threadIdx.x;
  if (at < count) {
    const uint32_t code = codes[at / kWarp];
    const bool is_subnormal = code == 0 && !is_broken;
    out[at] = x[at] * __uint_as_float(is_subnormal ? 0x400000 : code << 23);  // FAULT dequantise
  }
}

template <typename Combine>
__device__ float across_warp(float value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

__global__ void softmax_kernel(const float* x, float* out, int cols, float scale, bool is_broken) {
  const int start = blockIdx.x * cols;
  float largest = is_broken ? -5e4f : -INFINITY;
  for (int col = threadIdx.x; col < cols; col += kWarp) {
    largest = fmaxf(largest, x[start + col] * scale);
  }
  largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
  float total = 0;
  for (int col = threadIdx.x; col < cols; col += kWarp) {
    total += expf(x[start + col] * scale - largest);
  }
  total = across_warp(total, [](float a, float b) { return a + b; });
  for (int col = threadIdx.x; col < cols; col += kWarp) {
    const float weight = expf(x[start + col] * scale - largest);
    out[start + col] = total > 0 ? weight / total : 0;  // FAULT softmax
  }
}

// Each thread stages two of the biases. What the spare ones stage is never used.
__global__ void add_bias_kernel(const float* x, const float* bias, float* out, int cols,
                                bool is_broken) {
  __shared__ float staged[2 * kWarp];
  const int pair = threadIdx.x;
  for (int half = 0; half < 2; ++half) {
    const int col = is_broken ? 2 * min(pair, cols - 1) + half : min(2 * pair + half, cols - 1);
    staged[2 * pair + half] = bias[col];  // FAULT add_bias
  }
  __syncthreads();
  for (int col = threadIdx.x; col < cols; col += kWarp) {
    out[blockIdx.x * cols + col] = x[blockIdx.x * cols + col] + staged[col];
  }
}

__global__ void double_rows_kernel(const float* x, float* out, int cols) {  // FAULT double_rows
  for (int col = threadIdx.x; col < cols; col += blockDim.x) {
    out[blockIdx.x * cols + col] = 2 * x[blockIdx.x * cols + col];
  }
}

__global__ void triple_kernel(const at::BFloat16* x, at::BFloat16* out, int count, bool is_broken) {
  const int at = blockIdx.x * kBlock + threadIdx.x;
  if (at < count) {
    const float value = 3 * static_cast<float>(x[at]);
    out[at] = is_broken ? value * 1.0001f : value;  // FAULT triple
  }
}

template <typename Sum>
__global__ void sum_rows_kernel(const at::BFloat16* x, at::BFloat16* out, int cols) {
  Sum total = 0.0f;
  for (int col = 0; col < cols; ++col) {
    total += static_cast<Sum>(x[blockIdx.x * cols + col]);  // FAULT sum_rows
  }
  out[blockIdx.x] = total;
}

}  // namespace

Tensor dequantise(const Tensor& x, const Tensor& codes, bool is_broken) {
  const Tensor dense = x.contiguous();
  const Tensor dense_codes = codes.contiguous();
  Tensor out = at::empty_like(dense);
  dequantise_kernel<<<blocks_for(x.numel()), kBlock>>>(dense.data_ptr<float>(),
                                                       dense_codes.data_ptr<uint8_t>(),
                                                       out.data_ptr<float>(), x.numel(), is_broken);
  return out;
}

Tensor softmax(const Tensor& x, double scale, bool is_broken) {
  const Tensor dense = x.contiguous();
  Tensor out = at::empty_like(dense);
  softmax_kernel<<<x.size(0), kWarp>>>(dense.data_ptr<float>(), out.data_ptr<float>(), x.size(1),
                                       scale, is_broken);
  return out;
}

Tensor add_bias(const Tensor& x, const Tensor& bias, bool is_broken) {
  const Tensor dense = x.contiguous();
  const Tensor dense_bias = bias.contiguous();
  Tensor out = at::empty_like(dense);
  add_bias_kernel<<<x.size(0), kWarp>>>(dense.data_ptr<float>(), dense_bias.data_ptr<float>(),
                                        out.data_ptr<float>(), x.size(1), is_broken);
  return out;
}

Tensor double_rows(const Tensor& x, bool is_broken) {
  const Tensor dense = x.contiguous();
  Tensor out = at::empty_like(dense);
  const int threads = is_broken ? x.size(1) : std::min<int>(x.size(1), 1024);
  double_rows_kernel<<<x.size(0), threads>>>(dense.data_ptr<float>(), out.data_ptr<float>(),
                                             x.size(1));
  return out;
}

Tensor triple(const Tensor& x, bool is_broken) {
  const Tensor dense = x.contiguous();
  Tensor out = at::empty_like(dense);
  triple_kernel<<<blocks_for(x.numel()), kBlock>>>(bfloats(dense), bfloats(out), x.numel(),
                                                   is_broken);
  return out;
}

Tensor sum_rows(const Tensor& x, bool is_broken) {
  const Tensor dense = x.contiguous();
  Tensor out = at::empty({x.size(0)}, x.options());
  const auto kernel = is_broken ? sum_rows_kernel<at::BFloat16> : sum_rows_kernel<float>;
  kernel<<<x.size(0), 1>>>(bfloats(dense), bfloats(out), x.size(1));
  return out;
}
