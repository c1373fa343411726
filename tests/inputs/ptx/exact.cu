// Kernels for the tests of the exact run. Each block has 64 threads, and takes one row.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using bf16 = __nv_bfloat16;
constexpr int kThreads = 64;

#define FOR_COLUMNS(at) \
  for (int at = blockIdx.x * n + threadIdx.x; at < (blockIdx.x + 1) * n; at += kThreads)

template <class Value, class Combine>
__device__ Value reduce(Value value, Combine combine) {
  __shared__ Value warps[2];
  for (int distance = 16; distance > 0; distance /= 2) {
    Value other;
    for (int word = 0; word < sizeof(Value) / 4; ++word) {
      ((unsigned*)&other)[word] = __shfl_down_sync(~0u, ((unsigned*)&value)[word], distance);
    }
    value = combine(value, other);
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) {
    warps[threadIdx.x / 32] = value;
  }
  __syncthreads();
  return combine(warps[0], warps[1]);
}

template <class T>
__global__ void softmax(const T* x, T* out, int n, float scale) {
  float largest = -INFINITY;
  float sum = 0;
  FOR_COLUMNS(at) {
    largest = fmaxf(largest, float(x[at]));
  }
  largest = reduce(largest, [](float a, float b) { return fmaxf(a, b); });
  FOR_COLUMNS(at) {
    sum += expf((float(x[at]) - largest) * scale);
  }
  sum = reduce(sum, [](float a, float b) { return a + b; });
  FOR_COLUMNS(at) {
    out[at] = T(expf((float(x[at]) - largest) * scale) / sum);
  }
}

struct Moments {
  float count;
  float mean;
  float squares;
};

__device__ Moments merged(Moments a, Moments b) {
  const float count = a.count + b.count;
  const float share = count > 0 ? b.count / count : 0;
  const float step = b.mean - a.mean;
  return {count, a.mean + step * share, a.squares + b.squares + step * step * a.count * share};
}

template <class T>
__global__ void layer_norm(const T* x, T* out, int n, float epsilon) {
  Moments moments = {};
  FOR_COLUMNS(at) {
    moments = merged(moments, {1, float(x[at]), 0});
  }
  moments = reduce(moments, merged);
  FOR_COLUMNS(at) {
    out[at] = T((float(x[at]) - moments.mean) * rsqrtf(moments.squares / n + epsilon));
  }
}

template <class T>
__global__ void gelu(const T* x, T* out, int n) {
  FOR_COLUMNS(at) {
    const float value = x[at];
    out[at] = T(0.5f * value * (1 + erff(value * 0.70710678f)));
  }
}

// A block of one warp makes one tile of a @ b.T. The sizes are multiples of 16.
template <class T, class Factor, int kDepth>
__device__ void multiply(const T* a, const T* b, float* out, int k) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, kDepth, Factor, row_major> left;
  fragment<matrix_b, 16, 16, kDepth, Factor, col_major> right;
  fragment<accumulator, 16, 16, kDepth, float> sum;
  fill_fragment(sum, 0);
  for (int at = 0; at < k; at += kDepth) {
    load_matrix_sync(left, a + blockIdx.x * 16 * k + at, k);
    load_matrix_sync(right, b + at, k);
    mma_sync(sum, left, right, sum);
  }
  store_matrix_sync(out + blockIdx.x * 256, sum, 16, mem_row_major);
}

template <class T>
__global__ void product(const T* a, const T* b, float* out, int k) {
  if constexpr (sizeof(T) == 4) {
    multiply<T, nvcuda::wmma::precision::tf32, 8>(a, b, out, k);
  } else {
    multiply<T, T, 16>(a, b, out, k);
  }
}

#define FOR_TYPE(T)                                              \
  template __global__ void softmax(const T*, T*, int, float);    \
  template __global__ void layer_norm(const T*, T*, int, float); \
  template __global__ void gelu(const T*, T*, int);              \
  template __global__ void product(const T*, const T*, float*, int);
FOR_TYPE(float)
FOR_TYPE(half)
FOR_TYPE(bf16)

// These give x * 0.3 * factor, each by way of some trick on bits.
#define SCALING(name) extern "C" __global__ void name(const bf16* x, bf16* out, int n, float factor)

SCALING(plainly) {
  FOR_COLUMNS(at) {
    out[at] = float(x[at]) * 0.3f * factor;
  }
}

SCALING(in_packed_vectors) {
  for (int at = threadIdx.x; at < n / 8; at += kThreads) {
    uint4 vector = ((const uint4*)(x + blockIdx.x * n))[at];
    for (int pair = 0; pair < 4; ++pair) {
      auto& two = ((__nv_bfloat162*)&vector)[pair];
      two = __lowhigh2highlow(-(-__lowhigh2highlow(two) * __float2bfloat162_rn(0.3f * factor)));
    }
    ((uint4*)(out + blockIdx.x * n))[at] = vector;
  }
}

SCALING(rounding_in_software) {
  FOR_COLUMNS(at) {
    const unsigned wide = ((const unsigned short*)x)[at] << 16;
    const unsigned bits = __float_as_uint(__uint_as_float(wide) * 0.3f * factor);
    ((unsigned short*)out)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

SCALING(rounding_stochastically) {
  FOR_COLUMNS(at) {
    const unsigned bits = __float_as_uint(float(x[at]) * 0.3f * factor);
    ((unsigned short*)out)[at] = (bits + (at * 2654435761u >> 16)) >> 16;
  }
}

SCALING(with_the_sign_apart) {
  FOR_COLUMNS(at) {
    const unsigned bits = __float_as_uint(x[at]);
    const float size = __uint_as_float(bits & 0x7fffffff) * 0.3f * factor;
    out[at] = __uint_as_float(__float_as_uint(size) ^ (bits & 0x80000000));
  }
}

SCALING(copying_bytes) {
  __shared__ bf16 staged[kThreads];
  FOR_COLUMNS(at) {
    staged[threadIdx.x] = float(x[at]) * 0.3f * factor;
    for (int byte = 0; byte < 2; ++byte) {
      ((volatile char*)(out + at))[byte] = ((volatile char*)(staged + threadIdx.x))[byte];
    }
  }
}

struct Scales {
  float wide;
  bf16 narrow;
};

extern "C" __global__ void scale_by_struct(const bf16* x, bf16* out, int n, Scales scales) {
  FOR_COLUMNS(at) {
    out[at] = float(x[at]) * scales.wide * float(scales.narrow);
  }
}

// These give the sum of each row.
#define SUM(name) extern "C" __global__ void name(const bf16* x, bf16* out, int n)

SUM(in_float32) {
  float sum = 0;
  for (int at = 0; threadIdx.x == 0 && at < n; ++at) {
    sum += float(x[blockIdx.x * n + at]);
    out[blockIdx.x] = sum;
  }
}

SUM(round_a_loop) {
  bf16 sum = 0.0f;
  for (int at = 0; threadIdx.x == 0 && at < n; ++at) {
    sum += x[blockIdx.x * n + at];  // here
    out[blockIdx.x] = sum;
  }
}

SUM(through_shuffles) {
  float own = 0;
  for (int at = threadIdx.x % 32; at < n; at += 32) {
    own += float(x[blockIdx.x * n + at]);
  }
  bf16 sum = own;
  for (int distance = 16; distance > 0; distance /= 2) {
    sum = float(sum) + float(__shfl_xor_sync(~0u, sum, distance));  // here
  }
  out[blockIdx.x] = sum;
}

SUM(through_shared_memory) {
  __shared__ bf16 sums[kThreads];
  float own = 0;
  FOR_COLUMNS(at) {
    own += float(x[at]);
  }
  sums[threadIdx.x] = own;
  for (int half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      sums[threadIdx.x] += sums[threadIdx.x + half];  // here
    }
  }
  if (threadIdx.x == 0) {
    out[blockIdx.x] = sums[0];
  }
}

// On an sm80 this is a loop round a compare-and-swap.
SUM(by_swapping) {
  FOR_COLUMNS(at) {
    atomicAdd(out + blockIdx.x, x[at]);  // here
  }
}

extern "C" __global__ void add_atomically(const float* x, float* out, int n) {
  FOR_COLUMNS(at) {
    atomicAdd(out + blockIdx.x, x[at] / 3);
  }
}

extern "C" __global__ void largest_by_bits(const float* x, float* out, int n) {
  FOR_COLUMNS(at) {
    atomicMax((int*)out + blockIdx.x, __float_as_int(fabsf(x[at] / 3)));
  }
}

// Gives rint(x * 5) / 3 by a magic number, and dequantises that again by another.
extern "C" __global__ void by_magic_numbers(const float* x, float* out, int n) {
  FOR_COLUMNS(at) {
    const int whole = __fadd_rn(__fadd_rn(x[at] * 5, 12582912.0f), -12582912.0f);
    const half made = __ushort_as_half(0x6400 | (whole + 128));
    out[at] = float(made - __ushort_as_half(0x6480)) / 3;
  }
}

extern "C" __global__ void exponents(const bf16* x, bf16* out, int n) {
  FOR_COLUMNS(at) {
    out[at] = __ushort_as_bfloat16(__bfloat16_as_ushort(x[at] * x[at]) & 0x7f80);  // here
  }
}
