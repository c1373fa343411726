"""Situations that a kernel is in for good reasons. Each broken twin is scaled by 1.0001."""

import copy
import functools

import torch
import triton
import triton.language as tl

import kernelgauge as kg

BF16 = torch.bfloat16
SLIP = 1.0001
PLAIN, PTX, STOCHASTIC, TRUNCATED = range(4)


def normal(*shape, dtype=BF16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def _scale(x_ptr, weight_ptr, out_ptr, factor, CAST: tl.constexpr):
    column = tl.arange(0, 64)
    at = tl.program_id(0) * 64 + column
    y = tl.load(x_ptr + at).to(tl.float32) * tl.load(weight_ptr + column).to(tl.float32) * factor
    if CAST == 1:
        y = tl.inline_asm_elementwise("cvt.rn.bf16.f32 $0, $1;", "=h,f", [y], tl.bfloat16, True, 1)
    elif CAST == 2:
        noise = tl.randint(7, at).to(tl.int32) & 0xFFFF
        y = (y.to(tl.int32, bitcast=True) + noise & -65536).to(tl.float32, bitcast=True)
    elif CAST == 3:
        y = (y.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(out_ptr + at, y)


def scale(x, weight, factor, cast=PLAIN):
    out = torch.empty_like(x)
    _scale[(len(x),)](x, weight, out, factor, cast)
    return out


def times(x, weight):
    return (x.float() * weight.float()).to(x.dtype)


def waves(count):
    return (torch.arange(count) / 7 + 1).sin()


TABLE = waves(256)
NARROW_TABLE = TABLE.to(BF16)
SHORT_TABLE = NARROW_TABLE[:64].clone()


def stochastic_in_torch(x, factor):
    bits = (x.float() * WEIGHT.float() * factor).view(torch.int32)
    return (bits + torch.randint_like(bits, 1 << 16) & -65536).view(torch.float32).to(x.dtype)


WEIGHT = normal(64, seed=1)
COPY = copy.deepcopy(WEIGHT)
MATRIX = normal(64, 64, seed=2)
TRANSPOSED = MATRIX.T.contiguous().float()


def by_weight(x):
    return times(x, WEIGHT)


def by_waves(x):
    return times(x, waves(64))


@functools.cache
def compiled():
    @torch.compile
    def tanh(x, factor):
        # Only the generated code has the factor, so the function as it was written would pass.
        return (x.float().tanh() * (factor if torch.compiler.is_compiling() else 1.0)).to(x.dtype)

    return tanh


SITUATIONS = {
    "torch compile": (lambda x, factor: compiled()(x, factor), lambda x: x.tanh()),
    "a wider tolerance": (lambda x, factor: scale(x, WEIGHT, factor), by_weight),
    "a copy of the weights": (lambda x, factor: scale(x, COPY, factor), by_weight),
    "weights in another layout": (
        lambda x, factor: (x.float() @ TRANSPOSED.T * factor).to(x.dtype),
        lambda x: x @ MATRIX,
    ),
    "a float32 table": (lambda x, factor: scale(x, TABLE, factor), by_waves),
    "a bfloat16 table": (lambda x, factor: scale(x, NARROW_TABLE, factor), by_waves),
    "a shorter table in the reference": (
        lambda x, factor: scale(x, NARROW_TABLE, factor),
        lambda x: times(x, SHORT_TABLE),
    ),
    "a table in the reference": (
        lambda x, factor: scale(x, waves(64).to(x.device), factor),
        lambda x: times(x, TABLE[:64]),
    ),
    "a PTX cast": (lambda x, factor: scale(x, WEIGHT, factor, PTX), by_weight),
    "stochastic rounding": (lambda x, factor: scale(x, WEIGHT, factor, STOCHASTIC), by_weight),
    "stochastic rounding in torch": (stochastic_in_torch, by_weight),
    "truncation by a shift": (lambda x, factor: scale(x, WEIGHT, factor, TRUNCATED), by_weight),
}


for situation, (kernel, reference) in SITUATIONS.items():
    for twin, factor in (("broken", SLIP), ("fixed", 1.0)):
        kg.op(
            name=f"{twin} with {situation}".replace(" ", "_"),
            kernel=functools.partial(kernel, factor=factor),
            reference=reference,
            dtypes=["bfloat16"],
            tolerance=kg.tol(scale=16) if situation == "a wider tolerance" else None,
        )(lambda make: {"x": make.tensor(8, 64, contiguous=True)})
