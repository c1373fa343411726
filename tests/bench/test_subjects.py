import pytest
import torch
from scaling import build, declare

import kernelgauge as kg
from kernelgauge.bench.subjects import Subjects
from kernelgauge.generate.build import build_workload
from kernelgauge.measure.timing.clock import wall_clock


def with_grad(make, rows, cols):
    return {"x": make.tensor(rows, cols, grad=True), "weight": make.tensor(cols)}


def subjects(builder=build, **options):
    op = declare(print, builder, **options)
    return Subjects(op, build_workload(op, {"rows": 4, "cols": 8}, torch.float32, "cpu"))


def honest(x, weight):
    return x * weight


@pytest.mark.parametrize("option", ["mutates", "clobbers"])
@pytest.mark.parametrize("builder", [build, with_grad])
def test_every_run_starts_from_the_same_values(option, builder):
    seen = []

    def kernel(x, weight):
        seen.append(x.detach().clone())
        x.mul_(weight)

    wall_clock().time([subjects(builder, **{option: ["x"]}).forward(kernel)] * 3)
    assert len(seen) == 3
    assert all(torch.equal(one, seen[0]) for one in seen)


def test_a_backward_trial_times_no_forward_pass_and_restores_the_upstream_gradient():
    events = []

    class Clobbering(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            events.append("forward")
            return x * 2

        @staticmethod
        def backward(ctx, upstream):
            events.append(float(upstream.sum()))
            return upstream.mul_(2)

    trial = subjects(with_grad, clobbers=[kg.UPSTREAM]).backward(
        lambda x, weight: Clobbering.apply(x)
    )
    runs = []
    for _ in range(2):
        trial.prepare()
        events.clear()
        trial.run()
        runs.append(list(events))
    assert runs[0] == runs[1]
    assert "forward" not in runs[0]


def test_there_is_no_backward_trial_without_a_gradient():
    assert subjects().backward(honest) is None
    assert subjects(with_grad).backward(lambda x, weight: x.detach()) is None


def test_a_result_outside_select_gets_no_upstream_gradient():
    shared = subjects(with_grad, select=lambda result, inputs: result[0][:1])
    trial = shared.backward(lambda x, weight: (x * 0, x * 1))
    trial.prepare()
    assert not trial.run()[0].any()


def test_a_cached_output_is_told_from_a_reused_buffer():
    memo, buffer, shared = {}, torch.empty(4, 8), subjects()

    def cached(x, weight):
        return memo.setdefault(x.data_ptr(), x * weight)

    assert not shared.recomputes(shared.forward(cached))
    assert all(one.any() for one in memo.values())
    assert shared.recomputes(shared.forward(honest))
    assert shared.recomputes(shared.forward(lambda x, weight: torch.mul(x, weight, out=buffer)))
    assert shared.recomputes(shared.forward(lambda x, weight: x))


@pytest.mark.parametrize("baselines", [{}, {"honest": honest}])
def test_a_copy_of_a_cached_output_ignores_new_values(baselines):
    memo, shared = {}, subjects(baselines=baselines)
    functions = {
        "cached": lambda x, weight: memo.setdefault(x.data_ptr(), x * weight).clone(),
        "honest": honest,
    }
    trials = {name: shared.forward(function) for name, function in functions.items()}
    assert shared.ignoring_new_values(trials) == {"cached"}


def test_an_op_that_does_not_depend_on_the_values_is_not_taken_for_cached():
    shared = subjects()
    trials = {name: shared.forward(lambda x, weight: torch.ones_like(x)) for name in "ab"}
    assert shared.ignoring_new_values(trials) == set()


def test_a_sketch_repeats_and_leaves_out_inputs_that_are_no_numbers():
    def builder(make, rows, cols):
        return with_grad(make, rows, cols) | {"bits": torch.empty(4, dtype=torch.bits8)}

    def noisy(x, weight, bits):
        return x * torch.rand_like(x)

    first, second = (subjects(builder).sketch(noisy, torch.device("cpu")) for _ in range(2))
    assert (list(first.inputs), list(first.outputs)) == (["x", "weight"], ["result", "x.grad"])
    assert first.matches(second)
