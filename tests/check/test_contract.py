"""Each argument of `kg.op` does what it says, and each check can fail."""

import dataclasses

import pytest
import torch
from checking import declare, double, kinds, load, search
from hypothesis import strategies as st
from locations import FAULTS
from torch.utils._python_dispatch import _get_current_dispatch_mode

import kernelgauge as kg
from kernelgauge.judge.oracle.mode import Oracle

pytestmark = pytest.mark.usefixtures("in_tmp")


def off_from(size):
    return lambda x: x * (3 if len(x) >= size else 2)


def with_grad(make, n):
    return {"x": make.tensor(n, grad=True)}


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (lambda x: (x * 2).double(), "dtype"),
        (lambda x: (x * 2)[None], "shape"),
        (lambda x: (x * 2, x), "shape"),
        (lambda x: None, "shape"),
        (lambda x: x.mul_(2) if 0 not in x.stride() else x * 2, "input_modified"),
        (lambda x: torch.empty(len(x)), "uninitialized"),
        (lambda x: 1 / 0, "exception"),
    ],
)
def test_what_a_kernel_can_get_wrong_besides_values(kernel, kind):
    assert kinds(search(declare(kernel, double))) == [kind]


def test_a_reused_result_buffer_is_found():
    buffers = {}

    def kernel(x):
        return buffers.setdefault(len(x), torch.zeros(len(x))).copy_(x * 2)

    [failure] = search(declare(kernel, double)).failures
    assert "overwritten by the next call" in failure.finding.message


def test_a_write_into_the_gaps_of_a_mutated_input_is_found():
    def kernel(x):
        span = x.as_strided((max(0, (len(x) - 1) * x.stride(0) + 1),), (1,))
        span.copy_(span.nan_to_num() * 2)

    assert kinds(search(declare(kernel, lambda x: x.mul_(2), mutates=["x"]))) == ["out_of_bounds"]


def test_nested_inputs_and_results():
    Pair = dataclasses.make_dataclass("Pair", ["a", "b"])

    def build(make, n):
        return {"pair": Pair(make.tensor(n, grad=True), [make.tensor(n), 2.0])}

    def function(pair, scale=1):
        return {"sum": pair.a + pair.b[0], "rest": [pair.a * pair.b[1] * scale, len(pair.a)]}

    assert search(declare(function, function, build)).status == "passed"
    wrong = search(declare(lambda pair: function(pair, 2), function, build))
    assert [f.finding.subject for f in wrong.failures] == ["result.rest[0]", "pair.a.grad"]


def test_an_in_place_op_may_return_none_and_may_be_differentiated():
    def kernel(x):
        x.mul_(2)

    assert search(declare(kernel, lambda x: x.mul_(2), mutates=["x"])).status == "passed"
    both = declare(lambda x: x.mul_(2), lambda x: x.add_(x), with_grad, mutates=["x"])
    assert search(both).status == "passed"
    assert kinds(search(declare(kernel, lambda x: x.mul_(3), mutates=["x"]))) == ["mismatch"]


def test_state_is_carried_from_each_side_and_from_the_reference():
    starts = []

    def build(make, n):
        return {"total": torch.zeros(3), "x": make.step}

    def kernel(total, x):
        if not isinstance(_get_current_dispatch_mode(), Oracle):  # as it is, not its exact run
            starts.append((x, float(total[0])))
        total += x + 2e-7 * (x == 1)

    op = declare(kernel, lambda total, x: total.add_(x), build, mutates=["total"], steps=3)
    assert search(op).status == "passed"
    second = {start for step, start in starts if step == 2}
    assert len(second) == 2 and 1.0 in second


def test_clobbers_allow_scratch_use():
    class Scratch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = x * 2
            x.data.fill_(0)
            return out

        @staticmethod
        def backward(ctx, up):
            return up.contiguous().mul_(2)

    def status(*clobbers):
        op = declare(lambda x: Scratch.apply(x), double, with_grad, clobbers=clobbers)
        return search(op).status

    assert [status("x"), status(kg.UPSTREAM), status("x", kg.UPSTREAM)] == ["failed"] * 2 + [
        "passed"
    ]


def test_select_leaves_out_what_is_undefined_in_backward_too():
    def kernel(x):
        return torch.cat([x * 2, x.sum()[None] * 7])

    def reference(x):
        return torch.cat([x * 2, x.sum()[None]])

    op = declare(kernel, reference, with_grad, select=lambda result, inputs: result[:-1])
    assert search(op).status == "passed"
    assert search(dataclasses.replace(op, select=None)).status == "failed"


def test_properties_need_no_reference():
    def sums_to_one(inputs, result):
        return not len(result) or abs(result.sum() - 1) < 1e-4

    assert search(declare(lambda x: x.softmax(0), properties=[sums_to_one])).status == "passed"
    assert kinds(search(declare(lambda x: x.sigmoid(), properties=[sums_to_one]))) == ["property"]


def test_tolerance_applies_to_the_result_that_it_names():
    def status(tolerance):
        def kernel(x):
            return {"a": x * 2, "b": x * 2.00002}

        op = declare(kernel, lambda x: {"a": x * 2, "b": x * 2}, tolerance=tolerance)
        return search(op, examples=60).status

    loose = kg.tol(approximates=1e-4, reason="a test")
    assert [status(t) for t in (None, {"a": loose})] == ["failed", "failed"]
    assert [status(t) for t in (loose, {"b": loose})] == ["passed", "passed"]
    assert status({"": loose, "typo": loose}) == "error"


def test_cases_run_outside_the_ranges():
    assert search(declare(off_from(500), double)).status == "passed"
    [failure] = search(declare(off_from(500), double, cases=[{"n": 500}]), examples=1).failures
    assert failure.case == "n=500"


def test_a_bundle_can_be_pinned():
    [failure] = search(declare(off_from(30), double)).failures
    pinned = {"params": {"n": [1]}, "cases": [failure.bundle]}
    assert search(declare(off_from(30), double, **pinned)).status == "failed"
    assert search(declare(double, double, **pinned)).status == "passed"
    assert "no such bundle" in search(declare(double, double, cases=["gone.kgb"])).error


def test_known_hides_its_own_cases_alone_and_goes_stale():
    def outcome(kernel, **rule):
        result = search(declare(kernel, double, known=[kg.known("a reason", **rule)]))
        return result.status, kinds(result)

    assert outcome(off_from(30), when=lambda n: n >= 30) == ("known", [])
    assert outcome(off_from(20), when=lambda n: n >= 30) == ("failed", ["mismatch"])
    assert outcome(off_from(30), kind="dtype") == ("failed", ["mismatch"])
    assert outcome(double, when=lambda n: n >= 30) == ("failed", ["stale_known"])
    assert outcome(double, when=lambda n: n > 99) == ("unchecked", [])


def test_a_known_fault_of_one_dtype_is_not_stale_in_another():
    op = declare(
        lambda x: x * (3 if x.dtype == torch.bfloat16 else 2), double, known=[kg.known("r")]
    )
    assert [search(op, dtype).status for dtype in op.dtypes] == ["passed", "passed", "known"]


def test_rejects():
    def picky(x, error=ValueError):
        if len(x) == 17:
            raise error
        return x * 2

    rule = {"rejects": [kg.rejects(ValueError, when=lambda n: n == 17)]}
    assert search(declare(picky, double, **rule)).status == "passed"
    assert kinds(search(declare(double, double, **rule))) == ["not_rejected"]
    assert kinds(search(declare(lambda x: picky(x, KeyError), double, **rule))) == ["not_rejected"]


def test_a_strategy_is_drawn_from_and_shrunk():
    def build(make, shape):
        return {"x": make.tensor(*shape)}

    shapes = {"shape": st.lists(st.integers(1, 9), min_size=1, max_size=3)}
    op = declare(lambda x: x * min(x.dim() + 1, 3), double, build, params=shapes)
    assert search(op).failures[0].case == "shape=[1, 1]"


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (lambda: declare(lambda x: x * 0, lambda x: x * 0), "gives zeros"),
        (lambda: declare(lambda x: None, lambda x: None), "nothing was compared"),
        (lambda: declare(double, double, params={"n": [0]}), "nothing was compared"),
        (lambda: declare(lambda x: None, lambda x: None, mutates=["x"]), "does nothing"),
        (lambda: declare(double, double, tolerance=kg.tol(scale=1e9)), "gives zeros"),
        (lambda: declare(double, properties=[lambda inputs, result: True]), "gives zeros"),
        (lambda: declare(lambda x: x * torch.nan, lambda x: x * torch.nan), "gives zeros"),
    ],
)
def test_a_check_that_cannot_fail_is_unchecked(op, reason):
    result = search(op())
    assert result.status == "unchecked"
    assert reason in result.unchecked[0]


def test_a_fallback_in_a_whole_dtype_is_found():
    fixed = load(f"{FAULTS}/silent_fallback.py::fixed")

    def kernel(x):
        return fixed.reference(x) if x.dtype == torch.float32 else fixed.kernel(x)

    assert kinds(search(dataclasses.replace(fixed, kernel=kernel), examples=5)) == ["fallback"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"builder": lambda make, n: {}["oops"]}, "the builder raised for n="),
        ({"builder": lambda make, n: make.tensor(n)}, "must return a dict"),
        ({"reference": lambda x: x.oops}, "the reference raised for n="),
        ({"mutates": ["y"]}, "`mutates` names `y`, but the inputs are x"),
        ({"select": lambda result, inputs: inputs["y"]}, "`select` raised KeyError"),
        ({"where": lambda n: n.oops}, "`where` or `when` function raised"),
    ],
)
def test_a_fault_of_the_declaration_is_an_error_and_no_finding(options, cause):
    result = search(declare(**{"kernel": double, "reference": double, **options}))
    assert (result.status, result.failures) == ("error", [])
    assert cause in result.error


def test_a_reference_may_need_contiguous_inputs():
    op = declare(
        double, lambda x: (x.view(-1) * 2).view(x.shape), lambda make, n: {"x": make.tensor(n, 3)}
    )
    assert search(op).status == "passed"


def test_a_time_budget_ends_the_search_and_says_so():
    result = search(declare(double, double), examples=10**6, time_budget=0)
    assert result.unchecked == ["the time budget cut the search in float32 short, after 1 case"]


def test_assert_matches():
    x = torch.randn(5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    kg.assert_matches(lambda x: x + x, double, {"x": x})
    assert x.grad is None
    with pytest.raises(AssertionError, match=r"x\.grad"):
        kg.assert_matches(lambda x: x + x.detach(), double, {"x": x})
    with pytest.raises(kg.Unsupported, match="nothing was compared"):
        kg.assert_matches(lambda x: None, lambda x: None, {"x": x})


def test_assert_matches_tries_every_autotune_config():
    op = load(f"{FAULTS}/one_config_of_twelve.py::broken")
    with pytest.raises(AssertionError, match="BLOCK=64"):
        kg.assert_matches(op.kernel, op.reference, {"x": torch.ones(99), "y": torch.ones(99)})


def test_a_buffer_may_stay_unwritten_where_the_reference_leaves_it_so():
    def build(make, n):
        return {"cache": torch.empty(n + 4), "x": make.tensor(n)}

    def append(cache, x, short=0):
        cache[short : len(x)] = x[short:]

    assert search(declare(append, append, build, mutates=["cache"])).status == "passed"
    lazy = declare(lambda cache, x: append(cache, x, 1), append, build, mutates=["cache"])
    assert kinds(search(lazy)) == ["uninitialized"]


def test_an_op_over_integers_is_exact():
    def build(make, n):
        return {"x": make.integers(n, low=-(2**60), high=2**60, dtype=make.dtype)}

    def status(kernel):
        return search(declare(kernel, double, build, dtypes=[torch.int64]), torch.int64).status

    assert [status(lambda x: x << 1), status(lambda x: x << 1 | 1)] == ["passed", "failed"]


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("state_has_grad", [False, True])
@pytest.mark.long
def test_a_state_that_takes_a_history_from_another_input_starts_each_call_afresh(
    steps, state_has_grad
):
    def build(make, n):
        return {"total": make.tensor(n, grad=state_has_grad), "x": make.tensor(n, grad=True)}

    def reference(total, x):
        return total.add_(x * x)

    def check(kernel):
        return search(
            declare(kernel, reference, build, mutates=["total"], steps=steps), examples=100
        )

    assert check(lambda total, x: total.addcmul_(x, x)).status == "passed"
    assert kinds(check(lambda total, x: total.add_(x * x.detach()))) == ["gradient"]
