"""`wmma`, as nvcc compiles it from the C++ interface."""

import ml_dtypes
import numpy as np
import pytest
from ptx import compile_cuda, faults, launch

from kernelgauge.model.findings import Kind

TEMPLATE = r"""
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;
using namespace nvcuda::wmma::experimental::precision;
using nvcuda::wmma::precision::tf32;

// Every matrix has a stride of 128. A goes through shared memory.
template <int M, int N, int K, class Factor, class Sum, class OfA, class OfB, layout_t kOfSums>
__device__ void product(const uint4* a, const void* b, const Sum* c, Sum* d) {
  __shared__ __align__(32) uint4 staged[2048];
  for (int at = threadIdx.x; at < 2048; at += 32) staged[at] = a[at];
  __syncthreads();
  fragment<matrix_a, M, N, K, Factor, OfA> left;
  fragment<matrix_b, M, N, K, Factor, OfB> right;
  fragment<accumulator, M, N, K, Sum> sum;
  using Stored = typename decltype(left)::storage_element_type;
  load_matrix_sync(left, (const Stored*)staged, 128);
  load_matrix_sync(right, (const Stored*)b, 128);
  load_matrix_sync(sum, c, 128, kOfSums);
  if constexpr (K == 128) bmma_sync(sum, left, right, sum, experimental::bmmaBitOpAND);
  else mma_sync(sum, left, right, sum);
  store_matrix_sync(d, sum, 128, kOfSums);
}

extern "C" __global__ void padded(float* out, int stride) {
  __shared__ __align__(32) half tile[512];
  for (int at = threadIdx.x; at < 512; at += 32) tile[at] = 1.0f;
  __syncthreads();
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  load_matrix_sync(left, tile, stride);  // here
  out[threadIdx.x] = left.x[0];
}
"""
DTYPES = {"half": np.float16, "__nv_bfloat16": ml_dtypes.bfloat16, "tf32": np.float32}
DTYPES |= {"float": np.float32, "double": np.float64, "int": np.int32, "signed char": np.int8}
FORMS = [
    ((16, 16, 16), "half", "float", "row col row"),
    ((16, 16, 16), "half", "half", "col row col"),
    ((32, 8, 16), "half", "half", "row row row"),
    ((8, 32, 16), "half", "float", "col col col"),
    ((32, 8, 16), "__nv_bfloat16", "float", "col col row"),
    ((8, 32, 16), "__nv_bfloat16", "float", "row row col"),
    ((16, 16, 8), "tf32", "float", "col row row"),
    ((16, 16, 16), "signed char", "int", "col row row"),
    ((8, 32, 16), "signed char", "int", "row col col"),
    ((8, 8, 4), "double", "double", "row row col"),
    ((8, 8, 32), "s4", "int", "row col row"),
    ((8, 8, 128), "b1", "int", "row col row"),
]


def source():
    text = TEMPLATE
    for at, ((m, n, k), factor, sum_, layouts) in enumerate(FORMS):
        a, b, c = layouts.split()
        arguments = f"{m}, {n}, {k}, {factor}, {sum_}, {a}_major, {b}_major, mem_{c}_major"
        text += f'extern "C" __global__ void form{at}(uint4* a, void* b, {sum_}* c, {sum_}* d)'
        text += f"{{ product<{arguments}>(a, b, c, d); }}\n"
    return text


def stored(matrix, type_, layout):
    lines = matrix if layout == "row" else matrix.T
    padded = np.zeros((256, 128), int)
    padded[: lines.shape[0], : lines.shape[1]] = lines
    if type_ in DTYPES:
        return padded.astype(DTYPES[type_])
    width = int(type_[1])
    fields = (padded % 2**width).reshape(-1, 8 // width) << width * np.arange(8 // width)
    return np.resize(fields.sum(1).astype(np.uint8), 32768)


@pytest.mark.parametrize("at", range(len(FORMS)), ids=[str(form) for form in FORMS])
def test_each_shape_type_and_layout(at):
    (m, n, k), factor, sum_, layouts = FORMS[at]
    rng, (low, high) = np.random.default_rng(at), (0, 2) if factor == "b1" else (-8, 8)
    a, b, c = (rng.integers(low, high, shape) for shape in [(m, k), (k, n), (m, n)])
    given = list(map(stored, (a, b, c), (factor, factor, sum_), layouts.split()))
    d = np.zeros_like(given[2])
    launch(compile_cuda(source()), f"form{at}", 1, 32, *given, d)
    assert (d == stored(a @ b + c, sum_, layouts.split()[2])).all()


def test_rows_in_shared_memory_must_be_aligned_to_16_bytes():
    module, out = compile_cuda(source()), np.zeros(32, np.float32)
    launch(module, "padded", 1, 32, out, 24)
    assert out.all()
    with faults(Kind.MISALIGNED, "16"):
        launch(module, "padded", 1, 32, out, 20)
