"""Tracing with a reference."""

import contextlib
import gc
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import kernelgauge as kg
from kernelgauge.model.errors import Unsupported
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.calls.real_call import RealCall
from kernelgauge.trace.adapters import adapter_of
from kernelgauge.trace.aside import random_state


@triton.jit
def _scale(x_ptr, y_ptr, count, factor, limit):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + at, mask=at < count).to(tl.float32)
    tl.store(y_ptr + at, factor * tl.minimum(x, limit), mask=at < count)


def scale(x, factor=2.0, limit=1e30, out=None):
    """It is right up to the `limit`."""
    x = x.contiguous()
    y = torch.empty_like(x) if out is None else out
    _scale[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), factor, limit)
    return y


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scale(x)

    @staticmethod
    def backward(ctx, upstream):
        return scale(upstream, limit=100.0)


def double(x):
    return 2 * x


def normal(*shape):
    return torch.randn(shape, device="cuda")


def said(result):
    findings = [wrong.failure.finding.message for wrong in result.findings]
    return [*findings, *result.unchecked, result.error]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_is_judged_with_the_real_upstream_gradient(traced, reentrant):
    def program(kernel):
        for weight in (1.0, 500.0):
            x = normal(3, 4).requires_grad_()
            y = kernel(x) if reentrant is None else checkpoint(kernel, x, use_reentrant=reentrant)
            (weight * y).sum().backward()

    [wrong] = traced(program, Double.apply, double).findings
    assert (wrong.call, wrong.is_backward) == (4 if reentrant else 2, True)
    [upstream] = read_bundle(Path(wrong.failure.bundle)).sample.upstream.values()
    assert (upstream == 500).all()


class Square(torch.autograd.Function):
    """It keeps its input where the next call will overwrite it."""

    saved = SimpleNamespace(x=None)

    @staticmethod
    def forward(ctx, x):
        Square.saved.x = x.detach().clone()
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return scale(upstream * Square.saved.x)


@pytest.mark.parametrize(("calls", "wrong_calls"), [(1, []), (2, [1])])
def test_the_gradients_of_the_run_are_judged_though_a_repeat_is_right(traced, calls, wrong_calls):
    def program(kernel):
        results = [kernel(normal(2, 4).requires_grad_() + 1) for _ in range(calls)]
        results[0].register_hook(lambda upstream: upstream.clamp(max=1))
        results[0].mul_(3).exp().sum().backward()

    result = traced(program, lambda x: Square.apply(x.view(-1)).view(x.shape), torch.square)
    assert [wrong.call for wrong in result.findings] == wrong_calls, said(result)
    assert result.unchecked == []


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return scale(x, 0.5)

    @staticmethod
    def backward(ctx, upstream):
        return scale(upstream, 0.5, out=ctx.saved_tensors[0].detach())


@pytest.mark.parametrize(("is_weight", "code"), [(False, 0), (True, 1)])
def test_a_backward_pass_may_overwrite_an_activation_and_no_weight(traced, is_weight, code):
    def program(kernel):
        weight = normal(4).requires_grad_()
        kernel(weight if is_weight else weight + 1).sum().backward()

    assert traced(program, Halve.apply, lambda x: x / 2).exit_code == code


class Overrun(Double):
    @staticmethod
    def backward(ctx, upstream):
        return scale(upstream, out=upstream.new_empty(len(upstream) - 1))


@pytest.mark.parametrize("device", ["cpu"])
def test_a_fault_that_ends_the_scripts_own_backward_pass_is_a_finding(traced):
    def program(kernel):
        with kg.emulate():
            kernel(normal(4).requires_grad_()).sum().backward()

    [wrong] = traced(program, Overrun.apply, double).findings
    assert (wrong.failure.finding.kind, wrong.is_backward) == ("out_of_bounds", True)


def test_an_input_or_a_result_that_is_returned_again_is_no_alarm(traced):
    def program(kernel):
        sum(kernel(normal(4).requires_grad_() + 1)).square().sum().backward()

    def repeating(function):
        return lambda x: (y := function(x), y.view(4), x)

    result = traced(program, repeating(Double.apply), repeating(double))
    assert result.exit_code == 0, said(result)


def test_a_result_that_gets_no_gradient_does_not_keep_the_others_from_being_judged(traced):
    def program(kernel):
        (500 * kernel([normal(4).requires_grad_()])["a"]).sum().backward()

    def pair_of(function):
        return lambda xs: {"a": function(xs[0]), "b": xs[0] + 1}

    [wrong] = traced(program, pair_of(Double.apply), pair_of(double)).findings
    assert wrong.failure.finding.subject == "xs[0].grad"


def test_tracing_changes_no_value_no_random_state_and_no_graph(traced, device):
    def noisy(function):
        def layer(x, weight, cache):
            cache.calls += 1
            return function(torch.nn.functional.dropout(x @ weight, 0.5))

        return layer

    def program(kernel, seen):
        random.seed(0)
        weight, cache = normal(8, 8).requires_grad_(), SimpleNamespace(calls=0)
        with torch.autocast("cuda", torch.bfloat16):
            y = checkpoint(kernel, normal(4, 8), weight, cache, use_reentrant=False)
        y.float().sum().backward()
        with torch.inference_mode():
            z = kernel(normal(4, 8), weight, cache)
        seen += [y.tolist(), z.tolist(), weight.grad.tolist(), y.grad_fn.name(), cache.calls]
        seen.append(random_state())

    kernel, alone, judged = noisy(Double.apply), [], []
    traced(lambda _: program(kernel, alone), kernel, double)
    result = traced(lambda stand_in: program(stand_in, judged), kernel, noisy(double))
    assert (result.exit_code, result.judged) == (0, {"kernel": 2}), said(result)
    assert judged == alone


def test_what_the_call_really_gave_is_judged_though_a_repeat_is_right(traced):
    state = SimpleNamespace(is_stale=False)

    def kernel(x):
        factor, state.is_stale = 3.0 if state.is_stale else 2.0, False
        return scale(x, factor)

    def program(stand_in):
        stand_in(normal(8))
        state.is_stale = True
        stand_in(normal(8))

    assert [wrong.call for wrong in traced(program, kernel, double).findings] == [2]


@pytest.mark.parametrize(
    ("kernel", "reference", "kind"),
    [
        (lambda x: scale(x, out=x), double, None),
        (lambda x: [scale(x, out=x), None][1], lambda x: [x.mul_(2), None][1], None),
        (lambda x: [scale(x), None][1], lambda x: [x.mul_(2), None][1], "mismatch"),
        (lambda x: scale(x, out=x).clone(), double, "input_modified"),
    ],
)
def test_the_reference_shows_which_inputs_may_change(traced, kernel, reference, kind):
    result = traced(lambda stand_in: stand_in(normal(8)), kernel, reference)
    assert [wrong.failure.finding.kind for wrong in result.findings] == ([kind] if kind else [])
    assert result.unchecked == []


def test_inputs_that_are_not_finite_and_calls_that_raise_are_no_alarm(traced):
    def program(kernel):
        with contextlib.suppress(AttributeError):
            kernel(None)
        kernel(torch.tensor([1.0, -float("inf"), 3.0], device="cuda"))

    result = traced(program, scale, double)
    assert (result.exit_code, result.judged) == (0, {"kernel": 1}), said(result)
    assert "call 1 of kernel raised AttributeError" in result.notes[0]


@pytest.mark.parametrize(
    ("kernel", "reference", "reason"),
    [
        (scale, lambda x: x.no_such_method(), "the reference raised"),
        (lambda x: scale(x, random.random()), lambda x: x * torch.rand_like(x), "random numbers"),
    ],
)
def test_a_call_that_cannot_be_judged_is_unchecked(traced, kernel, reference, reason):
    result = traced(lambda stand_in: stand_in(normal(8)), kernel, reference)
    assert (result.exit_code, result.judged) == (3, {"kernel": 0}), said(result)
    assert reason in result.unchecked[0]


def test_a_large_call_is_judged_in_slices_if_its_rows_are_apart(traced):
    def program(kernel):
        x = normal(1, 6, 8)
        x[0, 5, 0] = 50
        kernel(x)

    cap = {"memory_cap": 4000 / 2**30}
    [wrong] = traced(program, lambda x: scale(x, limit=9.0), double, **cap).findings
    assert "the slice [:, 4:6] of that call" in wrong.failure.circumstances
    result = traced(program, lambda x: scale(x.cumsum(1)), lambda x: 2 * x.cumsum(1), **cap)
    assert "its rows depend on each other" in result.unchecked[0]


def test_the_copies_of_a_call_go_with_its_graph(traced):
    def program(kernel):
        kept = [kernel(normal(4).requires_grad_()) for _ in range(3)]
        kept[0].sum().backward()
        del kept[1]
        gc.collect()
        assert sum(type(item) is RealCall for item in gc.get_objects()) == before + 1

    gc.collect()
    before = sum(type(item) is RealCall for item in gc.get_objects())
    assert traced(program, Double.apply, double).exit_code == 0


@pytest.mark.long
def test_a_call_in_a_compiled_graph_is_unchecked_and_breaks_no_graph(traced):
    def program(kernel):
        kernel(normal(4))
        torch.compile(lambda x: kernel(x) + 1, backend="eager", fullgraph=True)(normal(4))

    result = traced(program, lambda x: x + x, double)
    assert (result.judged, "torch.compile" in result.unchecked[0]) == ({"kernel": 1}, True)


def test_an_adapter_in_a_declaration_is_seen_through():
    def adapter(kernel):
        op = kg.op(kernel=kernel, reference=double)(lambda make: {})
        return adapter_of(replace(op, module=__name__))

    with_fill = adapter(lambda value: random.gauss(value, sigma=2.0))
    assert with_fill.inputs_of((5, 2.0), {}, with_fill.callee) == {"value": 5}
    with pytest.raises(Unsupported, match="`sigma` is not"):
        with_fill.inputs_of((5,), {}, with_fill.callee)
    assert adapter(lambda value: random.gauss(value + 1)) is None
    assert adapter(lambda value: random.gauss(value)[0]) is None
