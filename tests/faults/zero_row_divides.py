"""Scale each row by its largest magnitude, as before quantising.
Fault: a row of zeros is divided by zero.
"""

from functools import partial

import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _rescale(x_ptr, out_ptr, cols, BLOCK: tl.constexpr, FAULTY: tl.constexpr):
    start = tl.program_id(0) * cols
    col = tl.arange(0, BLOCK)
    live = col < cols
    x = tl.load(x_ptr + start + col, mask=live, other=0.0)
    x = x.to(tl.float32)
    top = tl.max(tl.abs(x))
    out = x / (top if FAULTY else tl.where(top == 0, 1.0, top))
    tl.store(out_ptr + start + col, out, mask=live)


def rescale(x, faulty):
    x = x.contiguous()
    rows, cols = x.shape
    out = x.new_empty(rows, cols)
    _rescale[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols), FAULTY=faulty)
    return out


def reference(x):
    return (x.float() / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30)).to(x.dtype)


def build(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


for name, faulty in (("broken", True), ("fixed", False)):
    kg.op(
        name=name,
        kernel=partial(rescale, faulty=faulty),
        reference=reference,
        params={"rows": kg.size(0, 32), "cols": kg.size(1, 1024)},
        workloads=[{"rows": 8192, "cols": 4096}],
    )(build)
