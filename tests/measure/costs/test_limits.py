"""Sizes are grown in dry runs until an op overflows, outgrows its grid, or cannot be followed."""

import os
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from checking import kinds, search

import kernelgauge as kg
from kernelgauge.check import wording
from kernelgauge.check.phases import stale
from kernelgauge.check.results import OpResult, to_json
from kernelgauge.measure.costs.limits.ladder import Ladder
from kernelgauge.measure.costs.limits.rung import trace_rung
from kernelgauge.measure.costs.limits.sizes import find_limits, sizes_of
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.model.errors import DeclarationError
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.replay import rerun
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.workloads.size_limits import size_limits

COLS = 4096
LAST = 2**31 // COLS  # the most rows that an int32 offset reaches


@triton.jit
def _double(x_ptr, out_ptr, cols, wide_from, WIDE: tl.constexpr, AXIS: tl.constexpr):
    row, col = tl.program_id(AXIS), tl.program_id(1 - AXIS) * 1024 + tl.arange(0, 1024)
    if WIDE or tl.num_programs(AXIS) >= wide_from:
        start = row.to(tl.int64) * cols
    else:
        start = (row * cols).to(tl.int64)
    tl.store(out_ptr + start + col, 2 * tl.load(x_ptr + start + col, col < cols), col < cols)


GUILTY_LINE = _double.fn.__code__.co_firstlineno + 6


def double(x, wide=False, axis=0, wide_from=2**30):
    x, tiles = x.contiguous(), triton.cdiv(x.shape[1], 1024)
    out = torch.empty_like(x)
    grid = (tiles, len(x)) if axis else (len(x), tiles)
    _double[grid](x, out, x.shape[1], wide_from, WIDE=wide, AXIS=axis)
    return out


def matrix(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


def declare(kernel, rows=LAST // 4, cols=COLS, builder=matrix, **options):
    options.setdefault("params", {"rows": kg.size(1, 4), "cols": [cols]})
    options.setdefault("workloads", [{"rows": rows}])
    options.setdefault("dtypes", ["float32"])
    return kg.op(kernel=kernel, reference=lambda x, **_: 2 * x, **options)(builder)


def limit_of(op, gpu="h100"):
    plan = DryRunPlan(op, op.workloads[0].params, torch.float32, gpu)
    [limit] = find_limits(plan, op.headroom)
    return limit


def ends(limit):
    return limit.kind, limit.holds_up_to, limit.stops_at


def findings_of(op, dtype=torch.float32):
    return [
        each for trial in size_limits(op, None, dtype, "h100").trials for each in trial.findings
    ]


def check(op, **settings):
    return search(op, examples=2, memory_cap=0, **settings)


@pytest.mark.parametrize("cols", [COLS, 14336])
def test_the_limit_of_an_int32_offset_is_exact(cols):
    limit = limit_of(declare(double, rows=1000, cols=cols))
    last = (2**31 - 1) // cols + 1
    assert ends(limit) == ("overflow", last, last + 1)
    assert limit.message == (
        f"holds up to rows={last:,}; beyond that, line {GUILTY_LINE} of test_limits.py overflows"
    )


def test_a_grid_limit_is_found_and_keeps_to_multiple_of():
    params = {"rows": kg.size(48, 96, multiple_of=48), "cols": [COLS]}
    limit = limit_of(declare(lambda x: double(x, True, axis=1), 4800, params=params))
    assert (*ends(limit), limit.is_exact) == ("grid_limit", 65520, 65568, True)


def test_no_limit_is_stated_beyond_the_cards_memory():
    assert limit_of(declare(lambda x: double(x, wide=True))).kind == "memory"

    def with_scratch(x):
        scratch = x.new_empty(3, *x.shape)
        return double(x) + 0 * scratch[0, 0, 0]

    assert limit_of(declare(with_scratch)).kind == "overflow"
    assert limit_of(declare(with_scratch), "rtx4090").kind == "memory"


@pytest.mark.parametrize(
    "switching",
    [
        lambda x, at: double(x, wide=len(x) >= at),
        lambda x, at: double(x, wide_from=at),
        lambda x, at: double(x) if len(x) < at else 2 * x,
    ],
    ids=["in the wrapper", "in the kernel", "to torch"],
)
def test_a_switch_to_safe_code_that_comes_too_late_is_found(switching):
    assert ends(limit_of(declare(lambda x: switching(x, LAST + 5)))) == ("overflow", LAST, LAST + 1)
    assert limit_of(declare(lambda x: switching(x, LAST + 1))).kind == "memory"


def refusing_above(most):
    def kernel(x):
        assert len(x) <= most, "too many rows"
        return double(x)

    return kernel


def test_a_refusal_is_no_fault_unless_it_comes_too_late():
    limit = limit_of(declare(refusing_above(LAST)))
    assert ends(limit) == ("refused", LAST, LAST + 1)
    assert "AssertionError (too many rows" in limit.message
    assert limit_of(declare(refusing_above(LAST + 1))).kind == "overflow"


def test_the_declaration_rules_sizes_out():
    capped = declare(double, where=lambda rows: rows <= 400_001)
    assert ends(limit_of(capped)) == ("refused", 400_001, None)
    rejecting = declare(double, rejects=[kg.rejects(ValueError, lambda rows: rows > LAST)])
    assert ends(limit_of(rejecting)) == ("refused", LAST, None)
    assert limit_of(declare(double, where=lambda rows: rows < 100)).kind == "overflow"


@triton.autotune([triton.Config({"ROWS": 64}), triton.Config({"ROWS": 2})], key=[])
@triton.jit
def _zero_rows(out_ptr, rows, ROWS: tl.constexpr):
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tl.store(out_ptr + row, 0.0, row < rows)


def test_the_tightest_autotune_config_sets_the_limit():
    def kernel(x):
        _zero_rows[lambda meta: (1, triton.cdiv(len(x), meta["ROWS"]))](x, len(x))
        return x

    assert ends(limit_of(declare(kernel, 1000))) == ("grid_limit", 131070, 131071)


def test_what_a_dry_run_cannot_follow_is_not_said_to_hold():
    def reading_values(x):
        return double(x * x.max().item() if len(x) > LAST // 2 else x, wide=True)

    limit = limit_of(declare(reading_values))
    assert ends(limit) == ("unknown", LAST // 2, None)
    assert "not known beyond that" in limit.message

    def builder(make, rows, cols):
        x = make.tensor(rows, cols)
        return {"x": x / x.max().item()}

    assert ends(limit_of(declare(double, builder=builder))) == ("unknown", None, None)


def test_a_crash_in_a_dry_run_leaves_the_limit_unknown():
    def crashing(x):
        return os._exit(1) if len(x) > LAST // 4 else double(x)

    [limit] = size_limits(declare(crashing), None, torch.float32, "h100").limits
    assert ends(limit) == ("unknown", None, None)


@pytest.mark.parametrize(("headroom", "status"), [(8, "unchecked"), (2, "passed")])
def test_a_limit_that_is_unknown_within_the_headroom_is_no_pass(headroom, status, in_tmp):
    def reading_values(x):
        return double(x * x.max().item() if len(x) > 32 else x, wide=True)

    result = search(declare(reading_values, 16, cols=4, headroom=headroom), examples=2)
    assert (result.status, result.unchecked) == (status, list(result.limits.unchecked))


def test_a_builder_cannot_fill_the_hosts_memory():
    def builder(make, rows, cols):
        bytearray(3 << 30 if rows > LAST // 4 else 0)
        return matrix(make, rows, cols)

    [limit] = size_limits(declare(double, builder=builder), None, torch.float32, "h100").limits
    assert (*ends(limit), "out of memory" in limit.reason) == ("unknown", LAST // 4, None, True)


def test_many_operators_end_the_growth_only_if_they_grow_with_the_size():
    def with_views(count):
        return lambda x: double([x[:] for _ in range(count(x))][-1])

    assert limit_of(declare(with_views(lambda x: 200), 4, headroom=1)).kind == "overflow"
    limit = limit_of(declare(with_views(len), 200, headroom=1))
    assert (limit.kind, "too long" in limit.reason) == ("unknown", True)


def test_a_listed_choice_is_grown_only_where_the_workload_goes_beyond_the_list():
    op = declare(double, params={"rows": [1, 7], "cols": [COLS, 64]})
    assert sizes_of(DryRunPlan(op, op.workloads[0].params, torch.float32)) == ["rows"]


@pytest.mark.parametrize(("headroom", "count"), [(1, 0), (4, 0), (4.5, 1)])
def test_a_limit_is_a_finding_only_within_the_headroom(headroom, count):
    assert len(findings_of(declare(double, headroom=headroom))) == count


@pytest.mark.parametrize("headroom", [0, 0.5, True, "8", None, float("inf"), float("nan")])
def test_headroom_is_a_factor(headroom):
    with pytest.raises(DeclarationError, match="`headroom` must be"):
        declare(double, headroom=headroom)


def test_a_dtype_of_the_same_width_is_grown_only_if_it_takes_another_path():
    def limits(kernel):
        op = declare(kernel, dtypes=["float16", "bfloat16"], headroom=1)
        return size_limits(op, None, torch.bfloat16, "h100", [torch.float16]).limits

    assert not limits(double)
    assert limits(lambda x: double(x, wide=x.dtype == torch.float16))[0].kind == "overflow"


@pytest.mark.parametrize(
    ("kind", "rows", "broken"),
    [("overflow", LAST // 4, double), ("grid_limit", 8192, lambda x: double(x, True, axis=1))],
)
def test_a_finding_has_a_bundle_that_passes_once_the_op_is_mended(kind, rows, broken, in_tmp):
    result = check(declare(broken, rows))
    assert kinds(result) == [kind]
    [failure], [limit] = result.failures, result.limits.found
    assert (failure.finding.source, failure.recipe) == (limit.source, "")
    bundle, platform = read_bundle(Path(failure.bundle)), Platform(torch.device("cpu"))
    assert rerun(declare(broken, rows), bundle, platform).findings[0].kind == kind
    for mended in (lambda x: double(x, wide=True), refusing_above(rows)):
        trial = rerun(declare(mended, rows), bundle, platform)
        assert (trial.findings, trial.unchecked) == ((), None)


def test_known_covers_a_limit_and_can_go_stale(in_tmp):
    known = [kg.known("int32", kind="overflow", when=lambda rows: rows > LAST)]
    result = check(declare(double, known=known))
    assert (kinds(result), len(result.known)) == ([], 1)
    mended = declare(lambda x: double(x, wide=True), known=known)
    [trial] = size_limits(mended, None, torch.float32, "h100").trials
    assert (trial.findings, stale.could_show(known[0], trial)) == ((), True)


def test_an_op_with_no_workloads_passes_and_states_its_limit(in_tmp):
    seen = []

    def remembering(x):
        seen.append(x.is_meta)
        return double(x)

    part = check(declare(remembering, workloads=[]))
    result = OpResult("double", "double", __file__, [part])
    assert (result.status, any(seen)) == ("passed", False)
    assert "limit      holds up to rows=524,288; beyond that, line" in wording.report(result)
    [limit] = to_json([result])["ops"][0]["limits"]
    assert (limit["size"], limit["start"], limit["holds_up_to"]) == ("rows", 4, LAST)


def test_a_host_loop_of_launches_counts_as_work():
    def relaunched(x):
        out = torch.empty_like(x)
        for _ in range(len(x)):
            _double[1, 1](x, out, 1, 2**30, WIDE=False, AXIS=0)
        return out

    op = declare(relaunched, rows=1)
    plan = DryRunPlan(op, op.workloads[0].params, torch.float32, "h100")
    ladder = Ladder(plan, "rows", trace_rung(plan))
    ladder.rung(101)
    assert ladder.work > 20
