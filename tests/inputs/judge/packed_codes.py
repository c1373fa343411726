"""An int4 packer that drops each low nibble. Its reference adds the zero point as a float."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import kernelgauge as kg


@triton.jit
def _pack_kernel(x_ptr, packed_ptr, LOW_MASK: tl.constexpr):
    row = tl.program_id(0)
    x = tl.load(x_ptr + row * 64 + tl.arange(0, 64)).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(x)), 1e-8) / 7
    low, high = tl.split(tl.reshape(libdevice.rint(x / step).to(tl.int32) + 8, (32, 2)))
    tl.store(packed_ptr + row * 32 + tl.arange(0, 32), low & LOW_MASK | high << 4)


def pack(x, low_mask):
    packed = x.new_empty(len(x), 32, dtype=torch.uint8)
    _pack_kernel[(len(x),)](x, packed, low_mask)
    return packed


def reference(x):
    step = x.float().abs().amax(1, keepdim=True).clamp(min=1e-8) / 7
    codes = ((x / step).round() + 8).to(torch.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2]


def rows_of(make, rows):
    return {"x": make.tensor(rows, 64, contiguous=True)}


OPTIONS = dict(reference=reference, params={"rows": kg.size(1, 16)}, dtypes=["bfloat16"])
kg.op(name="broken", kernel=lambda x: pack(x, 0), **OPTIONS)(rows_of)
kg.op(name="fixed", kernel=lambda x: pack(x, 15), **OPTIONS)(rows_of)
