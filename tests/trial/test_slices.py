"""Workloads beyond the memory cap are judged in slices."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, kinds, search
from hypothesis import strategies as st
from locations import INPUTS

import kernelgauge as kg
from kernelgauge.check.search import Search
from kernelgauge.check.settings import CheckSettings
from kernelgauge.trial.workloads.slices import Slicer
from kernelgauge.workers import modules, pool, targets

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]

PARAMS = {"rows": kg.size(1, 8), "cols": kg.size(1, 64)}
LARGE = {"rows": 8192, "cols": 4096}


def matrix(make, rows, cols):
    return {"x": make.tensor(rows, cols, contiguous=True)}


def double(x):
    return x * 2


def checked(kernel, reference=double, builder=matrix, memory_cap=0.25, **options):
    op = declare(kernel, reference, builder, **{"params": PARAMS, "workloads": [LARGE], **options})
    return search(op, examples=3, memory_cap=memory_cap, probes=False)


@triton.jit
def _double(x_ptr, out_ptr, n, SLIPS: tl.constexpr, WIDE: tl.constexpr):
    first = tl.program_id(0)
    if WIDE:
        first = first.to(tl.int64)
    at = first * 4096 + tl.arange(0, 4096)
    x = tl.load(x_ptr + at, mask=at < n)
    if SLIPS:
        x = x * 1.5
    tl.store(out_ptr + at, x * 2, mask=at < n)


def launch(x, slips=False, wide=False):
    out = torch.empty_like(x)
    _double[(triton.cdiv(x.numel(), 4096),)](x, out, x.numel(), slips, wide)
    return out


def test_each_size_is_judged_at_the_workloads_value():
    [sliced] = checked(launch).workloads.sliced
    assert (sliced.slices, sliced.cuts) == (("rows=8192, cols=16", "rows=16, cols=4096"), ())


def test_code_that_takes_two_large_sizes_gets_a_slice_of_its_own():
    [failure] = checked(lambda x: launch(x, slips=min(x.shape) >= 256)).failures
    assert failure.case == "rows=256, cols=256"
    assert failure.circumstances == ("a slice of the workload rows=8192, cols=4096, float32",)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: launch(x, slips=x.numel() > 1 << 24),
        lambda x: launch(x) + 1 if x.numel() > 1 << 24 else launch(x),
        lambda x: launch(x) if x.numel() > 1 << 24 else x + x,
    ],
    ids=["a constexpr branch", "a torch operator", "a kernel"],
)
def test_code_that_no_slice_can_run_is_unchecked(kernel):
    result = checked(kernel)
    assert (result.status, result.workloads.judged) == ("unchecked", 0)
    assert "no slice within the memory cap of 0.25 GiB runs " in result.unchecked[0]


def test_wider_indices_are_left_to_the_dry_run():
    assert checked(lambda x: launch(x, wide=x.numel() > 1 << 24)).status == "passed"


def test_a_size_is_cut_only_as_the_cap_demands_and_the_pass_says_so():
    [sliced] = checked(launch, memory_cap=0.01, workloads=[{"cols": 1 << 24}]).workloads.sliced
    assert sliced.cuts == ("cols up to 32,768 of 16,777,216",)


@pytest.mark.parametrize(("cap", "reason"), [(0, "the memory cap is 0"), (1e-5, "no slice for")])
def test_a_cap_that_leaves_nothing_beyond_the_ranges_is_unchecked(cap, reason):
    params = {"rows": kg.size(1, 1), "cols": kg.size(1, 40)}
    result = checked(launch, memory_cap=cap, params=params, workloads=[{"cols": 4096}])
    assert result.status == "unchecked" and reason in result.unchecked[0]


def test_a_slice_that_the_op_refuses_is_tried_with_larger_other_sizes():
    def picky(x):
        assert x.shape[0] < 100 or x.shape[1] >= 100
        return launch(x)

    result = checked(picky)
    assert result.workloads.sliced[0].slices[0] == "rows=8192, cols=128", result


@pytest.mark.parametrize("cap", [0.25, 0.01])
def test_an_op_that_refuses_every_slice_of_a_size_is_not_passed(cap):
    def native(x):
        assert x.shape[1] <= 2048, "too wide"
        return torch.from_numpy(x.numpy() * 2)

    result = checked(native, memory_cap=cap)
    assert result.status == "unchecked" and "too wide" in result.unchecked[0]


def test_a_known_fault_of_small_sizes_excuses_no_slice():
    def kernel(x):
        return launch(x, slips=len(x) <= 16 or x.shape[1] == 4096)

    known = [kg.known("a reason", when=lambda rows: rows <= 16)]
    assert kinds(checked(kernel, known=known)) == ["mismatch"]


def test_a_dry_run_leaves_nothing_in_the_caches_that_a_slice_reads():
    @functools.cache
    def ones(cols):
        return torch.ones(cols, device="cuda")

    result = checked(lambda x: launch(x * ones(x.shape[1])), lambda x: x * ones(x.shape[1]) * 2)
    assert (result.failures, result.workloads.judged) == ([], 1), result


def test_a_builder_that_needs_values_is_sliced_by_trial():
    def builder(make, rows, cols):
        assert make.tensor(1).item() is not None
        return matrix(make, rows, cols)

    result = checked(lambda x: x * (2 + (len(x) == 8192)), builder=builder)
    assert kinds(result) == ["mismatch"]


def slices_of(params, workload, **options):
    builder = lambda make, **_: {}  # noqa: E731
    op = declare(double, double, builder, params=params, workloads=[workload], **options)
    slicer = Slicer(op, op.workloads[0].params)
    return [slicer.params(slicer.around(focus)[0]) for focus in slicer.focuses()]


def test_slices_keep_to_where_and_to_multiples():
    params = {"m": kg.size(1, 9), "n": kg.size(1, 9), "k": kg.size(24, 48, multiple_of=24)}
    found = slices_of(params, {"m": 500, "n": 500, "k": 4800}, where=lambda m, n: m == n)
    assert [tuple(each.values()) for each in found] == [(500, 500, 24)] * 2 + [(16, 16, 4800)]


def test_a_shape_and_an_unlisted_number_are_sizes_too():
    found = slices_of(
        {"shape": [(2, 64), (3, 128)], "k": [8, 32]}, {"shape": (999, 768), "k": 5000}
    )
    assert [tuple(each.values()) for each in found] == [
        ((999, 64), 16),
        ((16, 768), 16),
        ((16, 64), 5000),
    ]


def test_a_slice_keeps_within_what_a_strategy_gives():
    params = {"m": kg.size(1, 9), "n": st.integers(2, 4).map(lambda n: 32 * n)}
    found = slices_of(params, {"m": 500, "n": 4096})
    assert [tuple(each.values()) for each in found] == [(500, 64), (16, 4096)]


def test_with_a_card_the_dry_runs_take_a_new_process(in_tmp, monkeypatch):
    """CUDA does not survive a fork."""
    monkeypatch.setattr(pool.Start, "like_this_process", lambda: pool.Start.SERVER)
    cases = INPUTS / "uncompared.py"
    [ref] = targets.discover([f"{cases}::block_below_the_workload_broken"])
    settings = CheckSettings(examples=2, probes=False)
    result = Search(modules.load(ref), torch.bfloat16, settings, ref=ref).run()
    assert result.failures[0].case == "rows=16, cols=4096"


def test_a_kernel_that_runs_out_of_memory_at_its_workload_is_not_passed_on_slices():
    def hungry(x):
        return x + x + torch.zeros(1 << 50 if x.numel() > 4096 else 1)[0]

    result = checked(hungry, workloads=[{"rows": 128, "cols": 64}])
    assert result.status == "unchecked" and "out of memory" in result.unchecked[0]


def test_a_state_that_starts_as_zeros_is_judged_in_a_second_step():
    def builder(make, rows, cols):
        return {"total": torch.zeros(rows, cols), **matrix(make, rows, cols)}

    def forgetful(total, x):
        total[:, 2048:] = 0
        total += x

    result = checked(forgetful, lambda total, x: total.add_(x), builder, mutates=["total"], steps=5)
    assert [failure.finding.step for failure in result.failures] == [2]
