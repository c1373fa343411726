"""An MXFP4 dequantiser, whose inputs are float4 pairs and e8m0 scales, and its broken twins."""

import functools

import torch
import triton
import triton.language as tl

import kernelgauge as kg

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@triton.jit
def _dequantise(pairs, scales, out, row_stride, blocks, FIRST: tl.constexpr, WIPES: tl.constexpr):
    row, block, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, 32)
    pair = tl.load(pairs + row * row_stride + block * 16 + lane // 2).to(tl.int32)
    code = tl.where(lane % 2 == FIRST, pair & 15, pair >> 4)
    exponent, mantissa = (code >> 1) & 3, code & 1
    size = tl.where(exponent == 0, mantissa * 0.5, (2 + mantissa) * (1 << exponent) * 0.25)
    at = row * blocks + block
    scale = (tl.load(scales + at).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    tl.store(out + at * 32 + lane, tl.where(code > 7, -size, size) * scale)
    if WIPES:
        tl.store(scales + at, 0)


def dequantise(pairs, scales, dtype, first=0, wipes=False):
    rows, blocks = scales.shape
    out = torch.empty(rows, 32 * blocks, dtype=dtype, device=pairs.device)
    as_bytes = pairs.view(torch.uint8), scales.view(torch.uint8)
    _dequantise[rows, blocks](*as_bytes, out, pairs.stride(0), blocks, first, wipes)
    return out


def reference(pairs, scales, dtype):
    table = torch.tensor(MAGNITUDES + [-size for size in MAGNITUDES], device=pairs.device)
    as_bytes = pairs.view(torch.uint8).long()
    numbers = table[torch.stack([as_bytes & 15, as_bytes >> 4], -1)].flatten(1)
    return (numbers * scales.float().repeat_interleave(32, 1)).to(dtype)


def inputs(make, rows, blocks):
    return {
        "pairs": make.tensor(rows, 16 * blocks, dtype=torch.float4_e2m1fn_x2, contiguous="rows"),
        "scales": make.tensor(rows, blocks, dtype=torch.float8_e8m0fnu, contiguous=True),
        "dtype": make.dtype,
    }


TWINS = {"right": {}, "high_nibble_first": {"first": 1}, "wipes_scales": {"wipes": True}}
for name, options in TWINS.items():
    kg.op(
        name=name,
        kernel=functools.partial(dequantise, **options),
        reference=reference,
        params={"rows": kg.size(0, 5), "blocks": kg.size(1, 3)},
        dtypes=["bfloat16"],
        workloads=[{"rows": 64, "blocks": 8}],
    )(inputs)
