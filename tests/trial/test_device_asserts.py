"""A device assert that is not the kernel's ends as it would on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from card_jobs import (
    CARD,
    after_an_assert_in_an_extra_run,
    asserting_kernel,
    beyond_the_end,
    call_with_no_pool,
    cross_entropy,
    cross_entropy_op,
    double,
    in_a_worker,
    search_on_card,
    search_with_no_checks,
)
from checking import declare, kinds

import kernelgauge as kg
from kernelgauge.bridge.torch.dispatch.value_checks import raising_as_on_a_cpu
from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_tmp")]


def ones(*shape):
    return torch.ones(shape)


def at(*values):
    return torch.tensor(values)


# Each has a call, a value at the edge of what it accepts, and one just beyond.
OPERATORS = {
    "index": (lambda i: ones(3, 4)[:, at(i)], -4, -5),
    "index after a mask": (lambda i: ones(1, 2, 4)[at([True, False]), at(i)], 3, 4),
    "index_put": (lambda i: ones(3).index_put_((at(i),), ones(1)), 2, 3),
    "gather": (lambda i: ones(3).gather(0, at(i)), 0, -1),
    "scatter_add": (lambda i: ones(2, 3).scatter_add(-1, at([i]), ones(1, 1)), 2, 3),
    "index_select": (lambda i: torch.index_select(ones(3), dim=0, index=at(i)), 2, 3),
    "index_fill": (lambda i: ones(3).index_fill(0, at(i), 0), -3, -4),
    "take": (lambda i: ones(2, 3).take(at(i)), 5, 6),
    "embedding": (lambda i: F.embedding(at(i), ones(3, 2)), 2, 3),
    "cross_entropy": (lambda i: F.cross_entropy(ones(2, 3), at(-100, i)), 2, 3),
    "binary_cross_entropy": (lambda p: F.binary_cross_entropy(at(p), ones(1)), 1.0, 1.001),
    "its NaN": (lambda p: F.binary_cross_entropy(ones(2), at(0.5, p)), 0.0, torch.nan),
    "bernoulli": (lambda p: torch.bernoulli(at(p)), 1.0, 1.5),
    "bernoulli_": (lambda p: ones(1).bernoulli_(at(p)), 0.0, -0.5),
    "multinomial": (lambda p: torch.multinomial(at(2.0, p), 1), 0.0, -1.0),
    "its empty row": (lambda p: torch.multinomial(at([1.0], [p]), 1), 0.1, 0.0),
    "poisson": (lambda rate: torch.poisson(at(rate)), 0.0, -1.0),
    "repeat_interleave": (lambda n: ones(1).repeat_interleave(at(n), output_size=2), 2, 3),
    "masked_scatter": (lambda n: ones(2).masked_scatter(at(True), ones(n)), 2, 1),
    "_assert_async": (lambda value: torch._assert_async(at(value)), 1, 0),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_raises_on_a_card_where_it_does_on_a_cpu(name, device):
    call, accepted, refused = OPERATORS[name]
    with torch.device(device), raising_as_on_a_cpu(torch.device(device)):
        call(accepted)
        with pytest.raises((RuntimeError, IndexError)):
            call(refused)


def test_noise_trips_no_assert_in_the_users_own_process():
    inputs = build_sample(cross_entropy_op(), Case({"n": 1}, torch.float32), CARD).steps[0]
    with pytest.raises(AssertionError, match="wrong"):  # A failure takes many noisy runs.
        kg.assert_matches(lambda x, target: cross_entropy(x, target) * 2, cross_entropy, inputs)
    torch.cuda.synchronize()


def test_a_known_operator_costs_no_context_in_the_reference_or_a_property():
    result = search_on_card(declare(double, beyond_the_end, params={"n": kg.size(1, 8)}))
    assert result.error.startswith("the reference raised for n=")
    properties = [lambda _, out: beyond_the_end(out).isfinite()]
    op = declare(double, double, params={"n": kg.size(1, 8)}, properties=properties)
    assert kinds(search_on_card(op)) == ["property"]


def test_an_unknown_operator_costs_the_noisy_runs_one_worker():
    result, restarts = in_a_worker(search_with_no_checks, ("noise", True))
    assert (result.cases, result.failures, result.error, restarts) == (3, [], None, 1)


def test_with_no_noisy_runs_left_a_difference_is_unchecked():
    result, restarts = in_a_worker(search_with_no_checks, ("wrong in noise", False))
    assert (result.status, restarts) == ("unchecked", 3)
    assert "keep tripping a device assert" in result.unchecked[0]


@pytest.mark.parametrize("who", ["reference", "builder", "property"])
def test_an_assert_of_the_declarations_is_an_error_that_names_it(who):
    result, restarts = in_a_worker(search_with_no_checks, (who, True))
    assert f"{who} raised" in result.error and not result.failures and restarts == 1


def test_shrinking_skips_a_case_on_which_the_reference_asserts():
    result, restarts = in_a_worker(search_with_no_checks, ("shrinking", True))
    assert kinds(result) == ["mismatch"] and result.failures[0].case == "n=3" and restarts


def test_a_replay_that_ends_the_context_costs_only_the_undeclared_guarantee():
    result, restarts = in_a_worker(search_with_no_checks, ("probe", True))
    assert (result.status, result.workloads.judged, restarts) == ("passed", 1, 1)
    assert result.guarantees["cuda_graph"] is False


def test_with_no_pool_a_lost_context_is_blamed_on_no_later_call():
    (findings, unchecked), _ = in_a_worker(call_with_no_pool, after_an_assert_in_an_extra_run)
    assert not findings and "CUDA context unusable" in unchecked


def test_with_no_pool_the_kernels_own_assert_is_its_failure():
    message, _ = in_a_worker(call_with_no_pool, asserting_kernel)
    assert "the kernel failed an assertion" in message
