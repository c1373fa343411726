"""Run one sample through the reference and the kernel, and check each of the kernel's calls."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelgauge.bridge import Fill
from kernelgauge.dispatch.tracing import without_recompile_limit
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import Unsupported, describe
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, without_addresses
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.bands import all_with
from kernelgauge.runner.trial.checks import run_checks
from kernelgauge.runner.trial.evidence import Evidence
from kernelgauge.runner.trial.expectation import Expectation
from kernelgauge.runner.trial.judgement import Effort, Judgement
from kernelgauge.runner.trial.kernel_run import KernelRun, at_step
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.records import CallRecord, Trial
from kernelgauge.runner.trial.repeats import Repeats, Values, difference, repeated, with_stray_read
from kernelgauge.runner.trial.strength import evidence_of
from kernelgauge.runner.trial.triage import required_rejection, triage


def key_of(op: Op, sample: Sample) -> str:
    return without_addresses(f"{op.name} {sample.case}")


@without_recompile_limit()
def run_trial(
    op: Op,
    sample: Sample,
    platform: Platform,
    *,
    effort: Effort = Effort.DIAGNOSED,
    so_far: Evidence | None = None,
    expects_launch: bool = False,
    calling: Callable[..., Any] | None = None,
) -> Trial:
    """Call this inside `platform.host(op)`.

    A search passes its evidence `so_far`, so that only what would add to that is worked out with
    care. With `expects_launch`, a case that launches no Triton kernel is a finding.
    `calling` takes the kernel's place in the call that is judged, though not in the exact run.
    """
    key = key_of(op, sample)
    trial, expectation, judgement = Trial(sample), None, None
    is_judged = required_rejection(op, sample.case.params) is None
    try:
        if op.reference is not None and is_judged:
            expectation = Expectation(op, sample, platform.device)
            trial = _with_reference(trial, expectation)
            judgement = Judgement(op, expectation, platform, key, effort, so_far)
        if fatal := without_calling(op, trial, key):
            return fatal
        called = replace(op, kernel=calling) if calling else op
        repeats = Repeats(called, expectation.sample if expectation else sample, platform, key)
        judge = partial(_judged, op, platform, trial, judgement, expects_launch, is_judged)
        first = judge(kernel := repeats.run(all_with(Fill.NAN)))
        if kernel.must_repeat:
            first = judge(kernel := repeats.run(all_with(Fill.NAN)))
        is_emulated = first.launches and not platform.is_hardware
        if is_emulated or first.error or first.unchecked or not is_judged or sample.case.guarantee:
            return first
        if not triage(op, first).new:
            return repeated(op, first, repeats, judge)
        if effort is not Effort.DIAGNOSED:
            return first
        return with_stray_read(first, repeats.stray_read(kernel.bands.names, (Fill.ZERO, Fill.NAN)))
    except Unsupported as error:
        return replace(trial, unchecked=str(error))
    except torch.OutOfMemoryError as error:
        return replace(trial, unchecked=f"out of memory: {describe(error)}")


def _judged(
    op: Op,
    platform: Platform,
    trial: Trial,
    judgement: Judgement | None,
    expects_launch: bool,
    is_judged: bool,
    kernel: KernelRun,
    passed: Values = (),
) -> Trial:
    """Outputs with the bits of those that have `passed` need no check."""
    with kernel.recording():
        for step, outputs in kernel.calls():
            if not is_judged:
                continue
            if passed[step - 1 :] and not difference(passed[step - 1 :], [outputs.values]):
                trial = replace(trial, values=(*trial.values, passed[step - 1]))
                continue
            record = CallRecord(
                op=op,
                sample=kernel.sample,
                step=step,
                outputs=outputs,
                earlier=kernel.earlier,
                judgement=judgement,
                launches=tuple(kernel.launches),
                forward_launches=kernel.forward_launches,
                expects_launch=expects_launch,
            )
            with platform.host(op):  # launches of the reference are not the kernel's
                trial = _with_checks(trial, record)
            if triage(op, trial).new:  # later steps would only repeat it
                break
    if judgement:
        trial = replace(trial, notes=(*trial.notes, *judgement.notes))
    return kernel.completing(trial)


def _with_reference(trial: Trial, expectation: Expectation) -> Trial:
    oracle = expectation.oracle
    notes = tuple(
        f"{name} has no float64 form, so the oracle ran it in the reference's own precision"
        for name in sorted(oracle.not_widened)
    )
    return replace(
        trial,
        operators=oracle.operators,
        elements=oracle.elements,
        products=oracle.products // len(expectation.exact),
        notes=notes,
    )


def without_calling(op: Op, trial: Trial, key: str) -> Trial | None:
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
        values=(*trial.values, record.outputs.values),
        mismatches=mismatches,
        comparisons=record.comparisons,
        empty=trial.empty or record.is_empty,
        evidence=trial.evidence | evidence_of(record, trial.evidence),
    )
