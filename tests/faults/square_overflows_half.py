"""RMS norm with no weight.
Fault: the input is squared before it is widened, which overflows float16 from 256 on.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _rms_norm(x_ptr, out_ptr, cols, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    start = tl.program_id(0) * cols
    col = tl.arange(0, BLOCK)
    live = col < cols
    x = tl.load(x_ptr + start + col, mask=live, other=0.0)
    wide = x.to(tl.float32)
    squares = (x * x).to(tl.float32) if FAULTY else wide * wide
    out = wide * tl.rsqrt(tl.sum(squares) / cols + 1e-6)
    tl.store(out_ptr + start + col, out, mask=live)


def rms_norm(x, faulty):
    x = x.contiguous()
    rows, cols = x.shape
    out = x.new_empty(rows, cols)
    _rms_norm[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols), FAULTY=faulty)
    return out


def reference(x):
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(rms_norm, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
