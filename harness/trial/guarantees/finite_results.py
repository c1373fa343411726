"""Finite inputs give no NaN, even where the reference gives one too."""

import contextlib
from dataclasses import replace
from typing import Final

import torch

from kernelgauge import bridge
from kernelgauge.generate import values
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.diagnosis.tracing import Diagnosis
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.outputs import numbers_of
from kernelgauge.judge.runs import NoExactRun
from kernelgauge.model.case import Case
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Finding, Kind, SourceLine
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.for_the_judge import runs_for
from kernelgauge.trial.guarantees.probe import Probe
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import key_of

BREACH: Final = "On finite inputs"


def vary(op: Op, case: Case, index: int) -> Case:
    """Every other case has blocks of zeros, since most NaNs are 0 / 0."""
    zeros = tuple(replace(spec, values=values.ZERO_BLOCKS) for spec in case.specs)
    return case if index % 2 else replace(case, specs=zeros)


def _origin(probe: Probe, name: str, lost: torch.Tensor) -> tuple[str, SourceLine | None]:
    key = key_of(probe.op, probe.sample)
    runs = ExactRuns(runs_for(probe.op, probe.platform, key), probe.sample)
    zeros = torch.zeros(lost.shape, dtype=torch.float64)
    comparison = Comparison(
        name, torch.float32, zeros.masked_fill(lost, torch.nan), zeros, zeros, lost * 2.0
    )
    with contextlib.suppress(NoExactRun, Unsupported, KernelFault):
        if (exact := numbers_of(runs.run(None).steps, 1, name, zeros)) is not None:
            comparison = Diagnosis(runs, 1, name, exact).of_non_finite(comparison)
    return comparison.diagnosis, comparison.source


def test(probe: Probe) -> Trial | None:
    if not probe.has_finite_inputs or probe.is_empty:
        return None
    for name, output in probe.plain.values.items():
        lost, unwritten = output.isnan(), bridge.unwritten(output)
        lost = lost if unwritten is None else lost & ~unwritten
        if lost.any():
            traces = probe.effort is not Effort.HASTY and not probe.platform.is_hardware
            diagnosis, source = _origin(probe, name, lost) if traces else ("", None)
            message = (
                f"{name} is NaN in {int(lost.sum()):,} of {lost.numel():,} elements. {diagnosis}"
            )
            return replace(
                probe.plain.trial,
                findings=(Finding(Kind.GUARANTEE, message.strip(), name, source),),
            )
    return probe.plain.trial
