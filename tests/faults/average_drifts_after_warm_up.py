"""A moving average of weights whose decay warms up over five steps.
Fault: the decay goes on rising after the warm-up, so the state drifts from step 6.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _average(mean_ptr, x_ptr, n, decay, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mean = tl.load(mean_ptr + at, mask=at < n)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    tl.store(mean_ptr + at, decay * mean + (1 - decay) * x, mask=at < n)


def average(mean, x, step, faulty):
    decay = 0.9 + 0.001 * (step if faulty else min(step, 5))
    n = x.numel()
    _average[(triton.cdiv(n, 1024),)](mean, x.contiguous(), n, decay, BLOCK=1024)


def reference(mean, x, step):
    mean.lerp_(x.float(), 1 - (0.9 + 0.001 * min(step, 5)))


def build(make, n):
    mean = make.tensor(n, dtype=torch.float32, contiguous=True)
    return {"mean": mean, "x": make.tensor(n), "step": make.step}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(average, faulty=faulty),
        reference=reference,
        params={"n": kg.size(0, 4096)},
        workloads=[{"n": 1 << 24}],
        mutates=["mean"],
        steps=8,
    )(build)
