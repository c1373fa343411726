"""Run a bundle against today's code."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final, NamedTuple

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import private_copy
from kernelgauge.generate.sizes import around
from kernelgauge.judge.evidence import Planted
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.numerics import distance
from kernelgauge.model.case import PLAIN, Case, Sample
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import SANITIZER, Kind, SourceLine
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.model.options import Size, holds
from kernelgauge.model.status import Failure, Status
from kernelgauge.repro.bundle import Bundle, read_bundle, sample_for
from kernelgauge.repro.calls.judging import hosting, judge_call
from kernelgauge.repro.calls.loading import stored_call
from kernelgauge.repro.codec import has_opaque, revive_params
from kernelgauge.repro.line_values import values_at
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

_NEARBY_S: Final = 20.0
_SAME_SHARE: Final = 0.1  # Two wrong values are the same within this share of the GPU's error.


class ReplayJob(NamedTuple):
    path: Path
    ref: OpRef | None  # A real call needs none, if its bundle names its code.
    platform: Platform
    line: SourceLine | None = None  # whose values to print
    nearby: bool = True  # also try the cases that differ in one thing


@dataclass(frozen=True)
class Replay:
    failures: Sequence[Failure] = ()
    known: Sequence[Failure] = ()
    unchecked: str | None = None
    remarks: Sequence[str] = ()
    nearby: Mapping[str, Sequence[str]] = field(default_factory=dict)  # "passes" and "fails"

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
    effort: Effort = Effort.DIAGNOSED,
    caught: Planted | None = None,
) -> Trial:
    expects_launch = bundle.finding.kind is Kind.FALLBACK
    return run_sample(
        op, sample, platform, effort=effort, caught=caught, expects_launch=expects_launch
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


def _neighbours(op: Op, case: Case, blocks: frozenset[int]) -> Iterator[tuple[str, Case]]:
    """Cases that differ in one thing."""
    plain = Case(case.params, case.dtype)
    for label, field_name in (
        ("a plain upstream gradient", "upstream"),
        ("nothing frozen", "frozen"),
        ("a gradient for every result", "unused"),
        ("a warm autotuner", "first_call"),
        ("no call before", "second_call"),
        ("no earlier call with the same autotune key", "tuned_by"),
        ("the first autotune config", "config"),
    ):
        yield label, replace(case, **{field_name: getattr(plain, field_name)})
    for label, change in (("contiguous inputs", "layout"), ("normal values", "values")):
        specs = tuple(replace(spec, **{change: getattr(PLAIN, change)}) for spec in case.specs)
        yield label, replace(case, specs=specs)
    for name, spec in op.params.items():
        now = case.params[name]
        if isinstance(spec, Size):
            marks = [1 << now.bit_length(), *(-(-now // block) * block for block in blocks)]
            others = sorted({*around(spec, [now]), *(n for n in marks if n in around(spec, [n]))})
        else:
            others = list(spec[:4]) if isinstance(spec, tuple) else []
        for value in others:
            yield f"{name}={value!r}", replace(case, params={**case.params, name: value})
    for dtype in op.dtypes:
        yield dtype_name(dtype), replace(case, dtype=dtype)


def _nearby(op: Op, bundle: Bundle, case: Case, platform: Platform) -> dict[str, list[str]]:
    verdicts: dict[str, list[str]] = {"passes": [], "fails": []}
    if has_opaque(dict(case.params)) or set(case.params) != set(op.params):
        return verdicts
    if case.guarantee and case.second_call:  # Buffers that the largest call grew are still large.
        return verdicts
    deadline = time.monotonic() + _NEARBY_S
    for label, other in _neighbours(op, case, bundle.blocks):
        if repr(other) == repr(case) or not holds(op.where, other.params):
            continue
        if (time.monotonic() > deadline or isolation.losses_to_avoid()) and not isolation.pending():
            break
        try:
            trial = _run(
                op, build_sample(op, other, platform.device), bundle, platform, Effort.SURE
            )
        except UsageError:
            continue
        if triage(op, trial).new:
            verdicts["fails"].append(label)
        elif not (trial.findings or trial.unchecked or trial.outputs.is_empty):
            verdicts["passes"].append(label)
    return verdicts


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


def _replay_call(job: ReplayJob, bundle: Bundle, from_a_gpu: bool) -> Replay:
    call = stored_call(bundle, job.path, load(job.ref) if job.ref else None)
    platform = job.platform.emulating(host_apart=False, exact_dot=from_a_gpu)
    verdict = judge_call(call, platform, output=bundle.finding.subject)
    trial, remarks = verdict.trial, []
    if job.line and not trial.kernel.crashed:
        with hosting(call, platform):
            remarks = values_at(call.op, trial.sample, platform, job.line)
    if bundle.seen and from_a_gpu:
        remarks.append(_compared_with_the_gpu(bundle, trial))
    sentences = [] if verdict.failure else [*verdict.unchecked, *out_of_reach(bundle, platform)]
    return Replay(
        [verdict.failure] if verdict.failure else [],
        [failure_of(trial, finding, rule.reason) for rule, finding in verdict.known.items()],
        "; ".join(sentences) or None,
        remarks,
    )


def _replay(job: ReplayJob, emit: pool.Emit) -> Replay:
    path, ref, platform, line, nearby = job
    bundle = read_bundle(path, platform.device)
    from_a_gpu = (bundle.device, platform.device.type) == ("cuda", "cpu")
    if bundle.call:
        return _replay_call(job, bundle, from_a_gpu)
    assert ref is not None
    op = load(ref)
    platform = platform.emulating(mirrors=platform.is_hardware)
    with platform.host(op):
        trial = rerun(op, bundle, platform.emulating(exact_dot=from_a_gpu))
        verdict = triage(op, trial)
        remarks = []
        if line and not trial.kernel.crashed:
            remarks = values_at(op, trial.sample, platform, line)
        if bundle.seen and from_a_gpu:
            remarks.append(_compared_with_the_gpu(bundle, trial))
        sentences = [] if verdict.new else left_open_by(op, bundle, trial, platform)
        unchecked = "; ".join(sentences) or None
        result = Replay(
            [failure_of(trial, finding) for finding in verdict.new],
            [failure_of(trial, finding, rule.reason) for rule, finding in verdict.known.items()],
            unchecked,
            remarks,
        )
        if not (nearby and verdict.new and bundle.sample.steps) or trial.kernel.crashed:
            return result
        emit(result)  # Send the verdict now, since a nearby case may crash this process.
        return replace(result, nearby=_nearby(op, bundle, trial.sample.case, platform))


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
    return Replay([Failure(outcome.finding, "")])


def debug(path: Path, ref: OpRef, platform: Platform) -> None:
    """Open pdb where the kernel raised, or else with the case's tensors in hand."""
    import pdb

    op, bundle = load(ref), read_bundle(path, platform.device)
    with platform.host(op):
        trial = rerun(op, bundle, platform)
        if (
            trial.kernel.error is not None
            and trial.findings
            and trial.findings[0].kind is Kind.EXCEPTION
        ):
            pdb.post_mortem(trial.kernel.error.__traceback__)
            return
        names: dict[str, object] = {"torch": torch, "kernel": op.kernel, "reference": op.reference}
        if trial.sample.steps:
            names["inputs"] = private_copy(trial.sample.steps[0])
            names["upstream"] = {name: grad for (_, name), grad in trial.sample.upstream.items()}
        if seen := next(iter(trial.outputs.mismatches.values()), bundle.seen):
            names |= {"actual": seen.actual, "expected": seen.expected, "allowed": seen.allowed}
        print(f"In scope: {', '.join(names)}. Try: debug kernel(**inputs)")
        pdb.run("pass", names)
