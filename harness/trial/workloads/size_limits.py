"""An op's size limits in one dtype. One that lies within the op's `headroom` is a finding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple

import torch

from kernelgauge.generate.schedule import Schedule
from kernelgauge.measure.costs.limits.rung import trace_rung
from kernelgauge.measure.costs.limits.sizes import find_limits, sizes_of
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.resources import fit_target
from kernelgauge.measure.costs.workloads import check_plan
from kernelgauge.model.case import Case
from kernelgauge.model.findings import Finding
from kernelgauge.model.gpus import GPUS
from kernelgauge.model.limits import FAULTY, LimitKind, SizeLimit
from kernelgauge.model.op import Op, OpRef
from kernelgauge.trial.records import Trial
from kernelgauge.trial.workloads.dry_runs import is_declared, trial_at, workload_cases
from kernelgauge.trial.workloads.own_process import last_answer
from kernelgauge.workers import isolation
from kernelgauge.workers.memory import capped, memory_budget

_MOST_HOST_BYTES: Final = 2 << 30


class _GrowthJob(NamedTuple):
    dtype: torch.dtype
    gpu: str
    earlier: tuple[torch.dtype, ...]


class _Grown(NamedTuple):
    """The limit of one size. It names its workload by position, since params may not pickle."""

    start: int
    limit: SizeLimit
    finding: Finding | None = None


@dataclass
class SizeLimits:
    limits: list[SizeLimit] = field(default_factory=list)
    # For each size, the dry run that failed within the headroom, or else the last that held there.
    trials: list[Trial] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # sizes not known to have their headroom


def size_limits(
    op: Op, ref: OpRef | None, dtype: torch.dtype, gpu: str, earlier: Sequence[torch.dtype] = ()
) -> SizeLimits:
    """A workload is left out if it makes the same launches in one of the `earlier` dtypes.

    The dry runs take a process of their own, so real cases may follow.
    """
    starts, found = _starts(op, dtype), SizeLimits()
    if not any(sizes_of(DryRunPlan(op, case.params, case.dtype)) for case in starts):
        return found
    answer = last_answer(_outcomes, op, ref, _GrowthJob(dtype, gpu, tuple(earlier)))
    if isinstance(answer, isolation.Lost):
        answer = _not_reached([DryRunPlan(op, case.params, case.dtype, gpu) for case in starts])
    for start, limit, finding in answer:
        found.limits.append(limit)
        case, top = starts[start], int(limit.start * op.headroom)
        is_owed = bool(op.workloads) and top > limit.start
        if is_owed and limit.kind is LimitKind.UNKNOWN and (limit.holds_up_to or 0) < top:
            found.unchecked.append(
                f"`headroom` is {op.headroom:g} times the workload's {limit.size}={limit.start:,}, "
                f"but dry runs could not check that far: {limit.message}"
            )
        value = limit.stops_at if finding else min(top, limit.holds_up_to or 0)
        if op.workloads and value and (finding or value > limit.start):
            grown = replace(case, params={**case.params, limit.size: value})
            found.trials.append(trial_at(grown, [finding] if finding else []))
    return found


def is_grown(op: Op, trial: Trial) -> bool:
    has_a_limit = any(finding.kind in FAULTY for finding in trial.findings)
    return has_a_limit and not trial.sample.steps and not is_declared(op, trial.sample.case)


def _starts(op: Op, dtype: torch.dtype) -> list[Case]:
    if op.workloads:
        return list(workload_cases(op, dtype, dry=False))
    return [Case(Schedule(op, dtype, 0).opening_params()[-1], dtype)]


def _not_reached(plans: Sequence[DryRunPlan]) -> list[_Grown]:
    reason = "the process of its dry runs crashed or stalled"
    return [
        _Grown(start, plan.limit(size, LimitKind.UNKNOWN, None, reason=reason))
        for start, plan in enumerate(plans)
        for size in sizes_of(plan)
    ]


def _outcomes(op: Op, question: _GrowthJob) -> Iterator[list[_Grown]]:
    """Yield the limits of all sizes after each one is found. The rest are unknown until then."""
    dtype, gpu, earlier = question
    plans = [DryRunPlan(op, case.params, case.dtype, gpu) for case in _starts(op, dtype)]
    outcomes = {(each.start, each.limit.size): each for each in _not_reached(plans)}
    for start, plan in enumerate(plans):
        if _is_covered(plan, earlier):
            outcomes = {key: each for key, each in outcomes.items() if each.start != start}
            continue
        for limit in _within_host_memory(find_limits(plan, op.headroom if op.workloads else 1)):
            outcomes[start, limit.size] = _judged(start, plan, limit)
            yield list(outcomes.values())
    yield list(outcomes.values())


def _within_host_memory(limits: Iterator[SizeLimit]) -> Iterator[SizeLimit]:
    """Cap the memory of each step, since a builder's host arrays are real even in a dry run."""
    while True:
        with capped(min(_MOST_HOST_BYTES, memory_budget()), torch.device("cpu")):
            limit = next(limits, None)
        if limit is None:
            return
        yield limit


def _is_covered(plan: DryRunPlan, earlier: Sequence[torch.dtype]) -> bool:
    """Between types of one width, a limit differs only if the op takes another path."""

    def launches(dtype: torch.dtype) -> list[Any]:
        rung = trace_rung(replace(plan, dtype=dtype))
        return [(launch.kernel.lines, launch.sizes) for launch in rung.launches]

    for dtype in earlier:
        twin = Case(plan.params, dtype)
        if dtype.itemsize == plan.dtype.itemsize and is_declared(plan.op, twin, dry=False):
            return launches(dtype) == launches(plan.dtype)
    return False


def _judged(start: int, plan: DryRunPlan, limit: SizeLimit) -> _Grown:
    op, value = plan.op, limit.stops_at or 0
    if (
        limit.kind not in FAULTY
        or not op.workloads
        or not limit.start < value <= limit.start * op.headroom
    ):
        return _Grown(start, limit)
    grown = replace(plan, params={**plan.params, limit.size: value})
    finding, _ = check_plan(grown)  # as `repro` will
    if finding is None or finding.kind not in FAULTY:
        reason = finding.message if finding else "two dry runs there disagree"
        return _Grown(start, replace(limit, kind=LimitKind.UNKNOWN, source=None, reason=reason))
    # The front end does not know of shared memory or registers, for want of which a GPU refuses.
    if fit_target(grown, GPUS[plan.gpu].arch, lambda _: None).problems:
        reason = "a kernel does not compile"
        return _Grown(start, replace(limit, kind=LimitKind.REFUSED, source=None, reason=reason))
    message = (
        f"{finding.message} (at {limit.size}={value:,} in {limit.dtype}: {value / limit.start:.2g} "
        f"times the workload's {limit.start:,}, and `headroom` is {op.headroom:g})"
    )
    return _Grown(start, limit, replace(finding, message=message))
