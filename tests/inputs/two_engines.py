"""Ops on which a GPU and the emulator each have something to say."""

import functools
import os
from functools import partial

import torch
import triton
import triton.language as tl

import kernelgauge as kg


def vector(make, n):
    return {"x": make.tensor(n, contiguous=True)}


def declare(name, kernel, reference=lambda x: x * 2, builder=vector, **options):
    options = {"params": {"n": kg.size(1, 60)}, "dtypes": ["float32"], **options}
    return kg.op(name=name, kernel=kernel, reference=reference, **options)(builder)


@triton.jit
def _scale(x_ptr, out_ptr, n, factor, OVERREAD: tl.constexpr):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at, at < n + OVERREAD)
    tl.store(out_ptr + at, x.to(tl.float32) * factor, at < n)


def times(x, factor=2.0, overread=0):
    out = torch.empty_like(x)
    _scale[(1,)](x, out, len(x), factor, overread)
    return out


def is_on_a_real_gpu(x):
    """The fake GPU answers `x.is_cuda`, but not torch's own descriptor."""
    return torch._C.TensorBase.is_cuda.__get__(x)


def native_copy(x):
    """As an extension does, this writes where no dispatch mode sees it, and needs a GPU."""
    if not is_on_a_real_gpu(x):
        os.abort()
    out = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():
        out.copy_(x)
    return out


declare("right", times, gpus=["h100", "a100", "b200"], guarantees=["deterministic"])
declare("slightly_wrong", partial(times, factor=3.006), lambda x: x * 3, dtypes=["bfloat16"])
declare("wrong", partial(times, factor=2.5))
declare("harmless_overread", partial(times, overread=1))
declare(
    "known_overread",
    partial(times, overread=1),
    known=[kg.known("the last load is one too long", kind="out_of_bounds")],
)
declare("wrong_on_the_gpu", lambda x: times(x, 2.5 if is_on_a_real_gpu(x) else 2.0))
declare("wrong_in_the_emulator", lambda x: times(x, 2.0 if is_on_a_real_gpu(x) else 2.5))


def needs_a_driver(x, **options):
    if not is_on_a_real_gpu(x):
        raise OSError("libcuda.so.1 is missing")
    return times(x, **options)


declare("needs_a_driver", needs_a_driver)
declare("needs_a_driver_and_overreads", partial(needs_a_driver, overread=1))
declare(
    "slightly_wrong_and_needs_a_driver",
    lambda x: needs_a_driver(x, factor=3.0) if len(x) == 60 else times(x, 3.006),
    lambda x: x * 3,
    dtypes=["bfloat16"],
)


def raises_on_the_gpu(x):
    if is_on_a_real_gpu(x):
        raise RuntimeError("no kernel image is available")
    return times(x)


def reference_for_a_gpu(x):
    assert is_on_a_real_gpu(x)
    return x * 2


def native_in_one_case(x):
    """With no GPU, its native code does nothing and says nothing."""
    if len(x) != 37:
        return times(x)
    doubled, out = times(x), torch.zeros_like(x)
    if is_on_a_real_gpu(x):
        with torch._C._DisableTorchDispatch():
            out.copy_(doubled)
    return out


declare("raises_on_the_gpu", raises_on_the_gpu)
declare("reference_for_a_gpu", times, reference_for_a_gpu)
declare("native_in_one_case", native_in_one_case, params={"n": kg.size(1, 9)}, cases=[{"n": 37}])
declare("native", lambda x: times(native_copy(x)))
declare("native_and_overreads", lambda x: times(native_copy(x), overread=1))


@functools.cache
def twos(device):
    return torch.full((64,), 2.0, device=device)


def with_cached_table(x):
    return times(x * twos(x.device)[: len(x)], 1.0)


def on_its_own_device(x):
    with torch.cuda.device(x.device):
        return with_cached_table(x)


declare("cached_table", with_cached_table, guarantees=["any_device"])
declare("any_device", on_its_own_device, guarantees=["any_device"])


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return times(x)

    @staticmethod
    def backward(ctx, upstream):
        return times(upstream.contiguous(), ctx.factor), None


def with_gradient(make, n):
    return {"x": make.tensor(n, contiguous=True, grad=True)}


def is_twice(inputs, result):
    return torch.equal(result, inputs["x"] * 2)


NO_REFERENCE = dict(reference=None, builder=with_gradient, properties=[is_twice])
declare("no_reference", lambda x: Twice.apply(x, 2.0), workloads=[{"n": 64}], **NO_REFERENCE)
declare("no_reference_wrong_gradient", lambda x: Twice.apply(x, 2.2), **NO_REFERENCE)
declare("for_the_cpu", lambda x: x + x, devices=["cpu"])
declare("for_the_gpu", times, devices=["cuda"])
