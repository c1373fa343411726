"""Surveys of CUDA kernels at sizes that no memory is spent on."""

import itertools
import re

import numpy as np
import pytest
from ptx import compile_cuda, faults, in_three_axes, kernel_of, pointer_to

from kernelgauge.engines.core.records import Buffer, Pointer
from kernelgauge.engines.ptx import PtxEngine
from kernelgauge.engines.ptx.names import kernel_name
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind

SOURCE = r"""
#include <cstdint>
using i64 = int64_t;

template <class Index>
__global__ void add(const float* x, const float* y, float* out, i64 n) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;  // here
  if (i < n) out[i] = x[i] + y[i];
}

template <class Index>
__global__ void strided(const float* x, float* out, i64 n) {
  const Index stride = gridDim.x * blockDim.x;
  for (Index i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += stride)
    out[i] = 2 * x[i];
}

__global__ void cut_on_the_host(const float* x, float* out, int n) {
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    out[i] = 2 * x[i];
}

template <class Index>
__global__ void rms(const float* x, const float* weight, float* out, int cols) {
  const Index start = Index(blockIdx.x) * cols;  // here
  __shared__ float sums[32];
  float sum = 0;
  for (int col = threadIdx.x; col < cols; col += blockDim.x) sum += x[start + col] * x[start + col];
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += sums[warp];
  const float scale = rsqrtf(sum / cols);
  for (int col = threadIdx.x; col < cols; col += blockDim.x)
    out[start + col] = x[start + col] * scale * weight[col];
}

__global__ void product(const float* a, const float* b, float* out, int n, bool is_causal) {
  const i64 row = blockIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < (is_causal ? row + 1 : n); ++k) sum += a[row * n + k] * b[i64(k) * n + col];
  out[row * n + col] = sum;
}

__global__ void meant_to_wrap(const float* x, float* out, i64 n, unsigned slots, int shift) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= n) return;
  unsigned hash = unsigned(i) * 2654435761u + 12345u;
  float sum = x[hash % slots] + x[hash % 1000u] + x[(uint64_t(hash) * slots) >> 32];
  hash = (hash ^ hash >> 15) * 31u + unsigned(i);
  sum += x[hash & 1023] + x[__umulhi(hash, slots)];
  if (unsigned(int(threadIdx.x) + shift) < 16u) sum += x[int(threadIdx.x) + shift];
  if (hash < 0x40000000u) out[i] = sum;
}

template <class Index>
__global__ void lookup(const float* table, const int* ids, float* out, int width) {
  const Index at = Index(ids[blockIdx.x]) * width + int(threadIdx.x);  // here
  out[i64(blockIdx.x) * width + threadIdx.x] = table[at];
}

__global__ void passes_on(float* out, int cols, bool by_shuffle) {
  __shared__ int shared;
  int start = 0;
  if (threadIdx.x == 0) shared = start = blockIdx.x * cols;  // here
  __syncthreads();
  if (by_shuffle) out[__shfl_sync(~0u, start, 0)] = 0;
  else out[shared] = 1;
}

__global__ void segments(const float* x, const i64* ends, float* out) {
  float sum = 0;
  for (i64 i = ends[blockIdx.x] + threadIdx.x; i < ends[blockIdx.x + 1]; i += 32) sum += x[i];
  atomicAdd(out + blockIdx.x, sum);
}

__global__ void skips_zeros(const float* x, float* out, i64 n) {
  for (i64 i = threadIdx.x; i < n; i += blockDim.x) {
    if (x[i] < 0) __trap();
    if (x[i] != 0) out[i] = x[i] > 20 ? x[i] : log1pf(expf(x[i]));
  }
}

__global__ void running_mean(const float* x, float* out, i64 n) {
  float count = 0, mean = 0;
  for (i64 i = threadIdx.x; i < n; i += blockDim.x) mean += (x[i] - mean) / ++count;
  if (count > 0) out[threadIdx.x] = mean;
}

__global__ void ring(const float* x, float* out, i64 trips) {
  float sum = 0;
  int stage = 0, slot = 0;
#pragma unroll 1
  for (i64 trip = 0; trip < trips; ++trip) {
    sum += x[stage] + x[4 + slot];
    stage = stage == 2 ? 0 : stage + 1;
    slot = (slot + 1) & 3;
  }
  out[0] = sum;
}

__global__ void overruns(float* out, i64 n) {
  for (i64 i = threadIdx.x; i <= n; i += blockDim.x)
    out[i] = 0;  // here
}

struct Tensors { float* data[4]; i64 sizes[4]; };
__global__ void clear_all(Tensors tensors) {
  for (i64 i = threadIdx.x; i < tensors.sizes[blockIdx.x]; i += blockDim.x)
    tensors.data[blockIdx.x][i] = 0;
}

__global__ void tiles(const int4* x, float* out, int steps) {
  __shared__ int4 tile[32];
  float d[4] = {};
  for (int step = 0; step < steps; ++step) {
    const unsigned to = __cvta_generic_to_shared(tile + threadIdx.x);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;"
                 :: "r"(to), "l"(x + 32 * i64(step) + threadIdx.x) : "memory");
    const int4 v = tile[threadIdx.x];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%4,%5},"
        "{%0,%1,%2,%3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
  }
  out[threadIdx.x] = d[0];
}

__global__ void unknown_instruction(float* out) {
  asm volatile("discard.global.L2 [%0], 128;" :: "l"(out));
}

const void* instances[] = {
    (void*)add<int>, (void*)add<unsigned>, (void*)add<i64>, (void*)rms<int>, (void*)rms<i64>,
    (void*)strided<int>, (void*)strided<unsigned>, (void*)strided<i64>, (void*)lookup<int>,
    (void*)lookup<i64>};
"""

HUGE = 3 << 30
_addresses = itertools.count(1 << 56, 1 << 44)


def floats(name, *shape):
    strides = tuple(int(np.prod(shape[at + 1 :])) for at in range(len(shape)))
    buffer = Buffer(next(_addresses), 4 * shape[0] * strides[0], None, fresh=False)
    return Pointer(name, buffer, 0, shape, strides, 4, "float32")


def run(method, name, grid, block, *args):
    kernel, engine = kernel_of(compile_cuda(SOURCE), name), PtxEngine(in_three_axes(block))
    return getattr(engine, method)(kernel, in_three_axes(grid), args, lambda address: None)


def survey(*launch):
    return run("survey", *launch)


def moved(found):
    return {name: (item.read, item.written) for name, item in found.traffic.items()}


def add(index, n, method="survey"):
    tensors = (floats(name, n) for name in ("x", "y", "out"))
    return run(method, f"add<{index}>", -(-n // 256), 256, *tensors, n)


def norm(index, rows, cols, method="survey"):
    tensors = floats("x", rows, cols), floats("weight", cols), floats("out", rows, cols)
    return run(method, f"rms<{index}>", rows, 256, *tensors, cols)


def strided(index, n):
    return survey(f"strided<{index}>", 4, 128, floats("x", n), floats("out", n), n)


@pytest.mark.parametrize("n", [1, 1000, 50_000_017, 5 * HUGE + 3])
def test_an_add_moves_each_element_once(n):
    found = add("long", n)
    assert moved(found) == {"x": (4 * n, 0), "y": (4 * n, 0), "out": (0, 4 * n)}
    assert (found.flops, found.guessed, found.unchecked) == (n, False, ())
    assert found.exact == (n <= 1000)


@pytest.mark.parametrize(("rows", "cols"), [(16384, 4096), (1 << 20, 5000), (3, 100_000_001)])
def test_a_norm_reads_its_rows_twice_and_shares_its_weight(rows, cols):
    found, size = norm("long", rows, cols), 4 * rows * cols
    assert moved(found) == {"x": (2 * size, 0), "weight": (size, 0), "out": (0, size)}
    assert found.exact
    assert found.traffic["weight"].distinct_read == 4 * cols
    assert found.traffic["x"].distinct_read == size
    if cols < 10_000:
        assert found.traffic["x"].reread == size


def test_a_grid_stride_loop_of_millions_of_trips_is_counted_exactly():
    found = strided("long", HUGE + 77)
    assert moved(found) == {"x": (4 * (HUGE + 77), 0), "out": (0, 4 * (HUGE + 77))}
    assert found.exact
    assert sum(found.loaded.values()) == 4 * (HUGE + 77)
    assert HUGE / 128 / 8 < max(found.executions.values()) <= HUGE / 128 + 4  # It is unrolled.


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_product_has_its_flops(is_causal):
    n = 8192
    matrices = (floats(name, n, n) for name in ("a", "b", "out"))
    found = survey("product", (n // 64, n), 64, *matrices, n, is_causal)
    assert found.flops == (n * n * (n + 1) if is_causal else 2 * n**3)
    assert found.traffic["a"].read * 32 == found.traffic["b"].read  # A warp shares each of `a`.


def test_tensor_cores_and_asynchronous_copies_are_counted():
    steps = 1_000_003
    found = survey("tiles", 1, 32, floats("x", 128 * steps), floats("out", 32), steps)
    assert (found.dot_flops, found.dot_bits) == (2 * 16 * 8 * 16 * steps, 16)
    assert found.traffic["x"].read == 512 * steps


def test_an_int_index_holds_to_its_last_value_and_no_further():
    assert add("int", 1 << 30, "reach").int32_share == pytest.approx(0.5)
    assert add("int", 1 << 31, "reach").int32_share == 1
    with faults(Kind.OVERFLOW, r"overflows 32 bits \(with results such as 2,147,483,648\)"):
        add("int", (1 << 31) + 1, "reach")
    assert add("long", HUGE, "reach").int32_share < 0.01


def test_an_unsigned_index_holds_twice_as_far():
    assert add("unsigned int", HUGE, "reach").int32_share == pytest.approx(0.75)
    with faults(Kind.OVERFLOW, "4,294,967,296"):
        add("unsigned int", (1 << 32) + 1)


def test_an_overflow_is_blamed_on_its_own_line():
    norm("int", 1 << 19, 4096)
    with faults(Kind.OVERFLOW, r"reaches an address in x at .*kernels.cu:\d+"):
        norm("int", (1 << 19) + 1, 4096)


@pytest.mark.parametrize(("index", "n"), [("int", HUGE), ("unsigned int", 2 * HUGE)])
def test_a_counter_that_wraps_late_in_its_loop_is_found(index, n):
    strided(index, n // 2)
    with pytest.raises(KernelFault, match="overflows 32 bits"):
        strided(index, n)


@pytest.mark.parametrize("n", [HUGE, 1 << 32, (1 << 32) + 1000])
def test_a_size_that_the_host_has_cut_is_found(n):
    with pytest.raises(KernelFault, match=f"parameter 3 .* keep of {n:,}") as caught:
        survey("cut_on_the_host", 4, 128, floats("x", n), floats("out", n), n)
    assert caught.value.kind is Kind.OVERFLOW


def test_a_parameter_that_only_looks_like_a_cut_size_is_no_fault():
    assert not norm("long", (1 << 20) + 1, 4096).unchecked


@pytest.mark.parametrize("n", [1 << 20, 4 * HUGE])
def test_hashes_and_negative_offsets_may_wrap(n):
    found = survey("meant_to_wrap", n // 256, 256, floats("x", n), floats("out", n), n, 77777, -5)
    assert not (found.unchecked or found.guessed)


def test_a_grid_axis_of_16_bits_is_held_to_its_limit():
    def reach(rows):
        matrices = (floats(name, rows, rows) for name in ("a", "b", "out"))
        return run("reach", "product", (1, rows), 32, *matrices, rows, False)

    assert reach(65535).grid_share == 1
    with pytest.raises(KernelFault, match="65535") as caught:
        reach(65536)
    assert caught.value.kind is Kind.GRID_LIMIT


def test_an_int_product_of_loaded_indices_cannot_reach_the_end_of_a_huge_table():
    def lookup(index, rows):
        tensors = floats("table", rows, 64), floats("ids", 100), floats("out", 100, 64)
        return survey(f"lookup<{index}>", 100, 64, *tensors, 64)

    assert moved(lookup("int", 1 << 25))["table"] == (100 * 64 * 4, 0)
    assert not lookup("long", 1 << 26).unchecked
    with faults(Kind.OVERFLOW, "multiplies loaded data in 32 bits for an offset into table"):
        lookup("int", 1 << 26)


def test_an_offset_that_another_thread_has_computed_never_wraps_unseen():
    def passes_on(rows, by_shuffle):
        return survey("passes_on", rows, 32, floats("out", rows, 4096), 4096, by_shuffle)

    assert not passes_on(1 << 19, True).unchecked
    assert not passes_on(1 << 19, False).unchecked
    with faults(Kind.OVERFLOW, "reaches an address in out"):
        passes_on(1 << 20, True)
    assert "through shared or local memory" in passes_on(1 << 20, False).unchecked[0]


def test_trips_that_data_decides_are_followed_or_else_marked():
    def segments(n, ends):
        return survey("segments", 2, 32, floats("x", n), ends, floats("out", 2))

    known = segments(HUGE, pointer_to(np.array([0, 999, HUGE]), "ends"))
    assert (moved(known)["x"], known.guessed, known.unchecked) == ((4 * HUGE, 0), False, ())
    small = segments(1 << 20, floats("ends", 6))
    assert (small.guessed, small.error, small.unchecked) == (True, 1, ())
    assert "depend on data" in segments(HUGE, floats("ends", 6)).unchecked[0]


def test_a_branch_on_data_is_guessed_the_way_that_accesses_memory():
    found = survey("skips_zeros", 1, 64, floats("x", HUGE), floats("out", HUGE), HUGE)
    assert moved(found)["out"] == (0, 4 * HUGE)
    assert (found.guessed, found.exact, found.unchecked) == (True, False, ())


def test_a_float_that_steers_a_branch_does_not_keep_trips_from_being_skipped():
    found = survey("running_mean", 1, 64, floats("x", HUGE), floats("out", 64), HUGE)
    assert (moved(found), found.unchecked) == ({"x": (4 * HUGE, 0), "out": (0, 256)}, ())


def test_counters_that_go_round_are_not_extrapolated():
    found = survey("ring", 1, 1, floats("x", 8), floats("out", 1), 10**9 + 7)
    assert (moved(found)["x"], found.guessed) == ((8 * (10**9 + 7), 0), False)


def test_the_last_trip_is_held_to_its_bounds():
    with faults(Kind.OUT_OF_BOUNDS, rf"writes out\[{HUGE}\]"):
        survey("overruns", 1, 96, floats("out", HUGE), HUGE)


def test_pointers_in_a_struct_are_traced_to_their_tensors():
    sizes = [5, 1000, 1 << 22, HUGE]
    tensors = [floats(f"t{at}", size) for at, size in enumerate(sizes)]
    struct = np.array([*(tensor.buffer.address for tensor in tensors), *sizes]).tobytes()
    found = survey("clear_all", 4, 64, struct, *tensors)
    assert moved(found) == {f"t{at}": (0, 4 * size) for at, size in enumerate(sizes)}


def test_an_instruction_that_the_engine_lacks_is_named():
    with pytest.raises(Unsupported, match="discard"):
        survey("unknown_instruction", 1, 32, floats("out", 32))


@pytest.mark.parametrize("count", [30, 300])
def test_instances_with_long_template_arguments_have_short_names_of_their_own(count):
    names = [kernel_name(f"_ZN3lib4gemmI{count * 'Li128E'}Li{last}EEEvv") for last in (1, 2)]
    assert all(re.fullmatch(r"lib::gemm<\.\.\.\w{8}>", name) for name in names)
    assert names[0] != names[1]
