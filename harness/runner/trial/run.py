"""Run one sample through the reference and the kernel, and check each of the kernel's calls."""

import re
from dataclasses import replace

import torch

from kernelgauge.call import mutated
from kernelgauge.judge.allowance import as_numbers
from kernelgauge.judge.compare import Comparison
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import (
    Unsupported,
    describe,
)
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.checks import properties, run_checks
from kernelgauge.runner.trial.evidence import PROPERTIES, Evidence
from kernelgauge.runner.trial.expectation import Expectation
from kernelgauge.runner.trial.kernel_run import KernelRun, at_step
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.records import CallRecord, Trial
from kernelgauge.runner.trial.triage import required_rejection, triage


def run_trial(
    op: Op,
    sample: Sample,
    platform: Platform,
    *,
    closest: float = 1.0,
    expects_launch: bool = False,
) -> Trial:
    """Call this inside `platform.host(op)`.

    A margin below `closest` is of no interest to the caller, and so is worked out roughly. With
    `expects_launch`, a case that launches no Triton kernel is a finding.
    """
    key = re.sub(r" at 0x[0-9a-f]+", "", f"{op.name} {sample.case}")
    trial, expectation = Trial(sample), None
    is_judged = required_rejection(op, sample.case.params) is None
    try:
        if op.reference is not None and is_judged:
            expectation = Expectation(op, sample, platform.device)
            trial = _with_reference(trial, expectation)
        if fatal := _without_calling(op, trial, key):
            return fatal
        kernel = KernelRun(op, expectation.sample if expectation else sample, platform, key)
        with kernel.recording():
            for step, outputs in kernel.calls():
                if not is_judged:
                    continue
                record = CallRecord(
                    op=op,
                    sample=kernel.sample,
                    step=step,
                    outputs=outputs,
                    earlier=kernel.earlier,
                    expectation=expectation,
                    launches=tuple(kernel.launches),
                    forward_launches=kernel.forward_launches,
                    expects_launch=expects_launch,
                    closest=max(closest, trial.evidence.margin),
                )
                with platform.host(op):  # launches of the reference are not the kernel's
                    trial = _with_checks(trial, record)
                if triage(op, trial).new:  # later steps would only repeat it
                    break
        return kernel.completing(trial)
    except Unsupported as error:
        return replace(trial, unchecked=str(error))
    except torch.OutOfMemoryError as error:
        return replace(trial, unchecked=f"out of memory: {describe(error)}")


def _with_reference(trial: Trial, expectation: Expectation) -> Trial:
    oracle = expectation.oracle
    notes = tuple(
        f"{name} has no float64 form, so the oracle ran it in the reference's own precision"
        for name in sorted(oracle.not_widened)
    )
    return replace(trial, operators=oracle.operators, elements=oracle.elements, notes=notes)


def _without_calling(op: Op, trial: Trial, key: str) -> Trial | None:
    """The trial of a case that cost an earlier worker its life, or is declared to do so."""
    if lost := isolation.loss_at(key):
        return replace(trial, findings=(lost.finding,), fatal=True)
    for lost in isolation.losses_to_avoid():
        assumed = replace(trial, findings=(lost.finding,), fatal=True)
        if triage(op, assumed).known:
            note = (
                f"after a known {lost.kind} had shown several times, the other cases that its "
                "kg.known covers were not run: a narrow `when` keeps those few"
            )
            return replace(assumed, notes=(note,))
    return None


def _with_checks(trial: Trial, record: CallRecord) -> Trial:
    findings, mismatches = list(trial.findings), dict(trial.mismatches)
    for finding in run_checks(record):
        findings.append(at_step(record.op, record.sample, finding, record.step))
        if finding.kind in (Kind.MISMATCH, Kind.GRADIENT) and finding.subject in record.comparisons:
            mismatches[findings[-1]] = record.comparisons[finding.subject]
    return replace(
        trial,
        findings=tuple(findings),
        mismatches=mismatches,
        empty=trial.empty or record.is_empty,
        evidence=trial.evidence | _evidence_of(record, trial.evidence),
    )


def _evidence_of(record: CallRecord, so_far: Evidence) -> Evidence:
    comparisons, before = record.comparisons, mutated(record.op, record.before)
    compared = set(comparisons)
    rejects_zeros = {
        name
        for name, comparison in comparisons.items()
        if name not in so_far.rejects_zeros and _rejects_zeros(comparison, before.get(name))
    }
    if record.op.properties and not record.is_empty:
        compared.add(PROPERTIES)
        if not (rejects_zeros or so_far.rejects_zeros) and properties.rejects_zeros(record):
            rejects_zeros.add(PROPERTIES)
    return Evidence(
        max((one.margin for one in comparisons.values() if one.margin <= 1), default=0.0),
        frozenset(record.outputs.values),
        frozenset(compared),
        frozenset(rejects_zeros),
        any(one.excused for one in comparisons.values()),
    )


def _rejects_zeros(comparison: Comparison, before: object) -> bool:
    """A mutated input, which was `before`, must also fail if it is left as it was."""
    if isinstance(before, torch.Tensor):
        unchanged = as_numbers(before.detach())
        if unchanged.shape == comparison.expected.shape and not comparison.would_reject(unchanged):
            return False
    return comparison.would_reject(0)
