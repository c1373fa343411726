"""Trials at an op's `workloads`, which have no tensors: the dry run, and compiling for GPUs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from kernelgauge import analyze
from kernelgauge.analyze.plan import DryRunPlan
from kernelgauge.analyze.resources import fit_target
from kernelgauge.bridge.triton.child import COMPILE_LIMIT_S
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op, Workload
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.records import Trial


def trial_at(case: Case, findings: Iterable[Finding], unchecked: str | None = None) -> Trial:
    """For what was found without judging a sample, so that it is triaged like all else."""
    return Trial(Sample(case, []), tuple(findings), unchecked)


def workload_cases(op: Op, dtype: torch.dtype, *, dry: bool = True) -> Iterator[Case]:
    """A workload in a dtype that the op does not declare goes with its first."""
    for workload in (*op.workloads, *(op.dry_runs if dry else ())):
        for own in workload.dtypes:
            if dtype == (own if own in op.dtypes else op.dtypes[0]):
                yield Case(workload.params, own)


def dry_run(op: Op, case: Case, gpu: str) -> Trial:
    alone = replace(op, workloads=(Workload(case.params, (case.dtype,)),))
    findings, unchecked = analyze.check_workloads(alone, (case.dtype,), gpu=gpu)
    return trial_at(case, findings, "; ".join(unchecked) or None)


def compile_for(op: Op, case: Case, arch: str) -> Trial:
    plan = DryRunPlan(op, case.params, case.dtype)
    fit = fit_target(plan, arch, lambda _: isolation.expect_silence(COMPILE_LIMIT_S))
    return trial_at(case, fit.findings, fit.unchecked)
