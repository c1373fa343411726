"""Ops for the MI300X alone, each as a broken and a fixed twin."""

from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg

IS_ROCM = torch.version.hip is not None  # Libraries ask this once, at import.
E4M3, E5M2 = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


def twins(name, run, builder, **options):
    options = {"gpus": ["mi300x"], "dtypes": ["float32"], **options}
    for twin, faulty in (("broken", True), ("fixed", False)):
        kg.op(name=f"{name}_{twin}", kernel=partial(run, faulty=faulty), **options)(builder)


def vector(make, count):
    return {"x": make.tensor(count)}


@triton.jit
def _triple(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 3 * tl.load(x_ptr + at, mask=at < count), mask=at < count)


def triple(x, faulty):
    """It names an option of HIP's. The broken twin drops its last partial block."""
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    programs = max(len(x) // 64, 1) if faulty else triton.cdiv(len(x), 64)
    _triple[(programs,)](x.contiguous(), out, len(x), 64, waves_per_eu=2)
    return out


twins(
    "triple",
    triple,
    vector,
    reference=lambda x: 3 * x,
    params={"count": kg.size(1, 300)},
    workloads=[{"count": 300}],
)


def triple_by_platform(x, faulty):
    return triple(x, faulty=faulty and IS_ROCM)


twins(
    "rocm_branch",
    triple_by_platform,
    vector,
    reference=lambda x: 3 * x,
    params={"count": kg.size(65, 127)},
)


@triton.jit
def _quantise(x_ptr, out_ptr, count, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count, other=0.0)
    scaled = x * (LIMIT / tl.maximum(tl.max(tl.abs(x)), 1e-6))
    tl.store(out_ptr + at, scaled.to(out_ptr.dtype.element_ty), mask=at < count)


def quantise(x, dtype, faulty):
    """The broken twin scales to the largest value of NVIDIA's e4m3."""
    out = torch.empty(len(x), dtype=dtype, device=x.device)
    _quantise[(1,)](x.contiguous(), out, len(x), 448 if faulty else torch.finfo(dtype).max, 256)
    return out


def quantised(x, dtype):
    return (x * (torch.finfo(dtype).max / x.abs().max().clamp(min=1e-6))).to(dtype)


for label, fp8 in (("e4m3", E4M3), ("e5m2", E5M2)):
    twins(
        f"quantise_{label}",
        partial(quantise, dtype=fp8),
        vector,
        reference=partial(quantised, dtype=fp8),
        params={"count": kg.size(1, 256)},
    )


@triton.jit
def _product(a_ptr, b_ptr, out_ptr, rows, AS_NVIDIAS: tl.constexpr):
    row, lane = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    a = tl.load(a_ptr + row * 32 + lane, mask=row < rows, other=0.0)
    b = tl.load(b_ptr + row * 32 + lane)
    if AS_NVIDIAS:
        a, b = a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True)
    tl.store(out_ptr + row * 32 + lane, tl.dot(a, b), mask=row < rows)


def product(a, b, faulty):
    """The broken twin reads the bytes with NVIDIA's exponent bias."""
    out = torch.empty(len(a), 32, device=a.device)
    _product[(1,)](a.contiguous(), b.contiguous(), out, len(a), faulty)
    return out


def matrices(make, rows):
    return {"a": make.tensor(rows, 32, dtype=E4M3), "b": make.tensor(32, 32, dtype=E4M3)}


twins(
    "product",
    product,
    matrices,
    reference=lambda a, b: a.float() @ b.float(),
    params={"rows": kg.size(2, 15)},
)
