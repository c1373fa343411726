"""The dry run at each of an op's `workloads`, as trials that have no tensors."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from kernelgauge import analyze
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.op import Op, Workload
from kernelgauge.runner.trial.run import Platform, Trial


def check_workload(op: Op, case: Case, stage: Platform) -> Trial:
    alone = replace(op, workloads=(Workload(case.params, (case.dtype,)),))
    findings, unchecked = analyze.check_workloads(alone, (case.dtype,), gpu=stage.gpu)
    return Trial(Sample(case, []), list(findings), unchecked="; ".join(unchecked) or None)


def check_workloads(op: Op, dtype: torch.dtype, stage: Platform) -> Iterator[Trial]:
    for workload in op.workloads:
        for own in workload.dtypes:
            if dtype == (own if own in op.dtypes else op.dtypes[0]):
                yield check_workload(op, Case(workload.params, own), stage)
