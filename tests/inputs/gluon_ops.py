"""Gluon kernels that need nothing of Hopper's, each with a fault that it can be given."""

from functools import partial

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

import kernelgauge as kg

BLOCK = 128
# The second names are those of Triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit(do_not_specialize=["n"])
def _gelu(x_ptr, y_ptr, n, BLOCK: gl.constexpr, WAITS: gl.constexpr, HALF: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    at = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout)
    tile = gl.allocate_shared_memory(gl.float32, [BLOCK], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    _copy(tile, x_ptr + at, mask=at < n)
    async_copy.commit_group()
    if WAITS:
        async_copy.wait_group(0)
    x = tile.load(layout)
    gl.store(y_ptr + at, HALF * x * (1 + gl.erf(x * 0.7071067811865476)), mask=at < n)


@gluon.jit(do_not_specialize=["n"])
def _reverse(x_ptr, y_ptr, n, BLOCK: gl.constexpr, WAITS: gl.constexpr):
    at = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(y_ptr + at, gl.load(x_ptr + at, mask=at < n), mask=at < n)
    if WAITS:
        _barrier()
    mirrored = gl.load(y_ptr + n - 1 - at, mask=at < n)
    gl.store(y_ptr + n + at, mirrored, mask=at < n)


def gelu(x, waits=True, half=0.5):
    x = x.contiguous()
    y = torch.empty_like(x)
    _gelu[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK, waits, half)
    return y


def with_reverse(x, waits=True):
    y = x.new_empty(2 * len(x))
    _reverse[(1,)](x.contiguous(), y, len(x), BLOCK, waits)
    return y


def vector(make, n):
    return {"x": make.tensor(n, grad=False)}


GELU = dict(
    reference=lambda x: 0.5 * x * (1 + torch.erf(x * 0.7071067811865476)),
    params={"n": kg.size(1, 300)},
    dtypes=[torch.float32],
)
REVERSE = dict(reference=lambda x: torch.cat([x, x.flip(0)]), params={"n": kg.size(1, BLOCK)})


@kg.op(kernel=gelu, workloads=[{"n": 1 << 20}], gpus=["h100", "a100"], **GELU)
def fixed_gelu(make, n):
    return vector(make, n)


@kg.op(kernel=partial(gelu, waits=False), **GELU)
def reads_before_the_copy_ends(make, n):
    return vector(make, n)


@kg.op(kernel=partial(gelu, half=0.50005), **GELU)
def scaled_wrongly(make, n):
    return vector(make, n)


@kg.op(kernel=with_reverse, **REVERSE)
def fixed_reverse(make, n):
    return vector(make, n)


@kg.op(kernel=partial(with_reverse, waits=False), **REVERSE)
def lacks_a_barrier(make, n):
    return vector(make, n)
