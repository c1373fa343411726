"""What was never compared is no pass."""

import collections
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from checking import declare, kinds, load, search
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.errors import FailedHealthCheck, Unsatisfiable
from locations import INPUTS

import kernelgauge as kg
from kernelgauge.check.results import OpResult
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.script import to_script

pytestmark = pytest.mark.usefixtures("in_tmp")

CASES = INPUTS / "uncompared.py"
# The first finding of each broken op, and the status of its twin.
VERDICTS = {
    "ndarray": ("mismatch", "passed"),
    "plain_object": ("mismatch", "passed"),
    "behind_a_race": ("mismatch", "known"),
    "behind_a_stray_write": ("mismatch", "known"),
    "behind_another_output": ("mismatch", "known"),
    "guarantee_behind_a_mismatch": ("guarantee", "known"),
    "graph_behind_a_mismatch": ("guarantee", "known"),
    "overrun_after_triton": ("out_of_bounds", "passed"),
    "overrun_on_a_side_stream": ("out_of_bounds", "passed"),
    "overrun_after_a_resize": ("out_of_bounds", "passed"),
    "maximum_after_triton": ("out_of_bounds", "passed"),
    "reused_result": ("input_modified", "passed"),
    "reused_gradient": ("input_modified", "passed"),
    "another_mask": ("gradient", "passed"),
    "nan_gradient": ("gradient", "passed"),
    "slightly_scaled_gradient": ("gradient", "passed"),
    "block_below_the_workload": ("uninitialized", "passed"),
}


def double(x):
    return x * 2


def with_grad(make, n):
    return {"x": make.tensor(n, grad=True)}


@pytest.mark.parametrize("name", VERDICTS)
def test_the_broken_op_fails_and_its_twin_does_not(name):
    ops = [load(f"{CASES}::{name}_{twin}") for twin in ("broken", "fixed")]
    broken, fixed = (search(op, op.dtypes[0], examples=20, probes=False) for op in ops)
    assert (*kinds(broken)[:1], fixed.status) == VERDICTS[name], fixed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ndarray", "another_mask"])
def test_an_exported_script_tells_the_broken_op_from_its_twin(name, in_tmp):
    op = replace(load(f"{CASES}::{name}_broken"), params={"n": (100,)})
    [failure] = search(op, op.dtypes[0], probes=False).failures
    script = to_script(op, read_bundle(Path(failure.bundle)))
    with pytest.raises(AssertionError, match=re.escape(failure.finding.subject)):
        exec(script, {"__name__": "__main__"})
    exec(script.replace(f"{name}_broken", f"{name}_fixed"), {"__name__": "__main__"})


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy() * 2)


class NumpyDouble(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: through_numpy(x))


def is_doubled(inputs, result):
    return torch.equal(result, inputs["x"] * 2)


def beside_double(function):
    return lambda x: (x * 2, function(x))


def rounding_decides(x):
    """Each element is a whole number that the least error would truncate to the one below."""
    return ((x * 0 + 0.1) * 30 + 2).floor().to(torch.int32)


def shrinks_its_storage(x):
    scratch = x.clone()
    scratch.untyped_storage().resize_(0)
    return through_numpy(x)


UNCHECKED = {
    "an opaque result": (
        lambda: declare(*[beside_double(lambda x: collections.deque([x]))] * 2),
        "result[1] cannot be compared: it is of type deque",
    ),
    "a tolerance that passes 10%": (
        lambda: declare(*[beside_double(torch.sin)] * 2, tolerance={1: kg.tol(approximates=0.2)}),
        "an error of 10% would pass for result[1] in float32",
    ),
    "a tolerance that passes a lost gradient": (
        lambda: declare(double, double, with_grad, tolerance={"x.grad": kg.tol(scale=1e9)}),
        "zeros would pass for x.grad in float32",
    ),
    "a property that lets any size pass": (
        lambda: declare(double, properties=[lambda i, r: torch.equal(r.sign(), i["x"].sign())]),
        "an error of 10% would pass for result in float32",
    ),
    "a result that no property reads": (
        lambda: declare(beside_double(torch.sin), properties=[lambda i, r: is_doubled(i, r[0])]),
        "zeros would pass for result[1] in float32",
    ),
    "a native gradient with no reference": (
        lambda: declare(lambda x: NumpyDouble.apply(x), None, with_grad, properties=[is_doubled]),
        "x.grad cannot be compared: there is no reference, and no exact run",
    ),
    "a kernel with no gradient, and no reference": (
        lambda: declare(lambda x: x.detach() * 2, None, with_grad, properties=[is_doubled]),
        "x.grad cannot be compared: the kernel is not differentiable",
    ),
    "a reference with no gradient": (
        lambda: declare(double, lambda x: x.detach() * 2, with_grad),
        "x.grad cannot be compared: the reference is not differentiable",
    ),
    "zeros behind a known dtype": (
        lambda: declare(
            lambda x: torch.zeros_like(x, dtype=torch.float64 if len(x) == 1 else None),
            lambda x: (-x.abs()).relu(),
            known=[kg.known("a reason", kind="dtype", when=lambda n: n == 1)],
        ),
        "a kernel that gives zeros would pass every case in float32",
    ),
    "values behind a known shape": (
        lambda: declare(lambda x: x.repeat(2), double, known=[kg.known("a reason", kind="shape")]),
        "a kernel that gives zeros would pass every case in float32",
    ),
    "native code with no guard bands": (
        lambda: declare(shrinks_its_storage, double),
        "a stray access of its native code would go unseen",
    ),
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_an_open_obligation_is_named(name):
    op, sentence = UNCHECKED[name]
    result = search(op(), examples=12, probes=False)
    assert result.status == "unchecked", result
    assert [reason[: len(sentence)] for reason in result.unchecked] == [sentence]


def test_an_integer_that_rounding_decides_everywhere_is_unchecked():
    result = search(declare(*[beside_double(rounding_decides)] * 2), examples=6, probes=False)
    assert result.unchecked == [
        "an error of 1 in half of the elements would pass for result[1] in float32"
    ]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x > 0,
        lambda x: torch.complex(x.float(), -x.float()),
        lambda x: x.clamp(-400, 400).to(torch.float8_e4m3fn),
        lambda x: x.clamp(-400, 400).to(torch.float8_e5m2),
        lambda x: (x > 0).to(torch.uint8) * 255,
        lambda x: x.double(),
        lambda x: len(x),
        lambda x: x.to_sparse(),
    ],
)
def test_errors_can_be_planted_in_each_type_of_result(convert):
    result = search(declare(*[beside_double(convert)] * 2), examples=8, probes=False)
    assert result.status == "passed", result


def test_an_output_that_is_rightly_zero_passes_beside_another():
    result = search(declare(*[beside_double(torch.zeros_like)] * 2))
    assert (result.status, result.notes) == (
        "passed",
        ["the right value was zero in every case for result[1]"],
    )


@pytest.mark.parametrize(
    "function",
    [torch.relu, torch.abs, lambda x: x.softmax(0), lambda x: x.amax(0), lambda x: x * x.sum()],
)
def test_kinks_ties_and_cancellation_raise_no_alarm_with_no_reference(function):
    def is_right(inputs, result):
        return torch.equal(result, function(inputs["x"]))

    op = declare(
        lambda x: function(x), None, with_grad, properties=[is_right], params={"n": [1, 9]}
    )
    result = search(op, examples=60, probes=False)
    assert result.status == "passed", result


def test_a_constexpr_branch_that_no_case_compiles_is_listed():
    result = search(load(f"{CASES}::ndarray_fixed"), examples=3, probes=False)
    [line] = OpResult("op", "op", "", [result]).lines_never_reached
    assert "tl.store(last_ptr" in CASES.read_text().splitlines()[line.line - 1]


def test_known_refuses_an_output_that_is_no_name():
    with pytest.raises(ValueError, match="output must be a name"):
        kg.known("a reason", output=["result"])


X = {"x": torch.arange(1.0, 9.0)}


@pytest.mark.parametrize(
    ("kernel", "reference", "options", "error"),
    [
        (lambda x: x.cpu().numpy() * 3, lambda x: x.cpu().numpy() * 2, {}, AssertionError),
        (lambda x: x * 2, lambda x: x.cpu().numpy() * 2, {}, AssertionError),
        (lambda x: object(), lambda x: object(), {}, kg.Unsupported),
        (lambda x: np.array(["a"]), lambda x: np.array(["b"]), {}, kg.Unsupported),
        (double, double, {"tolerance": kg.tol(scale=1e9)}, kg.Unsupported),
        (torch.zeros_like, lambda x: (-x).relu(), {}, kg.Unsupported),
    ],
)
def test_assert_matches_raises_where_check_would_not_exit_0(kernel, reference, options, error):
    with pytest.raises(error):
        kg.assert_matches(lambda x: kernel(x), reference, X, **options)


def test_assert_matches_takes_an_empty_input_and_still_judges_it():
    kg.assert_matches(lambda x: x.sum(), lambda x: x.sum(), {"x": torch.ones(0)})
    with pytest.raises(AssertionError):
        kg.assert_matches(lambda x: x.sum() + 1, lambda x: x.sum(), {"x": torch.ones(0)})


def test_under_hypothesis_only_the_whole_test_must_tell_the_kernel_from_zeros():
    def relu_on(values):
        @settings(deadline=None, derandomize=True, database=None, max_examples=10)
        @given(st.sampled_from(values))
        def test(value):
            kg.assert_matches(lambda x: x.relu(), lambda x: x.relu(), {"x": torch.tensor([value])})

        test()

    relu_on([-1.0, 1.0])
    with pytest.raises((Unsatisfiable, FailedHealthCheck)):
        relu_on([-1.0, -2.0])
