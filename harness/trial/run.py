"""Run one sample through the reference and the kernel, and check each of the kernel's calls."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final

from kernelgauge.bridge import Fill
from kernelgauge.bridge.torch.dispatch.tracing import without_recompile_limit
from kernelgauge.judge.evidence import Evidence, Planted
from kernelgauge.judge.exact_runs import ON_A_GPU
from kernelgauge.judge.judgement import Effort, Judgement
from kernelgauge.judge.logic.derivatives import Derivatives
from kernelgauge.judge.outputs import Outputs
from kernelgauge.judge.runs import Expectation
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import NoMemory, leaves_unchecked
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, without_addresses
from kernelgauge.trial.calls.bands import all_with
from kernelgauge.trial.calls.emulated_twin import EmulatedTwin
from kernelgauge.trial.calls.for_the_judge import runs_for
from kernelgauge.trial.calls.kernel_run import KernelRun, at_step, unchecked_for
from kernelgauge.trial.calls.repeats import Repeats, Values, difference, repeated, with_stray_read
from kernelgauge.trial.checks import run_checks
from kernelgauge.trial.planting import evidence_of
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import (
    CallRecord,
    CheckedOutputs,
    KernelOutcome,
    ReferenceWork,
    SearchMemory,
    Trial,
)
from kernelgauge.trial.triage import past_known_faults, required_rejection, triage
from kernelgauge.workers import isolation

_SKIPS_COMPILED_CODE: Final = (
    "the exact run is of the function as it was written, so only the noise allowance and the test "
    "of bias judge the code that torch.compile generated"
)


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
    caught: Planted | None = None,
    expects_launch: bool = False,
    search_memory: SearchMemory | None = None,
    calling: Callable[..., Any] | None = None,
) -> Trial:
    """Call this inside `platform.host(op)`.

    - `so_far` is a search's evidence. Margins are measured with care only if they add to it.
    - `caught` has the planted errors that earlier trials have rejected, and this one plants the
      others. A trial that is to count toward a pass must be given it.
    - With `expects_launch`, a case that launches no Triton kernel is a finding.
    - A search passes the same `search_memory` to all of its trials.
    - `calling` takes the kernel's place in the call that is judged, but not in the exact run.
    """
    key, platform = key_of(op, sample), past_known_faults(op, sample.case.params, platform)
    trial, judgement = Trial(sample), None
    is_judged = required_rejection(op, sample.case.params) is None
    try:
        if op.reference is not None and is_judged:
            runs = runs_for(op, platform, key)
            expectation = runs.reference(sample)
            trial, sample = _with_reference(trial, expectation), expectation.sample
            emulated = None
            if platform.is_hardware:
                emulated = EmulatedTwin(op, expectation, platform, key, effort).comparison
            judgement = Judgement(op, expectation, runs, effort, so_far, emulated)
        if fatal := without_calling(op, trial, key):
            return fatal
        repeats = Repeats(replace(op, kernel=calling) if calling else op, sample, platform, key)
        memory = search_memory or SearchMemory()
        checker = _Checker(
            op, platform, key, trial, judgement, caught, expects_launch, memory, is_judged
        )
        # A guarantee changes how the kernel is called, so its test goes without guard bands.
        if sample.case.guarantee or not is_judged:
            return checker(repeats.run(None))
        return _with_bands(op, repeats, checker, effort)
    except Exception as error:
        if leaves_unchecked(error):
            return unchecked_for(trial, error)
        raise


@dataclass
class _Checker:
    """Makes the calls of a kernel run, and checks each."""

    op: Op
    platform: Platform
    key: str
    blank: Trial  # It holds only what the reference has shown.
    judgement: Judgement | None
    caught: Planted | None
    expects_launch: bool
    search_memory: SearchMemory
    is_judged: bool  # It is not if the kernel must reject the case.

    def __call__(self, kernel: KernelRun, passed: Values = ()) -> Trial:
        """`passed` has the outputs of an earlier run that passed. The same bits need no check."""
        op, trial = self.op, self.blank
        with kernel.recording():
            for step, outputs in kernel.calls():
                if not self.is_judged:
                    continue
                if step <= len(passed) and not difference(passed[step - 1 :], [outputs.values]):
                    values = (*trial.outputs.values, passed[step - 1])
                    trial = replace(trial, outputs=replace(trial.outputs, values=values))
                    continue
                with self.platform.host(op):  # launches of the reference are not the kernel's
                    record = self._record(kernel, step, outputs)
                    trial = _with_checks(trial, record, None if passed else self.caught)
                if triage(op, trial).new:  # later steps would only repeat it
                    break
        notes = _notes_of(self.judgement, self.platform) if self.judgement else ()
        warnings = self.judgement.warnings if self.judgement else ()
        checked = replace(
            trial.outputs, warnings=tuple(warnings), is_memory_checked=self._checks_memory(kernel)
        )
        return kernel.completing(replace(trial, notes=(*trial.notes, *notes), outputs=checked))

    def _record(self, kernel: KernelRun, step: int, outputs: Outputs) -> CallRecord:
        op, derivatives = self.op, None
        if op.reference is None and op.properties and step == 1 and outputs.gradients:
            derivatives = Derivatives(op, kernel.sample, runs_for(op, self.platform, self.key))
        for judge in filter(None, [self.judgement, derivatives]):
            if kernel.wrote_into_band:  # an exact run has no bands to take the write
                judge.no_exact_run = "its native code writes outside its tensors"
            elif not all(launch.allows_exact_run for launch in kernel.launches):
                judge.no_exact_run = ON_A_GPU
        return CallRecord(
            op=op,
            platform=self.platform,
            sample=kernel.sample,
            step=step,
            outputs=outputs,
            earlier=kernel.earlier,
            judgement=self.judgement,
            derivatives=derivatives,
            backward_ended=kernel.error is None,
            launches=tuple(kernel.launches),
            forward_launches=kernel.forward_launches,
            expects_launch=self.expects_launch,
            search_memory=self.search_memory,
        )

    def _checks_memory(self, kernel: KernelRun) -> bool:
        """Whether a stray access would have shown, in a guard band or in the emulator.

        The emulator does not see native code, and only an exact run can show that there is none.
        """
        if kernel.bands.cover_all:
            return True
        if self.judgement is None or self.judgement.may_run_native_code:
            return False
        return all(launch.bounds_checked for launch in kernel.launches)


def _with_bands(op: Op, repeats: Repeats, checker: _Checker, effort: Effort) -> Trial:
    """Judge a run with guard bands, and repeat it if the emulator has not seen all of it."""
    first = checker(kernel := repeats.run(all_with(Fill.NAN)))
    if isinstance(first.kernel.error, RuntimeError) and repeats.is_stopped_by_bands():
        return checker(repeats.run(None))
    if first.kernel.error or first.unchecked:
        return first
    # The emulator has looked for stray reads and races, if it ran all that computed the outputs.
    checked = [launch.bounds_checked and launch.races_checked for launch in first.kernel.launches]
    has_exact_run = checker.judgement is not None and checker.judgement.has_exact_run
    if checked and all(checked) and (has_exact_run or effort is Effort.HASTY):
        return first
    if not triage(op, first).new:
        return repeated(op, first, repeats, checker)
    if effort is not Effort.DIAGNOSED:
        return first
    return with_stray_read(first, repeats.stray_read(kernel.bands, (Fill.ZERO, Fill.NAN)))


def _notes_of(judgement: Judgement, platform: Platform) -> list[str]:
    """The judge's own notes, after one that says what the exact run has left out."""
    reason = judgement.no_exact_run
    if reason is None and judgement.skips_compiled_code:
        return [_SKIPS_COMPILED_CODE, *judgement.notes]
    is_left_to_emulator = platform.is_hardware and not platform.emulation.mirrors
    if reason is None or is_left_to_emulator:
        return judgement.notes
    note = f"no exact run, so the noise allowance and the test of bias decide: {reason}"
    return [note, *judgement.notes]


def _with_reference(trial: Trial, expectation: Expectation) -> Trial:
    oracle = expectation.oracle
    notes = tuple(
        f"{name} has no float64 form, so the oracle ran it in the reference's own precision"
        for name in sorted(oracle.not_widened)
    )
    products = oracle.products // len(expectation.in_float64)
    work = ReferenceWork(oracle.operators, oracle.elements, products)
    return replace(trial, reference=work, notes=notes)


def without_calling(op: Op, trial: Trial, key: str) -> Trial | None:
    """If this case crashed an earlier worker, or matches a known crash, that failure."""
    if lost := isolation.loss_at(key):
        if lost.out_of_memory:
            killed = NoMemory(f"out of memory: {lost.message}")
            return unchecked_for(replace(trial, kernel=KernelOutcome(called=True)), killed)
        return replace(trial, findings=(lost.finding,), kernel=KernelOutcome(crashed=True))
    if isolation.pending():  # an earlier worker has survived this case, on its way to a later one
        return None
    for lost in isolation.losses_to_avoid():
        crash = KernelOutcome(crashed=True, crash_is_assumed=True)
        assumed = replace(trial, findings=(lost.finding,), kernel=crash)
        if not lost.out_of_memory and triage(op, assumed).known:
            return assumed
    return None


def _with_checks(trial: Trial, record: CallRecord, caught: Planted | None) -> Trial:
    findings, mismatches = list(trial.findings), dict(trial.outputs.mismatches)
    for finding in run_checks(record):
        findings.append(at_step(record.op, record.sample, finding, record.step))
        if finding.kind in (Kind.MISMATCH, Kind.GRADIENT) and finding.subject in record.comparisons:
            mismatches[findings[-1]] = record.comparisons[finding.subject]
    trial = replace(trial, findings=tuple(findings))
    if caught is not None:  # a call that fails needs no planted error
        caught = None if triage(record.op, trial).new else caught | trial.outputs.evidence.caught
    outputs = CheckedOutputs(
        values=(*trial.outputs.values, record.outputs.values),
        is_empty=trial.outputs.is_empty or record.is_empty,
        comparisons=record.comparisons,
        mismatches=mismatches,
        evidence=trial.outputs.evidence | evidence_of(record, caught),
    )
    return replace(trial, outputs=outputs)
