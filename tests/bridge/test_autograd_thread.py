"""Triton's allocator is a context variable, which autograd's thread for a GPU does not inherit."""

import contextlib
import contextvars

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint
from triton.runtime import _allocation

import kernelgauge as kg

UNSEEN = "_twice makes a tensor descriptor in the backward pass.*Call it in backward"


@triton.jit
def _twice(x_ptr, out_ptr):
    x = tl.make_tensor_descriptor(x_ptr, [8, 8], [8, 1], [8, 8])
    tl.make_tensor_descriptor(out_ptr, [8, 8], [8, 1], [8, 8]).store([0, 0], x.load([0, 0]) * 2)


def set_allocator():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, sets_in_backward=False):
        ctx.sets = sets_in_backward
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        _twice[(1,)](x.contiguous(), out)
        return out

    @staticmethod
    def backward(ctx, upstream):
        if ctx.sets:
            set_allocator()
        return Twice.apply(upstream), None


def in_backward(action):
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: action())
    (x * 2).sum().backward()


def clear_allocator():
    triton.set_allocator(_allocation.NullAllocator())


@pytest.fixture(params=["emulator", pytest.param("card", marks=pytest.mark.gpu)])
def x(request):
    """Each test holds on a card too. At its start, only the caller's thread has an allocator."""
    on_card = request.param == "card"
    if on_card and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this card has no TMA")
    before = _allocation._allocator.get()
    with contextlib.nullcontext() if on_card else kg.emulate("h100"):
        in_backward(clear_allocator)
        set_allocator()
        yield torch.ones(8, 8, device="cuda", requires_grad=True)
        in_backward(clear_allocator)
    triton.set_allocator(before)


def test_the_callers_allocator_is_not_seen(x):
    with pytest.raises(RuntimeError, match="no allocator was set"):
        Twice.apply(x).sum().backward()


@pytest.mark.parametrize("x", ["emulator"], indirect=True)
def test_the_error_says_what_to_do(x):
    with pytest.raises(RuntimeError, match=UNSEEN):
        torch.autograd.grad(Twice.apply(x).sum(), x)


def test_one_that_is_set_in_backward_stays_in_that_thread_alone(x):
    first, second = Twice.apply(x, True).sum(), Twice.apply(x).sum()
    clear_allocator()
    first.backward()
    second.backward()
    assert (x.grad == 4).all()
    with pytest.raises(RuntimeError, match="no allocator was set"):
        Twice.apply(x)


def test_a_second_derivative_runs_in_the_same_thread(x):
    [grad] = torch.autograd.grad(Twice.apply(x, True).square().sum(), x, create_graph=True)
    grad.sum().backward()
    assert (x.grad == 8).all()


def test_with_no_multithreading_backward_is_the_callers(x):
    with torch.autograd.set_multithreading_enabled(False):
        Twice.apply(x).sum().backward()
    assert (x.grad == 2).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_in_autograds_thread(x, reentrant):
    def layer(x, sets):
        if sets:
            set_allocator()
        return Twice.apply(x).square()

    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    with pytest.raises(RuntimeError, match="no allocator was set"):
        checkpoint(layer, x, False, **options).sum().backward()
    checkpoint(layer, x, True, **options).sum().backward()
    assert (x.grad == 8).all()


def test_no_other_context_variable_is_inherited(x):
    variable, seen = contextvars.ContextVar("variable", default="default"), []
    variable.set("the caller's")
    in_backward(lambda: seen.append(variable.get()))
    assert seen == ["default"]
