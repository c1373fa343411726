"""Layer norm with no weight.
Fault: the variance is the mean square less the squared mean, which cancels when a row lies far
from zero.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _layer_norm(x_ptr, out_ptr, cols, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    start = tl.program_id(0) * cols
    col = tl.arange(0, BLOCK)
    live = col < cols
    x = tl.load(x_ptr + start + col, mask=live, other=0.0)
    x = x.to(tl.float32)
    mean = tl.sum(x) / cols
    centred = tl.where(live, x - mean, 0.0)
    if FAULTY:
        variance = tl.maximum(tl.sum(x * x) / cols - mean * mean, 0.0)
    else:
        variance = tl.sum(centred * centred) / cols
    out = centred * tl.rsqrt(variance + 1e-5)
    tl.store(out_ptr + start + col, out, mask=live)


def layer_norm(x, faulty):
    x = x.contiguous()
    rows, cols = x.shape
    out = x.new_empty(rows, cols)
    _layer_norm[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols), FAULTY=faulty)
    return out


def reference(x):
    return torch.nn.functional.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(layer_norm, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(64, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
