"""Run a bundle or a dump against today's code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import torch

from kernelgauge.judge.evidence import Planted
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.numerics import distance
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import SANITIZER, Kind
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.status import Failure, Status
from kernelgauge.repro.bundle import Bundle, read_bundle, sample_for
from kernelgauge.repro.calls.judging import CallVerdict, judge_call
from kernelgauge.repro.calls.loading import lost_kernels, stored_call
from kernelgauge.repro.codec import revive_params
from kernelgauge.repro.dump_replay import DumpOptions, judge_dump
from kernelgauge.repro.inside.failing import FailingProgram, NothingToShow, failing_program
from kernelgauge.repro.inside.request import Look
from kernelgauge.repro.inside.runs import Inspection
from kernelgauge.repro.inside.table import save_tiles, table_of
from kernelgauge.repro.nearby import nearby_verdicts
from kernelgauge.repro.places import find_file
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.guarantees import run_sample
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.obligations import Claim, left_open
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.dry_runs import dry_run
from kernelgauge.workers import isolation, pool
from kernelgauge.workers.devices import require_device_name, resolve_device
from kernelgauge.workers.modules import load

_SAME_SHARE: Final = 0.1  # Two wrong values are the same within this share of the GPU's error.


class ReplayJob(NamedTuple):
    path: Path
    ref: OpRef | None  # A real call needs none, if its bundle names its code.
    platform: Platform
    look: Look | None = None  # what to print of the failing program
    nearby: bool = True  # also try the cases that differ in one thing
    dump: DumpOptions | None = None  # set if the file is a dump of inputs, and no bundle


@dataclass(frozen=True)
class Replay:
    failures: Sequence[Failure] = ()
    known: Sequence[Failure] = ()
    unchecked: str | None = None
    remarks: Sequence[str] = ()
    nearby: Mapping[str, Sequence[str]] = field(default_factory=dict)  # "passes" and "fails"
    ratios: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the wrong outputs
    inside: Sequence[str] = ()  # the lines of `--print`

    @property
    def status(self) -> Status:
        return Status.of(failed=self.failures, unchecked=self.unchecked, known=self.known)


def platforms_for(bundle: Bundle, device: str | None) -> list[Platform]:
    """Replay on the engine that found the failure, if it is available, and also on `device`."""
    require_device_name(device)
    devices = [resolve_device(device)] if bundle.device == "cuda" else ["cpu"]
    if device == "cuda" and bundle.device == "cpu":
        devices.append(resolve_device(device))
    return [Platform(torch.device(name), bundle.environment["gpu"]) for name in devices]


def find_source(bundle: Bundle, path: Path) -> Path:
    """The file that declares the bundle's op, on this machine. Nothing is imported to find it."""
    if found := find_file(bundle.file, bundle.relative_file, bundle.module, path):
        return found
    raise UsageError(
        f"op {bundle.op} was declared in {bundle.file}, which is not on this machine. "
        "Run this from the project's root, or name the file with --target FILE"
    )


def rerun(op: Op, bundle: Bundle, platform: Platform) -> Trial:
    """Call this inside `platform.host(op)`."""
    if not bundle.sample.steps:
        case = bundle.sample.case
        return dry_run(op, replace(case, params=revive_params(op, case.params)), platform.gpu)
    sample = sample_for(op, bundle, platform.device)
    trial = _run(op, sample, bundle, platform, caught=frozenset())
    case = sample.case
    is_first = not (case.second_call or case.tuned_by or case.guarantee)
    if is_first and sample.earlier and not triage(op, trial).new:
        second = replace(sample, case=replace(sample.case, second_call=True))
        again = _run(op, second, bundle, platform)
        return again if triage(op, again).new else trial
    return trial


def _run(
    op: Op,
    sample: Sample,
    bundle: Bundle,
    platform: Platform,
    caught: Planted | None = None,
) -> Trial:
    expects_launch = bundle.finding.kind is Kind.FALLBACK
    return run_sample(
        op, sample, platform, effort=Effort.DIAGNOSED, caught=caught, expects_launch=expects_launch
    )


def left_open_by(op: Op, bundle: Bundle, trial: Trial, platform: Platform) -> list[str]:
    """The obligations that a replay leaves open. It claims only that what was wrong is right."""
    ledger, case = Ledger(op), trial.sample.case
    claim = Claim(case.dtype, cases=False)
    if not bundle.sample.steps:
        ledger.add_dry_run(trial)
    elif guarantee := bundle.sample.case.guarantee:
        ledger.add_guarantee(trial)
        claim = replace(claim, guarantees=[guarantee])
    else:
        ledger.add_case(trial)
        claim = Claim(case.dtype, does_work=False, output=bundle.finding.subject)
    ledger.gaps += out_of_reach(bundle, platform)
    return left_open(claim, ledger)


def out_of_reach(bundle: Bundle, platform: Platform) -> list[str]:
    """Why a replay on `platform` may pass though the fault is still there."""
    if bundle.finding.needs_sanitizer:
        return [f"only {SANITIZER} shows this finding: run `kernelgauge check --sanitize`"]
    if bundle.needs_card and not platform.is_hardware:
        return ["a GPU found this fault, and the emulator may never show it"]
    return []


def _compared_with_the_gpu(bundle: Bundle, trial: Trial) -> str:
    """Whether the emulator shows what a GPU did, and so can be used to study it."""
    seen = bundle.seen
    assert seen is not None
    ours = trial.outputs.comparisons.get(seen.name)
    if ours is None or ours.actual.shape != seen.actual.shape:
        return f"The emulator gave no {seen.name} to compare with the GPU's."
    near = seen.allowed + _SAME_SHARE * distance(seen.actual, seen.expected).nan_to_num(0, 0)
    if (distance(ours.actual, seen.actual) <= near)[seen.wrong].all():
        return "The emulator gives the same wrong values as the GPU did."
    return "The emulator does not give the wrong values that the GPU gave."


@dataclass(frozen=True)
class Rerun:
    """A stored case that has been run, as far as a look inside needs it."""

    op: Op
    trial: Trial
    platform: Platform
    result: Replay

    def failing_program(self, look: Look) -> FailingProgram:
        """Raises NothingToShow."""
        trial = self.trial
        if trial.kernel.crashed:
            raise NothingToShow("the kernel takes its process down")
        finding = next(iter(triage(self.op, trial).new or trial.findings), None)
        seen = trial.outputs.mismatches.get(finding) if finding else None
        with self.platform.host(self.op):
            inspection = Inspection(self.op, trial.sample, self.platform)
            return failing_program(inspection, look, finding, seen)


def _outcome_of(verdict: CallVerdict, unchecked: Sequence[str], remarks: Sequence[str]) -> Replay:
    trial = verdict.trial
    return Replay(
        [verdict.failure] if verdict.failure else [],
        [failure_of(trial, finding, rule.reason) for rule, finding in verdict.known.items()],
        None if verdict.failure else "; ".join(unchecked) or None,
        remarks,
    )


def _rerun_call(job: ReplayJob, bundle: Bundle, platform: Platform) -> Rerun:
    call = stored_call(bundle, job.path, load(job.ref) if job.ref else None)
    platform = platform.emulating(host_apart=False)
    verdict = judge_call(call, platform, output=bundle.finding.subject)
    unchecked = [*verdict.unchecked, *out_of_reach(bundle, platform)]
    if not job.ref:
        unchecked += lost_kernels(bundle, verdict.trial)
    return Rerun(call.op, verdict.trial, platform, _outcome_of(verdict, unchecked, ()))


def _rerun_case(job: ReplayJob, bundle: Bundle, platform: Platform) -> Rerun:
    assert job.ref is not None
    op, platform = load(job.ref), platform.emulating(mirrors=platform.is_hardware)
    with platform.host(op):
        trial = rerun(op, bundle, platform)
        verdict = triage(op, trial)
        sentences = [] if verdict.new else left_open_by(op, bundle, trial, platform)
    result = Replay(
        [failure_of(trial, finding) for finding in verdict.new],
        [failure_of(trial, finding, rule.reason) for rule, finding in verdict.known.items()],
        "; ".join(sentences) or None,
    )
    return Rerun(op, trial, platform, result)


def rerun_bundle(job: ReplayJob, bundle: Bundle) -> Rerun:
    from_a_gpu = (bundle.device, job.platform.device.type) == ("cuda", "cpu")
    platform = job.platform.emulating(exact_dot=from_a_gpu)
    done = (_rerun_call if bundle.call else _rerun_case)(job, bundle, platform)
    if bundle.seen and from_a_gpu:
        remarks = [_compared_with_the_gpu(bundle, done.trial)]
        return replace(done, result=replace(done.result, remarks=remarks))
    return done


def rerun_dump(job: ReplayJob) -> Rerun:
    assert job.ref is not None
    assert job.dump is not None
    platform = job.platform.emulating(host_apart=False)
    judged = judge_dump(job.path, load(job.ref), platform, job.dump)
    op = judged.call.op
    if judged.verdict is None:
        blank = Trial(Sample(Case({}, judged.call.dtype), []))
        return Rerun(op, blank, platform, Replay(unchecked="; ".join(judged.unchecked)))
    result = _outcome_of(judged.verdict, judged.unchecked, judged.remarks)
    return Rerun(op, judged.verdict.trial, platform, result)


def _with_inside(done: Rerun, look: Look, *, has_real_data: bool) -> Replay:
    try:
        program = done.failing_program(look)
    except NothingToShow as reason:
        return replace(done.result, inside=[f"--print has nothing to show: {reason}"])
    lines = table_of(program)
    if look.tiles:
        warning = ". They hold your real data" if has_real_data else ""
        lines.append(save_tiles(program, look.tiles) + warning)
    return replace(done.result, inside=lines)


def _replay(job: ReplayJob, emit: pool.Emit) -> Replay:
    bundle = None if job.dump else read_bundle(job.path, job.platform.device)
    done = rerun_bundle(job, bundle) if bundle else rerun_dump(job)
    wrong = done.trial.outputs.mismatches.values()
    ratios = {seen.name: seen.ratio.float().cpu().numpy() for seen in wrong}
    done = replace(done, result=replace(done.result, ratios=ratios))
    if job.look:  # Nearby cases would push the table off the screen.
        return _with_inside(done, job.look, has_real_data=not bundle or bool(bundle.call))
    result, trial = done.result, done.trial
    has_neighbours = bundle and not bundle.call and bundle.sample.steps
    if not (job.nearby and result.failures and bundle and has_neighbours) or trial.kernel.crashed:
        return result
    emit(result)  # Send the verdict now, since a nearby case may crash this process.
    platform = done.platform.emulating(exact_dot=False)
    with platform.host(done.op):
        return replace(result, nearby=nearby_verdicts(done.op, bundle, trial.sample.case, platform))


def replay(job: ReplayJob, timeout: float) -> Replay:
    """Replay in a worker, since today's kernel may crash or hang, whatever the finding was."""
    sent: list[object] = []
    outcome = pool.run_one(
        _replay,
        job,
        start=pool.Start.like_this_process(),
        stall_s=timeout,
        cards_of=lambda _: int(job.platform.is_hardware),
        on_progress=lambda _, message: sent.append(message),
    )
    if not isinstance(outcome, isolation.Lost):
        return outcome
    if verdicts := [message for message in sent if isinstance(message, Replay)]:
        return verdicts[0]
    if outcome.kind is Kind.EXCEPTION:
        raise UsageError(outcome.message)
    if outcome.out_of_memory:
        return Replay(unchecked=f"out of memory: {outcome.message}")
    if outcome.key is None:
        return Replay(unchecked=f"outside the kernel: {outcome.reason}")
    if job.dump and outcome.kind is Kind.HANG:  # At a real size, the kernel may only be slow.
        return Replay(unchecked=f"{outcome.message}. Raise --timeout, or lower --memory-cap")
    return Replay([Failure(outcome.finding, "")])
