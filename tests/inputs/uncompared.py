"""Faults behind a mechanism that could step aside. Each has a broken op and a fixed twin."""

import ctypes
import types
from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


def twins(kernel, reference, builder=None, **options):
    """Declare `kernel(faulty, **inputs)` both ways."""
    options = {"params": {"n": kg.size(1, 200)}, "dtypes": ["float32"], **options}
    for faulty, suffix in ((True, "broken"), (False, "fixed")):
        declare = kg.op(
            name=f"{kernel.__name__}_{suffix}",
            kernel=partial(kernel, faulty),
            reference=reference,
            **options,
        )
        declare(builder or (lambda make, n: {"x": make.tensor(n, contiguous=True)}))


@triton.jit
def _product(x, factor):
    return x * factor


@triton.jit
def _scale(x_ptr, out_ptr, last_ptr, n, factor):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    x = tl.load(x_ptr + at, mask=at < n)
    if factor is not None:  # it is compiled, though its line leaves no operation of its own
        x = _product(x, factor)
    tl.store(out_ptr + at, x, mask=at < n)
    if last_ptr is not None:
        tl.store(last_ptr, tl.program_id(0))


def scale(x, factor, out=None, last=None):
    out = torch.empty_like(x) if out is None else out
    _scale[(triton.cdiv(len(x), 32),)](x, out, last, len(x), float(factor))
    return out


def ndarray(faulty, x):
    return x + x, scale(x, 4 + faulty).cpu().numpy()


twins(ndarray, lambda x: (x * 2, (x * 4).cpu().numpy()))


class Statistics:
    __slots__ = ("inner",)

    def __init__(self, total):
        self.inner = types.SimpleNamespace(total=total, owner=None)


def plain_object(faulty, x):
    return x + x, Statistics(scale(x, 4 + faulty))


twins(plain_object, lambda x: (x * 2, Statistics(x * 4)))


def behind_a_race(faulty, x):
    return scale(x, 2 + faulty, last=x.new_empty(1, dtype=torch.int32))


twins(
    behind_a_race,
    lambda x: x * 2,
    params={"n": kg.size(33, 200)},
    known=[kg.known("nobody reads the last program's number", kind="race")],
)


def write_past(out, value=1.0):
    """Native code that goes one element too far, into the allocator's own padding."""
    if len(out) % 4 == 1:
        ctypes.c_float.from_address(out.data_ptr() + 4 * len(out)).value = value
    return out


def behind_a_stray_write(faulty, x):
    return write_past(x * (2 + (faulty and len(x) % 4 == 1)))


twins(
    behind_a_stray_write,
    lambda x: x * 2,
    known=[kg.known("the allocator pads", kind="out_of_bounds")],
)


def behind_another_output(faulty, x):
    return x * (2 + faulty), x * 5


twins(
    behind_another_output,
    lambda x: (x * 2, x * 4),
    known=[kg.known("the second result is scaled", kind="mismatch", output="result[1]")],
)


@triton.jit
def _sum(x_ptr, out_ptr, n, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.atomic_add(out_ptr, tl.sum(tl.load(x_ptr + at, mask=at < n, other=0.0)))


def guarantee_behind_a_mismatch(faulty, x):
    total, width = x.new_zeros(()), 2 if faulty else 256
    _sum[(triton.cdiv(len(x), width),)](x, total, len(x), width)
    return total, x * 5


twins(
    guarantee_behind_a_mismatch,
    lambda x: (x.sum(), x * 4),
    guarantees=["deterministic"],
    known=[kg.known("the second result is scaled", kind="mismatch")],
)


def graph_behind_a_mismatch(faulty, x):
    factor = 2 + 0 * float(x[0]) if faulty else 2  # a graph cannot read a value on the host
    return scale(x, factor), x * 5


twins(
    graph_behind_a_mismatch,
    lambda x: (x * 2, x * 4),
    guarantees=["cuda_graph"],
    known=[kg.known("the second result is scaled", output=1)],
)


def overrun_after_triton(faulty, x):
    out = scale(x, 2)
    return write_past(out) if faulty else out


twins(overrun_after_triton, lambda x: x * 2)


def overrun_on_a_side_stream(faulty, x):
    doubled, side = scale(x, 2), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        out = doubled + 1
    torch.cuda.current_stream().wait_stream(side)
    return write_past(out) if faulty else out


twins(overrun_on_a_side_stream, lambda x: x * 2 + 1)


def overrun_after_a_resize(faulty, x):
    out = x.new_empty(0).resize_(len(x)).copy_(x)
    return write_past(out) if faulty else out


twins(overrun_after_a_resize, lambda x: x.clone())


def maximum_after_triton(faulty, x):
    """Python's `max` passes over a NaN, as `fmax` does."""
    doubled, out = scale(x, 2), x.new_empty(1)
    values = (ctypes.c_float * (len(x) + faulty)).from_address(doubled.data_ptr())
    ctypes.c_float.from_address(out.data_ptr()).value = max(values)
    return out


twins(maximum_after_triton, lambda x: (x * 2).amax(0, keepdim=True))

BUFFERS = {}


def buffer(name, like, is_reused):
    fresh = torch.empty_like(like, memory_format=torch.contiguous_format)
    return BUFFERS.setdefault((name, like.shape), fresh) if is_reused else fresh


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, reused, *terms):
        ctx.reused = reused
        return scale(sum(terms), 2, buffer("result", terms[0], reused == "result")).detach()

    @staticmethod
    def backward(ctx, upstream):
        grad = scale(upstream.contiguous(), 2, buffer("grad", upstream, ctx.reused == "gradient"))
        return None, *[grad] * 5


def five_terms(make, n):
    return {"terms": [make.tensor(n, contiguous=True, grad=True) for _ in range(5)]}


def reused_result(faulty, terms):
    return Doubled.apply("result" if faulty else "", *terms)


def reused_gradient(faulty, terms):
    return Doubled.apply("gradient" if faulty else "", *terms)


for reusing in (reused_result, reused_gradient):
    twins(reusing, lambda terms: sum(terms) * 2, five_terms)


@triton.jit
def _keep_half(x_ptr, out_ptr, n, seed):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    tl.store(out_ptr + at, tl.where(tl.rand(seed, at) < 0.5, x * 2, 0.0), mask=at < n)


def keep_half(x, seed):
    out = x.new_empty(x.shape)
    _keep_half[(triton.cdiv(len(x), 128),)](x.contiguous(), out, len(x), seed)
    return out


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward):
        ctx.gradient_of = backward
        return keep_half(x, 1)

    @staticmethod
    def backward(ctx, upstream):
        return ctx.gradient_of(upstream), None


def kept_are_doubled(inputs, result):
    kept = result != 0
    assert torch.equal(result[kept], inputs["x"][kept] * 2)
    assert abs(2 * int(kept.sum()) - len(result)) <= 6 * len(result) ** 0.5 + 6


def another_mask(faulty, x):
    return Dropout.apply(x, lambda upstream: keep_half(upstream, 1 + faulty))


def nan_gradient(faulty, x):
    return Dropout.apply(x, lambda upstream: keep_half(upstream, 1) * (torch.nan if faulty else 1))


def slightly_scaled_gradient(faulty, x):
    return Dropout.apply(x, lambda upstream: keep_half(upstream, 1) * (1.001 if faulty else 1))


for dropout in (another_mask, nan_gradient, slightly_scaled_gradient):
    twins(
        dropout,
        None,
        lambda make, n: {"x": make.tensor(n, low=0.01, grad=True)},
        properties=[kept_are_doubled],
        dtypes=["bfloat16"],
    )


@triton.jit
def _unit_rows(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    start, col = tl.program_id(0).to(tl.int64) * cols, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + col, mask=col < cols, other=0.0).to(tl.float32)
    tl.store(out_ptr + start + col, x * tl.rsqrt(tl.sum(x * x) / cols + 1e-6), mask=col < cols)


def block_below_the_workload(faulty, x):
    out, block = x.new_empty(x.shape), triton.next_power_of_2(x.shape[1])
    _unit_rows[(len(x),)](x.contiguous(), out, x.shape[1], min(block, 2048 if faulty else block))
    return out


twins(
    block_below_the_workload,
    lambda x: torch.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype),
    lambda make, rows, cols: {"x": make.tensor(rows, cols)},
    params={"rows": kg.size(1, 32), "cols": kg.size(1, 2048)},
    workloads=[{"rows": 8192, "cols": 4096}],
    dtypes=["bfloat16"],
)
