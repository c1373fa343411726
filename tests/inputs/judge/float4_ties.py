"""An MXFP4 quantiser that sends every exact tie upward, where half of them should go down."""

import torch
import triton
import triton.language as tl

import kernelgauge as kg

MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


@triton.jit
def _quantise_kernel(x_ptr, code_ptr, MIDPOINTS: tl.constexpr, TO_EVEN: tl.constexpr):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    size = tl.abs(tl.load(x_ptr + at).to(tl.float32))
    binade = tl.maximum(tl.max(size), 2.0**-60).to(tl.int32, bitcast=True) & 0x7F800000
    scaled = size * 4 / binade.to(tl.float32, bitcast=True)
    code = tl.zeros((32,), tl.int32)
    for below in tl.static_range(7):
        if TO_EVEN and below % 2 == 0:
            code += scaled > MIDPOINTS[below]
        else:
            code += scaled >= MIDPOINTS[below]
    tl.store(code_ptr + at, code)


def quantise(x, to_even):
    codes = torch.empty_like(x, dtype=torch.uint8)
    _quantise_kernel[(len(x),)](x, codes, MIDPOINTS, to_even)
    return codes


def reference(x):
    size = x.float().abs()
    scaled = size * (2 - size.amax(1, keepdim=True).clamp(min=2.0**-60).log2().floor()).exp2()
    midpoints = torch.tensor(MIDPOINTS, device=x.device)
    down, up = (torch.bucketize(scaled, midpoints, right=right) for right in (False, True))
    return torch.where(down % 2 == 0, down, up).to(torch.uint8)


def blocks_of(make, blocks):
    return {"x": make.tensor(blocks, 32, contiguous=True)}


OPTIONS = dict(reference=reference, params={"blocks": kg.size(1, 16)}, dtypes=["bfloat16"])
kg.op(name="broken", kernel=lambda x: quantise(x, False), **OPTIONS)(blocks_of)
kg.op(name="fixed", kernel=lambda x: quantise(x, True), **OPTIONS)(blocks_of)
