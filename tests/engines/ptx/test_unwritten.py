"""Values that nobody wrote are a fault only where they reach a result, an address or a branch."""

import numpy as np
import pytest
from ptx import compile_cuda, faults, launch, unwritten

from kernelgauge.model.findings import Kind

SOURCE = r"""
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>

// The compiler cannot tell that this is not set, and so does not choose a value for it.
__device__ float unset() {
  float value;
  asm volatile("" : "=f"(value));
  return value;
}

__global__ void accumulate(float* x, float* out, int use) {
  float old = x[threadIdx.x];  // here
  asm volatile("" : "+f"(old));
  if (use == 1) out[threadIdx.x] = old + 1;
  if (use == 2) out[__float_as_int(old) & 1] = 1;
  if (use == 3) for (int i = 0; i < old; ++i) out[threadIdx.x] += i;
  if (use == 4) out[threadIdx.x] = old * 0.0f;
}

__global__ void add_into(float* out) {
  atomicAdd(out, 1.0f);  // here
}

__global__ void scale_halves(const __half2* x, __half* out, int n) {
  __half2 pair = __hmul2(x[threadIdx.x], __float2half2_rn(2));  // here
  out[2 * threadIdx.x] = pair.x;
  if (2 * threadIdx.x + 1 < n) out[2 * threadIdx.x + 1] = pair.y;
}

__global__ void from_shared(float* out, int written, int used) {
  __shared__ float tile[32];
  if (threadIdx.x < written) tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  float value = tile[31 - threadIdx.x];  // here
  asm volatile("" : "+f"(value));
  value = 31 - threadIdx.x < used ? value : 0;
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  out[blockIdx.x] = value;
}

__global__ void from_local(float* out, int written, int index) {
  float own[16];
  for (int i = 0; i < written; ++i) own[i] = i;
  out[0] = own[index];  // here
}

__global__ void from_register(const float* x, float* out, int loaded, int stored) {
  float value = unset(); if (threadIdx.x < loaded) value = x[threadIdx.x]; value *= 2;  // here
  asm volatile("" : "+f"(value));
  if (threadIdx.x < stored) out[threadIdx.x] = value;
}

__global__ void partial_warp(float* out, bool guards) {
  float value = 1;
  for (int step = 16; step > 0; step /= 2) {
    float other = __shfl_down_sync(~0u, value, step);  // here
    if (!guards || threadIdx.x + step < blockDim.x) value += other;
  }
  if (threadIdx.x == 0) out[0] = value;
}

__global__ void outside_the_mask(float* out, int stored) {
  float value = __shfl_xor_sync(0xffff, 1.0f * threadIdx.x, 1);  // here
  __syncthreads();
  if (threadIdx.x < stored) out[threadIdx.x] = value;
}

__global__ void with_padding(float2* out) {
  *out = make_float2(1, unset());  // here
}

__global__ void divide(const int* x, int* out, bool guards) {
  int quotient = 100 / x[threadIdx.x];  // here
  asm volatile("" : "+r"(quotient));
  out[threadIdx.x] = guards && x[threadIdx.x] == 0 ? 0 : quotient;
}

__global__ void through_a_copy(const float* x, float* out, int n) {
  __shared__ float4 tile;
  __pipeline_memcpy_async(&tile, x, 16);  // here
  __pipeline_commit();
  __pipeline_wait_prior(0);
  out[0] = ((float*)&tile)[n];
}

__global__ void product(const __half* a, float* out, int rows) {
  const unsigned* pairs = (const unsigned*)a + threadIdx.x / 4 * 4 + threadIdx.x % 4;
  unsigned upper = pairs[0], lower = pairs[32], ones = 0x3c003c00;  // here
  float d[4] = {};
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(upper), "r"(lower), "r"(ones));
  for (int half = 0; half < 2; ++half)
    if (threadIdx.x / 4 + 8 * half < rows) out[threadIdx.x / 4 + 8 * half] = d[2 * half];
}
"""


@pytest.fixture(scope="module")
def module():
    return compile_cuda(SOURCE)


def zeros(count, dtype=np.float32):
    return np.zeros(count, dtype)


def partly_written(count, written, dtype=np.float32):
    array = unwritten(count, dtype)
    array[:written] = 1
    return array


@pytest.mark.parametrize(
    ("use", "words"),
    [(1, "a stored value"), (2, "an address"), (3, "a branch"), (4, "a stored value")],
)
def test_an_unwritten_element_is_blamed_where_it_is_read(module, use, words):
    x = partly_written(32, 5)
    launch(module, "accumulate", 1, 32, x, zeros(32), 0)
    launch(module, "accumulate", 1, 5, x, zeros(32), use)
    with faults(Kind.UNINITIALIZED, rf"reads arg0\[5\], which nobody wrote.* reaches {words} at"):
        launch(module, "accumulate", 1, 32, x, zeros(32), use)


def test_an_atomic_needs_a_written_element(module):
    launch(module, "add_into", 1, 32, zeros(1))
    with faults(Kind.UNINITIALIZED, r"atomically updates arg0\[0\], which nobody wrote"):
        launch(module, "add_into", 1, 32, unwritten(1))


def test_half_of_a_packed_register_may_be_unwritten(module):
    x, out = partly_written(8, 7, np.float16), zeros(8, np.float16)
    launch(module, "scale_halves", 1, 4, x, out, 7)
    assert out.tolist() == [2] * 7 + [0]
    with faults(Kind.UNINITIALIZED, r"reads arg0\[7\]"):
        launch(module, "scale_halves", 1, 4, x, out, 8)


def test_shared_memory_starts_unwritten(module):
    out = zeros(2)
    launch(module, "from_shared", 2, 32, out, 10, 10)
    assert out.tolist() == [45, 45]
    with faults(Kind.UNINITIALIZED, r"reads the shared tile\[10\].*nobody wrote"):
        launch(module, "from_shared", 2, 32, out, 10, 11)


def test_local_memory_starts_unwritten(module):
    launch(module, "from_local", 1, 1, zeros(1), 5, 4)
    with faults(Kind.UNINITIALIZED, "reads byte 20 of the thread's local arrays, which nobody"):
        launch(module, "from_local", 1, 1, zeros(1), 5, 5)


def test_a_register_may_stay_unset_in_lanes_that_do_not_store(module):
    launch(module, "from_register", 1, 32, zeros(20), zeros(32), 20, 20)
    with faults(Kind.UNINITIALIZED, r"thread \(20, 0, 0\).* a variable that it has not set"):
        launch(module, "from_register", 1, 32, zeros(20), zeros(32), 20, 21)


def test_a_shuffle_from_an_absent_lane(module):
    out = zeros(1)
    launch(module, "partial_warp", 1, 20, out, True)
    assert out[0] == 20
    with faults(Kind.UNINITIALIZED, r"shuffles from lane \d+, which takes no part"):
        launch(module, "partial_warp", 1, 20, out, False)


def test_a_shuffle_by_a_lane_outside_its_mask(module):
    launch(module, "outside_the_mask", 1, 32, zeros(32), 16)
    with faults(Kind.UNINITIALIZED, "a mask that leaves out its own lane"):
        launch(module, "outside_the_mask", 1, 32, zeros(32), 17)


def test_only_a_workspace_of_bytes_may_hold_padding(module):
    launch(module, "with_padding", 1, 1, zeros(8, np.uint8))
    with faults(Kind.UNINITIALIZED, "a variable that it has not set"):
        launch(module, "with_padding", 1, 1, zeros(2))


def test_an_integer_divided_by_zero(module):
    x = np.arange(8, dtype=np.int32)
    launch(module, "divide", 1, 8, x, zeros(8, np.int32), True)
    with faults(Kind.UNINITIALIZED, "divides an integer by zero"):
        launch(module, "divide", 1, 8, x, zeros(8, np.int32), False)


def test_an_asynchronous_copy_carries_the_mark(module):
    launch(module, "through_a_copy", 1, 1, partly_written(4, 3), zeros(1), 2)
    with faults(Kind.UNINITIALIZED, r"reads arg0\[3\]"):
        launch(module, "through_a_copy", 1, 1, partly_written(4, 3), zeros(1), 3)


def test_an_unwritten_row_of_a_matrix_spoils_only_its_own(module):
    a, out = partly_written(16 * 8, 11 * 8, np.float16), zeros(16)
    launch(module, "product", 1, 32, a, out, 11)
    assert out.tolist() == [8] * 11 + [0] * 5
    with faults(Kind.UNINITIALIZED, "reads arg0"):
        launch(module, "product", 1, 32, a, out, 12)


def test_the_fault_can_be_waived(module):
    waived = frozenset({Kind.UNINITIALIZED})
    stats = launch(module, "accumulate", 1, 32, unwritten(32), zeros(32), 1, waived=waived)
    assert [fault.kind for fault in stats.waived] == [Kind.UNINITIALIZED]
