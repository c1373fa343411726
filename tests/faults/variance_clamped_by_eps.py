"""Layer norm with no weight.
Fault: eps is a floor under the variance and is not added to it. Only nearly constant rows tell.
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
    centred = tl.where(live, x - tl.sum(x) / cols, 0.0)
    variance = tl.sum(centred * centred) / cols
    out = centred * tl.rsqrt(tl.maximum(variance, 1e-5) if FAULTY else variance + 1e-5)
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
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
        dtypes=[torch.float16, torch.bfloat16],
    )(build)
