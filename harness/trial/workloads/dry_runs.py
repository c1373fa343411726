"""Trials at an op's `workloads`, which have no tensors: the dry run, and compiling for GPUs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from kernelgauge.bridge.triton.child import COMPILE_LIMIT_S
from kernelgauge.measure import costs as analyze
from kernelgauge.measure.costs.limits.ladder import is_allowed
from kernelgauge.measure.costs.limits.rung import trace_rung
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.resources import fit_target
from kernelgauge.measure.costs.workloads import check_plan
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, Workload, format_params
from kernelgauge.trial.records import Trial
from kernelgauge.workers import isolation


def trial_at(case: Case, findings: Iterable[Finding], unchecked: str | None = None) -> Trial:
    """Wrap findings that came from no sample in a trial, so that they are triaged like others."""
    return Trial(Sample(case, []), tuple(findings), unchecked)


def workload_cases(op: Op, dtype: torch.dtype, *, dry: bool = True) -> Iterator[Case]:
    """The workloads of `dtype`. One in a dtype that the op does not declare goes with its first."""
    for workload in (*op.workloads, *(op.dry_runs if dry else ())):
        for own in workload.dtypes:
            if dtype == (own if own in op.dtypes else op.dtypes[0]):
                yield Case(workload.params, own)


def is_declared(op: Op, case: Case, *, dry: bool = True) -> bool:
    """Whether the case is one of the workloads, as opposed to one that was grown from them."""
    workloads = (*op.workloads, *(op.dry_runs if dry else ()))
    params = format_params(case.params)
    return any(
        format_params(each.params) == params and case.dtype in each.dtypes for each in workloads
    )


def dry_run(op: Op, case: Case, gpu: str) -> Trial:
    """A size that the op does not declare passes if the op refuses it."""
    if not is_declared(op, case):
        plan = DryRunPlan(op, case.params, case.dtype, gpu)
        if not is_allowed(plan):
            return trial_at(case, [])
        rung = trace_rung(plan)
        finding, unchecked = check_plan(plan) if rung.launches or not rung.refusal else (None, [])
        if finding is not None and not (rung.refusal and finding.kind is Kind.COMPILE):
            return trial_at(case, [finding])
        return trial_at(case, [], None if rung.refusal else "; ".join(unchecked) or None)
    alone = replace(op, workloads=(Workload(case.params, (case.dtype,)),))
    findings, unchecked = analyze.check_workloads(alone, (case.dtype,), gpu=gpu)
    return trial_at(case, findings, "; ".join(unchecked) or None)


def compile_for(op: Op, case: Case, arch: str) -> Trial:
    plan = DryRunPlan(op, case.params, case.dtype)
    fit = fit_target(plan, arch, lambda _: isolation.expect_silence(COMPILE_LIMIT_S))
    return trial_at(case, fit.findings, fit.unchecked)
