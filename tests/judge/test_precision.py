"""Which roundings are ordinary. Each pass here is beyond the noise allowance of its reference."""

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, load, search
from locations import INPUTS

import kernelgauge as kg
from kernelgauge.engines.core.sites import Rounded, RoundingSite
from kernelgauge.judge.noise.allowance import Allowance
from kernelgauge.judge.noise.compare import compare
from kernelgauge.judge.precision.errors import Errors

pytestmark = pytest.mark.usefixtures("in_tmp")


def pair(make, n):
    return {name: make.tensor(n, 8) for name in "kv"}


def one_row(make, n):
    return {"x": make.tensor(n, grad=True)}


@pytest.mark.parametrize("outer", [torch.mul, torch.matmul])
def test_narrow_operands_are_ordinary_however_the_reference_is_spelled(outer, monkeypatch):
    def kernel(k, v):
        return (k.float() * 0.3).to(k.dtype).float().T @ v.float() / 0.3

    def reference(k, v):
        rows = zip(k.float()[..., None], v.float()[:, None], strict=True)
        return sum(outer(*row) for row in rows)

    op = declare(kernel, reference, pair, params={"n": kg.size(1, 6)})
    assert search(op, torch.bfloat16, examples=60).status == "passed"
    monkeypatch.setattr(Errors, "as_ordinary", lambda self: None)
    assert search(op, torch.bfloat16, examples=60).status == "failed"


def saved_softmax():
    """It keeps its output, and sums, in float16. A constant upstream gradient cancels its own."""
    liger = pytest.importorskip("liger_kernel.transformers.functional")
    return declare(
        lambda x: liger.liger_softmax(x.contiguous()[None])[0],
        lambda x: x.float().softmax(0).to(x.dtype),
        one_row,
        params={"n": kg.size(2, 300)},
    )


def closed_gates():
    return load(f"{INPUTS}/judge/chunked_scan_alarm.py::fixed")


@pytest.mark.parametrize(
    ("make_op", "dtype"), [(saved_softmax, torch.float16), (closed_gates, torch.float32)]
)
@pytest.mark.long
def test_a_gradient_that_cancels_is_held_against_its_usual_size(make_op, dtype, monkeypatch):
    with kg.emulate():
        op = make_op()
    monkeypatch.setattr("kernelgauge.check.failures.shrink._MOST_TRIALS", 0)
    assert search(op, dtype, examples=40).status == "passed"
    monkeypatch.setattr("kernelgauge.judge.result_sizes.ResultSizes.usual", lambda *_: 0.0)
    assert search(op, dtype, examples=100).status == "failed"


def test_the_gradient_of_an_input_of_zeros_has_a_usual_size_too():
    def cancelling(x, gate):
        return x + gate * x * 0.3 - gate * (x * 0.3)

    inputs = {"x": torch.randn(64, generator=torch.Generator().manual_seed(0))}
    inputs["gate"] = torch.zeros(64, requires_grad=True)
    kg.assert_matches(cancelling, lambda x, gate: x + gate * 0, inputs)


@pytest.mark.parametrize(
    ("kernel", "reference", "dtype"),
    [
        (lambda x: (x * 0.3).half().float(), lambda x: x * 0.3, torch.float32),
        (lambda x: x.exp() - 1, lambda x: x.expm1(), torch.float32),
        (
            lambda x: x * 0.3 - x.flip(0) * 0.3,
            lambda x: ((x.float() - x.flip(0)) * 0.3).to(x.dtype),
            torch.bfloat16,
        ),
    ],
    ids=["coarser than the case", "unstable", "amplified"],
)
def test_these_roundings_are_findings(kernel, reference, dtype):
    def build(make, n):
        return {"x": make.tensor(n, low=-50, high=50)}

    finding = search(declare(kernel, reference, build), dtype, examples=60).failures[0].finding
    assert (finding.cause, finding.source.file) == ("rounding", __file__)


def test_a_stored_value_may_matter_where_the_result_has_vanished():
    """A sigmoid's tail turns the rounding of its argument into many ulps of next to nothing."""

    def stored_between(x, y):
        return (x.float() * y.float()).to(x.dtype).float().sigmoid().to(x.dtype)

    def builder(make, n):
        return {"x": make.tensor(n, low=-9, high=0), "y": make.tensor(n, low=0, high=9)}

    op = declare(
        stored_between, lambda x, y: (x.float() * y.float()).sigmoid().to(x.dtype), builder
    )
    assert search(op, torch.bfloat16, examples=54).status == "passed"


@triton.jit
def _sum_of_products(a_ptr, b_ptr, out_ptr):
    at = tl.arange(0, 32)
    a, b = tl.load(a_ptr + at).to(tl.float32), tl.load(b_ptr + at).to(tl.float32)
    tl.store(out_ptr, tl.sum(a * b))


def test_stored_factors_of_a_sum_of_products_are_operands_as_a_dots_are():
    def kernel(a, b):
        out = a.new_empty(1)
        _sum_of_products[(1,)](a * 0.3, b * 0.3, out)
        return out

    def builder(make):
        a, b = torch.randn(2, 32) * 100
        nearly_orthogonal = b - a * (a @ b) / (a @ a)
        return {"a": a.to(make.dtype), "b": nearly_orthogonal.to(make.dtype)}

    def reference(a, b):
        return (a.float() * b.float() * 0.09).sum()[None].to(a.dtype)

    op = declare(kernel, reference, builder, params={})
    assert search(op, torch.bfloat16, examples=10).status == "passed"


def with_float32(function):
    return lambda k, v: function(k.float() @ v.float().T)


def loss_of(scores):
    return scores.logsumexp(-1).sum()


def positive_pair(make, n):
    return {name: make.tensor(n, 8, low=0) for name in "kv"}


def test_a_float32_loss_may_come_from_stored_narrow_scores(monkeypatch):
    op = declare(lambda k, v: loss_of((k @ v.T).float()), with_float32(loss_of), positive_pair)
    assert search(op, torch.bfloat16).status == "passed"
    monkeypatch.setattr(Errors, "_standard", lambda self: self.comparison.dtype)
    assert search(op, torch.bfloat16).status == "failed"


def test_a_float32_result_that_was_only_widened_is_a_finding():
    op = declare(lambda k, v: (k @ v.T).float(), with_float32(torch.clone), pair)
    assert search(op, torch.bfloat16).failures[0].finding.cause == "rounding"


def test_float32_state_may_not_pass_through_the_type_of_its_updates():
    op = declare(
        lambda state, step: state.to(step.dtype).float() + step.float() / 64,
        lambda state, step: state + step.float() / 64,
        lambda make, n: {"state": make.tensor(n, dtype=torch.float32), "step": make.tensor(n)},
    )
    assert search(op, torch.bfloat16).failures[0].finding.cause == "rounding"


@pytest.mark.parametrize(
    ("dtype", "times", "passes"),
    [("float32", 5, True), ("float32", 9, False), ("float16", 5, False)],
)
def test_the_steps_inside_a_float32_sum_round_too(dtype, times, passes):
    """The repeats round a sum only at its end, so its error may be several times theirs."""
    expected = torch.linspace(1, 2, 64, dtype=torch.float64)
    repeat_error = torch.full_like(expected, 1e-6)
    room = Allowance(torch.full_like(expected, 3e-7), None, None)
    seen = compare("result", torch.float32, expected + times * repeat_error, expected, room)

    def with_only(roundings, sample):
        return repeat_error * roundings(RoundingSite(None, dtype, Rounded.RESULT))

    errors = Errors(seen, 11, with_only, lambda: 0.0, lambda: 1.5, torch.float16)
    assert (errors.as_ordinary() is not None) == passes
