"""Races between lanes, warps and blocks, and what orders them. A true `broken` leaves that out."""

import numpy as np
import pytest
from ptx import compile_cuda, faults, launch

from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind

SOURCE = r"""
#include <cuda_awbarrier_primitives.h>
#include <cuda_pipeline_primitives.h>

#define TWINS(name) \
  template <bool broken> __global__ void name(int* x, int* y, int n); \
  void* name##_twins[] = {(void*)name<true>, (void*)name<false>}; \
  template <bool broken> __global__ void name(int* x, int* y, int n)

TWINS(write_then_read) {
  __shared__ int tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  if (!broken) __syncthreads();
  if (threadIdx.x / 32 == n) y[threadIdx.x] = tile[threadIdx.x ^ 32];  // here
}

TWINS(read_then_write) {
  __shared__ int tile[64];
  int sum = 0;
  for (int step = 0; step < 2; ++step) {
    tile[threadIdx.x] = x[threadIdx.x] + step;
    __syncthreads();
    if (threadIdx.x / 32 == n) sum += tile[threadIdx.x ^ 32];  // here
    if (!broken) __syncthreads();
  }
  y[threadIdx.x] = sum;
}

TWINS(between_lanes) {
  __shared__ int tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncwarp(0xffff << (threadIdx.x & 16));
  y[threadIdx.x] = tile[threadIdx.x ^ (broken ? 16 : 8)];  // here
}

TWINS(in_lockstep) {
  __shared__ int tile[64];
  volatile int* shown = tile;
  shown[threadIdx.x] = x[threadIdx.x];
  if (!broken) __syncthreads();
  if (threadIdx.x >= 32) {
    for (int step = 32; step > 0; step /= 2)
      shown[threadIdx.x] += shown[threadIdx.x - step];  // here
    y[threadIdx.x] = shown[threadIdx.x];
  }
}

TWINS(two_writers) {
  y[threadIdx.x] = broken ? blockIdx.x : x[threadIdx.x];  // here
}

TWINS(two_shared_writers) {
  __shared__ int last, unused;
  last = broken ? threadIdx.x / n : x[3];  // here
  *(volatile int*)&unused = threadIdx.x;
  __syncthreads();
  y[threadIdx.x] = last;
}

TWINS(shift_in_place) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  int next = x[(i + n) % 128];  // here
  asm volatile("" ::"r"(next) : "memory");
  if (broken) y[i] = next;
  x[i] += 1000;
}

TWINS(zero_then_add) {
  if (threadIdx.x == 0 && blockIdx.x == 0) y[0] = 0;
  __syncthreads();
  if (broken || blockIdx.x == 0) atomicAdd(y, x[threadIdx.x]);  // here
}

TWINS(histogram) {
  __shared__ int counts[4];
  if (threadIdx.x < 4) counts[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(counts + x[threadIdx.x] % 4, 1);
  if (!broken) __syncthreads();
  if (threadIdx.x >= 60) y[threadIdx.x] = counts[threadIdx.x % 4];  // here
}

TWINS(scoped) {
  broken ? atomicAdd_block(y, 1) : atomicAdd(y, 1);  // here
}

TWINS(last_block) {
  __shared__ bool is_last;
  volatile int* partial = x;
  if (threadIdx.x == 40) partial[blockIdx.x] = 7 * blockIdx.x + 1;
  broken ? __threadfence_block() : __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(y, 1) == gridDim.x - 1;
  __syncthreads();
  if (is_last && threadIdx.x < gridDim.x) y[1 + threadIdx.x] = partial[threadIdx.x];  // here
  if (is_last && threadIdx.x == 0) y[0] = 0;
}

TWINS(locked) {
  if (threadIdx.x % 16 != 0) return;
  while (atomicCAS(y, 0, 1) != 0) {}
  y[1] = *(volatile int*)(y + 1) + 1;  // here
  if (!broken) __threadfence();
  if (n == 0) atomicExch(y, 0); else y[0] = 0;
}

TWINS(semaphore) {
  int turn = gridDim.x - 1 - blockIdx.x, state = -1;
  while (__syncthreads_and(state != turn))
    if (threadIdx.x == 0) asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(state) : "l"(y));
  x[threadIdx.x] = x[threadIdx.x] * 2 + turn;  // here
  if (!broken) __syncthreads();
  if (threadIdx.x == 0) asm volatile("st.release.gpu.b32 [%0], %1;" ::"l"(y), "r"(turn + 1));
}

TWINS(watched_by_one) {
  __shared__ int seen;
  if (blockIdx.x == 1) {
    if (threadIdx.x == 0) x[5] = -1;
    if (!broken) __threadfence();
    if (threadIdx.x == 0) *(volatile int*)y = 1;
    return;
  }
  do {
    __syncthreads();
    if (threadIdx.x == 0) seen = *(volatile int*)y;
    __syncthreads();
  } while (seen == 0);
  y[1 + threadIdx.x] = x[threadIdx.x];  // here
}

TWINS(copied) {
  __shared__ int4 tile[2][64];
  for (int stage = 0; stage < 2; ++stage) {
    __pipeline_memcpy_async(&tile[stage][threadIdx.x], x + 4 * (threadIdx.x % 32), 16, 4 * stage);
    __pipeline_commit();
  }
  __pipeline_wait_prior(broken && n == 0 ? 2 : 1);
  if (!broken || n == 0) __syncthreads();
  y[threadIdx.x] = tile[0][threadIdx.x ^ 32].w;  // here
  __pipeline_wait_prior(0);
  y[64 + threadIdx.x] = tile[1][threadIdx.x].z + 1000 * tile[1][threadIdx.x].w;
}

TWINS(with_mbarrier) {
  __shared__ int tile[64];
  __shared__ __mbarrier_t barrier;
  if (threadIdx.x == 0) __mbarrier_init(&barrier, blockDim.x);
  __syncthreads();
  if (n == 0) tile[threadIdx.x] = x[threadIdx.x];
  if (n == 1) __pipeline_memcpy_async(tile + threadIdx.x, x + threadIdx.x, 4);
  if (n == 1) __pipeline_arrive_on(&barrier);
  auto token = __mbarrier_arrive(&barrier);
  while (!broken && !__mbarrier_test_wait(&barrier, token)) {}
  y[threadIdx.x] = tile[63 - threadIdx.x];  // here
}

__global__ void by_swapping(int* x, int* y) {
  int value = x[blockIdx.x * blockDim.x + threadIdx.x], old = *y, assumed;
  do {
    assumed = old;
    old = atomicCAS(y, assumed, assumed + 2 * value);
  } while (old != assumed);
  if (value > y[1]) atomicMax(y + 1, value);
}

__global__ void waits_for_the_last(int* y) {
  if (blockIdx.x == gridDim.x - 1) atomicExch(y, 1);
  while (atomicAdd(y, 0) == 0) {}  // here
}
"""

LIBRARIES = r"""
#include <cooperative_groups.h>
#include <cub/agent/single_pass_scan_operators.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_radix_sort.cuh>

__global__ void across_the_grid(int* x, int* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, count = gridDim.x * blockDim.x;
  for (int step = 0; step < 3; ++step) {
    int next = x[(i + 70) % count];  // here
    if (n) cooperative_groups::this_grid().sync();
    x[i] = next;
    cooperative_groups::this_grid().sync();
  }
}

__global__ void with_cub(int* x, int* y, int n) {
  using Reduce = cub::BlockReduce<int, 96>;
  using Scan = cub::BlockScan<int, 96>;
  using Sort = cub::BlockRadixSort<int, 96, 1>;
  __shared__ union {
    Reduce::TempStorage reduce;
    Scan::TempStorage scan;
    Sort::TempStorage sort;
  } s;
  int value, keys[] = {x[threadIdx.x]};
  if (threadIdx.x < n) value = x[threadIdx.x];
  int total = Reduce(s.reduce).Sum(value, n);
  if (threadIdx.x == 0) y[0] = total;
  __syncthreads();
  Scan(s.scan).InclusiveSum(keys[0], y[1 + threadIdx.x]);
  __syncthreads();
  Sort(s.sort).Sort(keys);
  x[threadIdx.x] = keys[0];
}

using Tiles = cub::ScanTileState<int>;
__global__ void start_tiles(Tiles tiles, int count) { tiles.InitializeStatus(count); }
__global__ void look_back(Tiles tiles, int* x) {
  using Scan = cub::BlockScan<int, 64>;
  using Prefix = cub::TilePrefixCallbackOp<int, cuda::std::plus<>, Tiles>;
  __shared__ Scan::TempStorage scan;
  __shared__ Prefix::TempStorage prefix;
  int& value = x[blockIdx.x * 64 + threadIdx.x];
  if (blockIdx.x == 0) {
    int total;
    Scan(scan).InclusiveSum(value, value, total);
    if (threadIdx.x == 0) tiles.SetInclusive(0, total);
  } else {
    Prefix callback(tiles, prefix, {}, blockIdx.x);
    Scan(scan).InclusiveSum(value, value, callback);
  }
}
"""


@pytest.fixture(scope="module")
def module():
    return compile_cuda(SOURCE)


@pytest.fixture(scope="module")
def libraries():
    return compile_cuda(LIBRARIES)


def run(module, name, blocks, number=0, **options):
    x, y = np.arange(128, dtype=np.int32), np.zeros(128, np.int32)
    stats = launch(module, name, blocks, 64, x, y, number, **options)
    assert stats.races_checked == options.get("audits", True)
    return x, y, stats


TWINS = [
    ("write_then_read", 1, 0, r"reads the shared tile\[32\].* thread \(32, 0, 0\) writes at line"),
    ("write_then_read", 1, 1, r"reads the shared tile\[0\].* thread \(0, 0, 0\) writes at line"),
    ("read_then_write", 1, 0, "reads the shared tile"),
    ("read_then_write", 1, 1, "reads the shared tile"),
    ("between_lanes", 1, 0, "of the same warp writes"),
    ("in_lockstep", 1, 0, "reads the shared tile"),
    ("two_writers", 2, 0, r"writes arg1\[0\].* block \(0, 0, 0\) writes with another value"),
    ("two_shared_writers", 1, 1, "with another value.* reaches a stored value"),
    ("two_shared_writers", 1, 32, "with another value.* reaches a stored value"),
    ("shift_in_place", 2, 1, "reads arg0"),
    ("shift_in_place", 2, 64, "reads arg0"),
    ("zero_then_add", 2, 0, r"atomically updates arg1\[0\]"),
    ("histogram", 1, 0, "atomically updates at line"),
    ("scoped", 2, 0, "atomically updates"),
    ("last_block", 5, 0, r"reads arg0\[0\]"),
    ("locked", 3, 0, r"arg1\[1\]"),
    ("semaphore", 4, 0, "arg0"),
    ("watched_by_one", 2, 0, r"reads arg0\[5\]"),
    ("copied", 1, 0, "cp.async.* has not been waited for"),
    ("copied", 1, 1, "reads the shared tile"),
    ("with_mbarrier", 1, 0, "reads the shared tile"),
    ("with_mbarrier", 1, 1, "reads the shared tile"),
]


@pytest.mark.parametrize(("name", "blocks", "number", "words"), TWINS)
def test_the_broken_twin_races(module, name, blocks, number, words):
    with faults(Kind.RACE, words):
        run(module, f"{name}<true>", blocks, number)


@pytest.mark.parametrize("shuffle", [None, 1])
@pytest.mark.parametrize(("name", "blocks", "number"), [twin[:3] for twin in TWINS])
def test_the_fixed_twin_does_not(module, name, blocks, number, shuffle):
    run(module, f"{name}<false>", blocks, number, shuffle=shuffle)


def test_a_launch_that_was_run_again_took_effect_once(module):
    x, _, _ = run(module, "shift_in_place<false>", 2, 1)
    assert (x == np.arange(128) + 1000).all()


def test_races_can_be_waived_or_left_unchecked(module):
    *_, stats = run(module, "shift_in_place<true>", 2, 1, waived=frozenset({Kind.RACE}))
    assert [fault.kind for fault in stats.waived] == [Kind.RACE]
    run(module, "shift_in_place<true>", 2, 1, audits=False)


@pytest.mark.parametrize("drops_by_a_plain_store", [0, 1])
def test_a_lock_between_lanes_and_blocks(module, drops_by_a_plain_store):
    _, y, _ = run(module, "locked<false>", 30, drops_by_a_plain_store)
    assert y[:2].tolist() == [0, 120]


def test_blocks_take_their_turns_at_a_semaphore(module):
    x, _, _ = run(module, "semaphore<false>", 4)
    assert (x[:64] == np.arange(64) * 16 + 11).all()


def test_a_copy_fills_the_rest_with_zeros(module):
    _, y, _ = run(module, "copied<false>", 1)
    assert (y[:64] == np.arange(64) % 32 * 4 + 3).all()
    assert (y[64:] == np.arange(64) % 32 * 4 + 2).all()


def test_a_guess_before_an_atomic_is_no_race(module):
    y = np.zeros(2, np.int32)
    launch(module, "by_swapping", 2, 64, np.arange(128, dtype=np.int32), y)
    assert y.tolist() == [127 * 128, 127]


def test_a_block_cannot_wait_for_one_that_has_no_room_to_start(module):
    launch(module, "waits_for_the_last", 200, 1024, np.zeros(1, np.int32))
    with faults(Kind.HANG, "no running thread will write"):
        launch(module, "waits_for_the_last", 400, 1024, np.zeros(1, np.int32))


def test_a_cooperative_grid_synchronises(libraries):
    options = {"cooperative": True, "multiprocessors": 2}
    x, _, _ = run(libraries, "across_the_grid", 2, 1, **options)
    assert (x == (np.arange(128) + 210) % 128).all()
    with faults(Kind.RACE, "reads arg0"):
        run(libraries, "across_the_grid", 2, 0, **options)
    with pytest.raises(KernelFault, match=r"kernels\.cu:\d+: .* runs a trap"):
        run(libraries, "across_the_grid", 2, 1)
    with pytest.raises(KernelFault, match="holds at most 64 of them"):
        run(libraries, "across_the_grid", 65, 1, **options)


@pytest.mark.parametrize("count", [1, 45, 96])
def test_the_block_algorithms_of_cub(libraries, count):
    given = np.random.default_rng(0).integers(-99, 99, 96, np.int32)
    x, y = given.copy(), np.zeros(97, np.int32)
    assert launch(libraries, "with_cub", 1, 96, x, y, count).races_checked
    assert y.tolist() == [given[:count].sum(), *given.cumsum()]
    assert (x == np.sort(given)).all()


@pytest.mark.parametrize("shuffle", [None, 1])
def test_the_decoupled_look_back_of_cub(libraries, shuffle):
    tiles, x = np.zeros(32 + 50, np.int64), np.ones(50 * 64, np.int32)
    launch(libraries, "start_tiles", 1, 64, tiles, 50)
    assert launch(libraries, "look_back", 50, 64, tiles, x, shuffle=shuffle).races_checked
    assert (x == np.arange(1, x.size + 1)).all()
