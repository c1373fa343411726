"""No kernel harms the process, keeps it from its signals, or gets a pass that it has not earned."""

import contextlib
import random
import re
import signal

import numpy as np
import pytest
from ptx import compile_cuda, launch, ptx_of

from kernelgauge.engines.ptx import PtxModule
from kernelgauge.model.errors import KernelFault, Unsupported

TO_DAMAGE = r"""
#include <cuda_pipeline_primitives.h>

__device__ __noinline__ int pick(const int* from, int i) { return from[i % 4]; }

extern "C" __global__ void mixed(int* x, int* y) {
  __shared__ int4 tile[64];
  int own[4] = {x[0], x[1], x[2], x[3]};
  __pipeline_memcpy_async(tile + threadIdx.x, x + 4 * threadIdx.x, 16);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  int count = __syncthreads_count(threadIdx.x % 3);
  int value = pick(own, threadIdx.x) + pick(&tile[63 - threadIdx.x].x, count);
  value = __shfl_xor_sync(~0u, value, 1) / count + __ballot_sync(~0u, value > 9);
  ((short*)y)[2 + 64 * blockIdx.x + threadIdx.x] = value;
  __threadfence();
  atomicAdd(y, value);
}
"""

SOURCE = r"""
__global__ void slow(unsigned* x, int trips) {
  unsigned state = x[0];
  for (int i = 0; i < trips; ++i) state = state * state + i;
  x[1] = state;
}

// Each atomic is checked against all of the reads before it.
__global__ void overwhelming(int* x, int* y) {
  int sum = 0;
  for (int i = 0; i < 256; ++i) sum += __ldcg(x);
  __syncthreads();
  for (int i = 0; i < 512; ++i) atomicAdd(x, 1);
  y[threadIdx.x] = sum;
}
"""


class AlarmError(Exception):
    pass


@contextlib.contextmanager
def alarm_after(seconds):
    def ring(*_):
        raise AlarmError

    previous = signal.signal(signal.SIGVTALRM, ring)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_a_signal_stops_a_long_launch():
    module, x = compile_cuda(SOURCE), np.full(2, 3, np.uint32)
    launch(module, "slow", 1, 1, x, 1)
    with pytest.raises(AlarmError), alarm_after(0.05):
        launch(module, "slow", 1, 1, x, 100_000_000)
    assert x[1] == 9


def test_races_that_cannot_be_tracked_leave_a_gap():
    module, x, y = compile_cuda(SOURCE), np.zeros(2, np.int32), np.zeros(32, np.int32)
    stats = launch(module, "overwhelming", 1, 32, x, y)
    assert not stats.races_checked
    assert "Races were not ruled out" in stats.race_gaps[0]


def mutated(text, rng):
    """The text with one register, number, type or state space changed."""
    choices = {
        r"%r[ds]?\d+|%p\d+": ["%r1", "%r5", "%rd1", "%rd4", "%p1", "%tid.x", "_", "{%r1, %r2}"],
        r"(?<=[ +])-?\d+(?=[;,\]])": ["0", "-1", "3", "31", "4096", str(1 << 31), str(1 << 63)],
        r"\.[bus](16|32|64)\b": [".b8", ".s16", ".u32", ".u64", ".b128", ".pred", ".v4.b64"],
        r"\.(global|shared|local|param)\b": ["", ".global", ".shared", ".local", ".param"],
    }
    pattern = rng.choice(list(choices))
    found = rng.choice(list(re.finditer(pattern, text)))
    return text[: found.start()] + rng.choice(choices[pattern]) + text[found.end() :]


def test_a_damaged_kernel_gets_a_verdict_and_stays_inside_its_tensors():
    text = re.sub(r"\t\.loc\b.*\n", "", ptx_of(TO_DAMAGE)).partition("\t.file")[0]
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        whole = np.arange(1024, dtype=np.int32)
        try:
            module = PtxModule(mutated(mutated(text, rng), rng))
            sizes = module.kernel("mixed").parameter_sizes
            if sizes == (8, 8):
                launch(module, "mixed", 2, 64, whole[256:512], whole[512:768])
                outcomes.add("ran")
        except KernelFault as fault:
            outcomes.add(fault.kind.value)
        except Unsupported:
            outcomes.add("unsupported")
        assert (whole[:256] == np.arange(256)).all()
        assert (whole[768:] == np.arange(768, 1024)).all()
    assert outcomes >= {"ran", "unsupported", "out_of_bounds", "misaligned", "uninitialized"}
