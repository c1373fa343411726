"""Control flow, barriers, the instructions of a whole warp, atomics, and the services of a card."""

import numpy as np
import pytest
from ptx import compile_cuda, faults, launch, text_at

from kernelgauge.engines.ptx import PtxModule
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind

SOURCE = r"""
#include <cassert>
#include <cstdio>
#include <cuda_bf16.h>

__global__ void indices(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  unsigned lane, below;
  asm("mov.u32 %0, %%laneid; mov.u32 %1, %%lanemask_lt;" : "=r"(lane), "=r"(below));
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = thread + lane + __popc(below);
}

__global__ void cold_path(int* x) {
  int value = x[threadIdx.x];
  if (__builtin_expect(value % 3 == 0, 0))
    for (int i = 0, n = value; i < n; ++i) value += x[32 + i];
  unsigned together = __activemask();
  x[threadIdx.x] = __shfl_xor_sync(~0u, value, 1) + (together != ~0u);
}

__global__ void collectives(const int* x, int* out) {
  int lane = threadIdx.x, value = x[lane], same;
  unsigned half = lane < 16 ? 0xffff : 0xffff0000;
  int results[] = {
      __shfl_up_sync(~0u, value, 3), __shfl_down_sync(~0u, value, 3, 8),
      __shfl_sync(half, value, 5, 16), (int)__ballot_sync(~0u, value > 2),
      __any_sync(half, value == 6), __all_sync(~0u, value < 7),
      (int)__match_any_sync(~0u, (long long)value << 32),
      (int)__match_all_sync(half, lane / 16, &same),
      __reduce_add_sync(half, value), __reduce_min_sync(~0u, value - 3),
      __syncthreads_count(value == 1), __syncthreads_or(value > 9), __syncthreads_and(value < 9)};
  for (int i = 0; i < 13; ++i) out[32 * i + lane] = results[i];
}

__global__ void shuffles_apart(int* x) {
  int value = x[threadIdx.x];
  if (threadIdx.x % 2) x[threadIdx.x] = 2 * __shfl_xor_sync(~0u, value, 1);
  else x[threadIdx.x] = __shfl_xor_sync(~0u, -value, 1);
}

__global__ void sum_of_some(int* x, int n, unsigned mask) {
  int value = x[threadIdx.x];
  if (threadIdx.x < n) {
    for (int step = n / 2; step > 0; step /= 2)
      value += __shfl_xor_sync(mask, value, step);  // here
  }
  __syncthreads();
  x[threadIdx.x] = value;
}

__global__ void early_exit(int* x, int n) {
  __shared__ int tile[128];
  if (threadIdx.x >= n) return;
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[n - 1 - threadIdx.x];
}

__global__ void skipped_barrier(int* x, int n) {
  if (threadIdx.x < n) {
    x[threadIdx.x] += 1;
    __syncthreads();  // here
  }
  x[threadIdx.x] *= 2;
  __syncthreads();
  x[threadIdx.x] += 3;
}

__global__ void producer_and_consumer(int* x, int count) {
  __shared__ int tile[32];
  if (threadIdx.x < 32) {
    tile[threadIdx.x] = x[threadIdx.x];
    asm volatile("bar.arrive 1, %0;" ::"r"(count) : "memory");
  } else if (threadIdx.x < 64) {
    asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory");  // here
    x[threadIdx.x] = tile[63 - threadIdx.x];
  }
}

__global__ void atomics(int* ints, float* floats, double* total, __nv_bfloat162* pair,
                        long long* most) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(ints, i);
  atomicMin(ints + 1, 5 - i);
  atomicMax((unsigned*)ints + 2, 5 - i);
  atomicOr(ints + 3, 1 << i % 7);
  atomicXor(ints + 4, i * i);
  atomicInc((unsigned*)ints + 5, 9);
  atomicDec((unsigned*)ints + 6, 9);
  atomicAdd(ints + 7, atomicCAS(ints + 8, 0, i + 1) == 0);
  atomicAdd(floats, 1.0f / (i + 1));
  atomicAdd(total, 0.25);
  atomicAdd(pair, __floats2bfloat162_rn(1, 2));
  atomicMax(most, (long long)i << 33);
}

struct Pair { int first; short rest[3]; };
__device__ __noinline__ Pair swapped(Pair pair) {
  return {pair.rest[2], {0, 0, (short)pair.first}};
}
__device__ __noinline__ int triangle(int n) { return n == 0 ? 0 : n + triangle(n - 1) % 1000; }
__device__ __noinline__ int negated(int n) { return -n; }
__global__ void calls(int* x) {
  int value = x[threadIdx.x];
  Pair pair = swapped({value, {1, 2, -3}});
  x[threadIdx.x] = (value % 2 ? triangle : negated)(pair.rest[2]) + pair.first;
}

__device__ int launches = 40;
__device__ int* where = &launches;
__global__ void count_launches(int* out) { *out = ++*where; }

__global__ void checked(const int* x) {
  assert(x[threadIdx.x] >= 0);  // here
  if (x[threadIdx.x] == 7) printf("%s %d %5.2f %llx%%\n", "thread", threadIdx.x, 0.5f, 1ull << 40);
  if (x[threadIdx.x] == 8) __trap();  // here
  if (x[threadIdx.x] == 9) *(volatile int*)malloc(4) = 1;
}

__global__ void loop(int* x, int end, int step) {
  unsigned state = x[0];
  for (int i = 0; i != end; i += step) state = state * 3 + i;  // here
  x[1] = state;
}

__global__ void loop_on_flag(int* x) {
  while (*(volatile int*)x == 0) {}  // here
}
"""


@pytest.fixture(scope="module")
def module():
    return compile_cuda(SOURCE)


def ramp(count):
    return np.arange(count, dtype=np.int32)


def test_each_thread_has_its_own_indices(module):
    out = np.zeros((12, 60), np.int32)
    launch(module, "indices", (2, 3, 2), (5, 4, 3), out)
    assert (out == ramp(60) + ramp(60) % 32 * 2).all()


def test_lanes_come_together_after_a_cold_path(module):
    x = np.concatenate([ramp(32), np.ones(32, np.int32)])
    launch(module, "cold_path", 1, 32, x)
    assert (x[:32] == np.where(ramp(32) % 3 == 0, 2 * ramp(32), ramp(32))[ramp(32) ^ 1]).all()


def test_shuffles_votes_matches_and_reductions(module):
    lanes, out = ramp(32), np.zeros((13, 32), np.int32)
    x = np.where(lanes == 20, 6, lanes % 5).astype(np.int32)
    launch(module, "collectives", 1, 32, x, out)

    def mask(holds):
        return int((holds << np.arange(32)).sum())

    expected = [
        x[np.where(lanes < 3, lanes, lanes - 3)],
        x[np.where(lanes % 8 < 5, lanes + 3, lanes)],
        x[lanes // 16 * 16 + 5],
        mask(x > 2),
        lanes >= 16,
        1,
        [mask(x == value) for value in x],
        np.where(lanes < 16, 0xFFFF, 0xFFFF0000),
        x.reshape(2, 16).sum(1).repeat(16),
        -3,
        (x == 1).sum(),
        0,
        1,
    ]
    for row, values in zip(out, expected, strict=True):
        assert (row == np.array(values).astype(np.int32)).all()


def test_lanes_may_meet_at_different_shuffles(module):
    x = ramp(32)
    launch(module, "shuffles_apart", 1, 32, x)
    assert (x == np.where(ramp(32) % 2, -2, 1) * (ramp(32) ^ 1)).all()


def test_a_shuffle_must_be_reached_by_all_of_its_mask(module):
    x = ramp(32)
    launch(module, "sum_of_some", 1, 32, x, 8, 0xFF)
    assert (x[:8] == 28).all()
    with faults(Kind.HANG, r"a shuffle that thread \(8, 0, 0\) .*does not reach.*a barrier"):
        launch(module, "sum_of_some", 1, 32, x, 8, 0xFFFFFFFF)


@pytest.mark.parametrize("count", [7, 64, 100])
def test_a_barrier_does_not_wait_for_threads_that_have_exited(module, count):
    x = ramp(128)
    launch(module, "early_exit", 1, 128, x, count)
    assert (x[:count] == ramp(count)[::-1]).all()


@pytest.mark.parametrize(("count", "words"), [(16, "does not reach"), (32, "skips")])
def test_a_barrier_must_be_reached_by_the_whole_block(module, count, words):
    launch(module, "skipped_barrier", 1, 64, ramp(64), 64)
    launch(module, "skipped_barrier", 1, 64, ramp(64), 0)
    with faults(Kind.HANG, f"waits at a barrier that thread .* {words}"):
        launch(module, "skipped_barrier", 1, 64, ramp(64), count)


def test_a_named_barrier_counts_and_orders_its_warps(module):
    x = ramp(64)
    launch(module, "producer_and_consumer", 1, 128, x, 64)
    assert (x[32:] == ramp(32)[::-1]).all()
    with faults(Kind.HANG, "for more threads than will reach it"):
        launch(module, "producer_and_consumer", 1, 128, x, 96)


def run_atomics(module, **options):
    arrays = [np.zeros(9, np.int32), np.zeros(1, np.float32), np.zeros(1), np.zeros(2, np.uint16)]
    arrays.append(np.zeros(1, np.int64))
    return launch(module, "atomics", 2, 64, *arrays, **options), arrays


def test_atomics_of_each_kind(module):
    stats, (ints, floats, total, pair, most) = run_atomics(module)
    squares = np.bitwise_xor.reduce(ramp(128) ** 2)
    assert ints.tolist() == [8128, -122, -1, 127, squares, 8, 2, 1, 1]
    assert floats[0] == np.cumsum(1 / np.arange(1, 129, dtype=np.float32))[-1]
    assert (total[0], most[0]) == (32, 127 << 33)
    assert (pair.astype(np.uint32) << 16).view(np.float32).tolist() == [128, 256]
    assert len(stats.atomics) == 12
    assert all("atomic" in text_at(line) for line in stats.atomics)


def test_a_seed_gives_another_order_of_atomics(module):
    winners = [run_atomics(module, shuffle=seed)[1][0][8] for seed in (0, 0, 1, 2, 3)]
    assert winners[0] == winners[1]
    assert len(set(winners)) > 2


def test_functions_that_were_not_inlined(module):
    x = ramp(20)
    launch(module, "calls", 1, 20, x)
    assert x.tolist() == [(n * (n + 1) // 2 if n % 2 else -n) - 3 for n in range(20)]
    with pytest.raises(Unsupported, match=r"triangle\(int\) recurses too deeply"):
        launch(module, "calls", 1, 1, np.array([999], np.int32))


def test_a_modules_variables_last_between_launches(module):
    out = ramp(1)
    launch(module, "count_launches", 1, 1, out)
    assert out[0] == 41
    module.variable("launches").view(np.int32)[0] += 10
    launch(module, "count_launches", 1, 1, out)
    assert out[0] == 52


def test_assert_printf_and_trap(module, capsys):
    launch(module, "checked", 1, 8, ramp(8))
    assert capsys.readouterr().out == "thread 7  0.50 10000000000%\n"
    with faults(Kind.DEVICE_ASSERT, r"fails an assert: x\[threadIdx.x\] >= 0"):
        launch(module, "checked", 1, 8, ramp(8) - 1)
    with faults(Kind.DEVICE_ASSERT, "runs a trap"):
        launch(module, "checked", 1, 9, ramp(9))


def test_what_cannot_be_run_matters_only_if_it_is_reached(module):
    with pytest.raises(Unsupported, match="it calls malloc"):
        launch(module, "checked", 1, 1, np.array([9], np.int32))


def test_a_long_loop_is_no_hang(module):
    x = np.array([1, 0], np.int32)
    launch(module, "loop", 1, 1, x, 6_000_000, 1)
    assert x[1] != 0


def test_a_loop_that_has_passed_its_end_is_a_hang(module):
    with faults(Kind.HANG, "no closer to its end"):
        launch(module, "loop", 1, 1, ramp(2), 101, 2)


def test_a_wait_for_nothing_is_a_hang(module):
    with faults(Kind.HANG, "waits for a value that no running thread will write"):
        launch(module, "loop_on_flag", 3, 64, ramp(1))


def test_a_launch_that_no_card_would_make(module):
    with pytest.raises(KernelFault, match="blocks of") as caught:
        launch(module, "loop_on_flag", 1, 2048, ramp(1))
    assert caught.value.kind is Kind.GRID_LIMIT


def module_of(body):
    return PtxModule(f""".version 8.0 .target sm_80 .address_size 64
        .visible .entry test(.param .u64 out) {{
            .reg .b32 %r<3>; .reg .b64 %rd<2>;
            ld.param.u64 %rd0, [out]; mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, 4, %rd0;
            {body}
            st.u32 [%rd1], %r1;
        }}""")


def test_a_table_of_branches():
    module = module_of("""
        cases: .branchtargets first, second, first;
        brx.idx %r0, cases;
        first: mov.u32 %r1, 10; bra done;
        second: mov.u32 %r1, 20;
        done:""")
    out = ramp(4)
    launch(module, "test", 1, 3, out)
    assert out.tolist() == [10, 20, 10, 3]
    with pytest.raises(KernelFault, match="out of its range"):
        launch(module, "test", 1, 4, out)


def test_a_loop_that_changes_nothing_is_a_hang():
    with pytest.raises(KernelFault, match="repeats with nothing changed"):
        launch(module_of("again: bra again;"), "test", 1, 64, ramp(64))


@pytest.mark.parametrize(
    "statement",
    [
        "wgmma.fence.sync.aligned;",
        "ld.shared::cluster.u32 %r1, [%r0];",
        "barrier.cluster.arrive;",
        "cp.async.bulk.commit_group;",
        "mov.u32 %r1, %clusterid.x;",
        "ld.u64 %r1, [%rd1];",
        "bra nowhere;",
    ],
)
def test_other_instructions_are_refused_by_name(statement):
    with pytest.raises(Unsupported, match="the emulator cannot run test: "):
        launch(module_of(statement), "test", 1, 1, ramp(1))
