"""The tasks of `bench` that read a clock: each takes one cell, in a worker."""

import contextlib
import functools
import gc
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.bench.approval import variants_of
from kernelgauge.bench.card import card_alone, cuda_clock
from kernelgauge.bench.confirm import LastCall, confirm
from kernelgauge.bench.costs import dry_run_plan
from kernelgauge.bench.findings import note_findings, note_known, triage_at
from kernelgauge.bench.plan import (
    INFO,
    UNCHECKED,
    BenchSettings,
    Cell,
    Emit,
    Sampled,
    Verified,
)
from kernelgauge.bench.subjects import Subjects, is_compared, subjects_of
from kernelgauge.call import BACKWARD, FORWARD
from kernelgauge.generate.build import build_workload
from kernelgauge.generate.copies import tensors
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.measure.timing.clock import TimedCall, host_clock, wall_clock
from kernelgauge.measure.timing.compiled import NO_GRAPH, compiles_nothing
from kernelgauge.measure.timing.cuda import CudaClock
from kernelgauge.measure.timing.measure import (
    CACHED_OUTPUT,
    Measured,
    measure_on_cpu,
    measure_on_device,
)
from kernelgauge.measure.timing.rivals import measure_without_failing_rivals
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.model.errors import Unsupported, describe, is_out_of_memory
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.reports.store.schema import KERNEL, Note
from kernelgauge.trial.calls.kernel_run import finding_of_error
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import isolation

THROUGH_DRY_RUN = "includes the dry run's own work, as the wrapper needs values"

# A workload sized for a GPU can take a CPU minutes a call, and each series takes dozens of calls.
_LONGEST_CPU_CALL_S = 5.0
_BEAT_EVERY_S = 2.0

Measure = Callable[[Mapping[str, TimedCall]], dict[str, Measured]]


@dataclass(frozen=True)
class _Timer:
    clock: str
    try_out: Callable[[TimedCall], object]  # compiles and vets a trial
    measure: Measure
    # This is called with each subject that was measured, and whether its backward pass was too.
    observe: Callable[[str, bool], None] = lambda subject, backward: None


def _for_host(rule: Rule) -> Rule:
    """Only a gross change of host time counts, so a rough median will do."""
    return replace(
        rule, warm_at_least_s=0, warm_at_most_s=0.02, precision=0.02, sample_at_most_s=0.05,
        max_samples=50, slow_call_s=0.02,
    )  # fmt: skip


def time_host(op: Op, cell: Cell, rule: Rule, emit: Emit) -> None:
    """Time the Python path of an op, on tensors with no data and launches that do nothing."""
    clock = host_clock()

    def measure(inputs: dict[str, Any]) -> dict[str, Measured]:
        subjects = Subjects(op, inputs, restores=False)
        trials = {FORWARD: subjects.forward(op.kernel), BACKWARD: subjects.backward(op.kernel)}
        ready = {phase: trial for phase, trial in trials.items() if trial is not None}
        clock.time(list(ready.values()))
        return measure_on_cpu(ready, clock, _for_host(rule))

    def measure_in_dry_run(plan: DryRunPlan) -> dict[str, Measured]:
        with Tracer(plan).dry_run() as passes:
            found = measure(passes.inputs)
        return {phase: replace(times, flags=(THROUGH_DRY_RUN,)) for phase, times in found.items()}

    plan = dry_run_plan(op, cell)
    with Tracer(plan).dry_run() as built:
        inputs = built.inputs
    try:
        with bridge.stubbed(plan.gpu):
            measured = measure(inputs)
    except (RuntimeError, IndexError, TypeError, Unsupported):  # it cannot run on meta tensors
        measured = plan.guessing(measure_in_dry_run)
    for phase, times in measured.items():
        emit(Sampled(cell, phase, KERNEL, clock.name, times))


def time_wall(op: Op, cell: Cell, names: Sequence[str], rule: Rule, emit: Emit) -> None:
    """Time an op that launches no kernel of its own, and so runs natively on the CPU."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # on a shared runner, threads mostly measure their neighbours
    clock = wall_clock()

    def try_out(trial: TimedCall) -> None:
        if min(clock.time([trial] * 2)) > _LONGEST_CPU_CALL_S:
            raise Unsupported(f"one call takes this CPU over {_LONGEST_CPU_CALL_S:g} s")

    with (
        contextlib.nullcontext()
        if op.devices == ("cpu",)
        else bridge.stubbed(op.default_gpu, "cpu")
    ):
        subjects = _subjects(op, cell, "cpu", emit)
        measure = functools.partial(measure_on_cpu, clock=clock, rule=rule)
        timer = _Timer(clock.name, try_out, measure)
        for sampled in _time_passes(op, cell, names, subjects, timer, emit):
            emit(sampled)


def time_device(op: Op, verdict: Verified, settings: BenchSettings, emit: Emit) -> None:
    """Autotuning is timing too, so the turn on the card begins before the first call."""
    with card_alone(emit) as turn:
        samples, observed = _time_on_the_card(op, verdict, settings, emit)
    gc.collect()  # The judge needs the memory of the inputs.
    void = set()
    for name, call in observed.items():
        if not confirm(op, verdict, name, call, settings, emit):
            if name == KERNEL:
                return
            void.add(name)
    for sampled in samples:
        if sampled.subject not in void:
            flags = (*sampled.measured.flags, *turn.flags)
            emit(replace(sampled, measured=replace(sampled.measured, flags=flags)))


def _time_on_the_card(
    op: Op, verdict: Verified, settings: BenchSettings, emit: Emit
) -> tuple[list[Sampled], dict[str, LastCall]]:
    clock, card = cuda_clock(), settings.card
    if clock.card != card:
        raise Unsupported(f"its card is a {clock.card}, and this run's times are from a {card}")
    device, subjects = torch.device("cuda"), _subjects(op, verdict.cell, "cuda", emit)
    observed = {}

    def observe(name: str, backward: bool) -> None:
        if name in verdict.approvals:
            with bridge.as_tuned(device) as session:
                call = subjects.sketch(subjects_of(op)[name], device, backward=backward)
            call = replace(call, variants=variants_of(session.launches))
            observed[name] = LastCall(call, session.picks)

    measure = functools.partial(
        measure_on_device, device=clock, rule=settings.rule, recomputes=subjects.recomputes
    )
    timer = _Timer(clock.name, lambda trial: clock.time([trial] * 2), measure, observe)
    return _time_passes(op, verdict.cell, verdict.subjects, subjects, timer, emit), observed


def _subjects(op: Op, cell: Cell, device: str, emit: Emit) -> Subjects:
    last = time.monotonic()

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > _BEAT_EVERY_S:
            emit("timing")
            last = time.monotonic()

    inputs = build_workload(op, op.workloads[cell.index].params, cell.dtype, device)
    return Subjects(op, inputs, beat=beat)


def _not_timed(cell: Cell, name: str, phase: str, error: BaseException) -> Note:
    why = "out of memory" if is_out_of_memory(error) else describe(error)
    return cell.note(INFO, f"{name} was not timed in the {phase} pass: {why}", name)


def _try_subject(
    op: Op,
    cell: Cell,
    name: str,
    subjects: Subjects,
    try_out: Callable[[TimedCall], object],
    trials: dict[str, dict[str, TimedCall]],
    emit: Emit,
) -> bool:
    """Run a subject's passes for the first time, and add those that work to `trials`."""
    key, function = f"{cell.key} {name}", subjects_of(op)[name]
    if lost := isolation.loss_at(key):
        if name != KERNEL:
            emit(cell.note(INFO, f"{name} was not timed: {lost.message}", name))
        elif lost.kind is Kind.HANG or lost.out_of_memory:
            raise Unsupported(lost.message)  # a workload may simply be too large for the machine
        else:
            note_findings(op, cell, [lost.finding], emit, prefix="not timed: ")
        return False
    with isolation.guard(key):
        try:
            for phase, make in ((FORWARD, subjects.forward), (BACKWARD, subjects.backward)):
                if (trial := make(function)) is not None:
                    try_out(trial)
                    trials[phase][name] = trial
            return True
        except Exception as error:
            if any(tensor.is_cuda for tensor in tensors(subjects.passes.inputs).values()):
                Platform(torch.device("cuda")).context_lost(error)
            if name != KERNEL:
                emit(_not_timed(cell, name, phase, error))
            elif known := triage_at(op, cell, [finding_of_error(error)]).known:
                note_known(cell, known, emit)
            else:
                raise
            return False


def _time_passes(
    op: Op, cell: Cell, names: Sequence[str], subjects: Subjects, timer: _Timer, emit: Emit
) -> list[Sampled]:
    trials: dict[str, dict[str, TimedCall]] = {FORWARD: {}, BACKWARD: {}}
    for name in names:
        runs = _try_subject(op, cell, name, subjects, timer.try_out, trials, emit)
        if not runs and name == KERNEL:
            return []

    def leave_out(name: str, phase: str, error: BaseException) -> None:
        if timer.clock == CudaClock.name:
            Platform(torch.device("cuda")).context_lost(error)
        emit(_not_timed(cell, name, phase, error))
        del trials[phase][name]

    measured = {}
    for phase, ready in trials.items():
        measured[phase], failed = measure_without_failing_rivals(ready, KERNEL, timer.measure)
        for name, error in failed.items():
            leave_out(name, phase, error)
    for name in names:
        phases = [phase for phase, ready in trials.items() if name in ready]
        try:
            if phases:
                timer.observe(name, BACKWARD in phases)
        except Exception as error:
            if name == KERNEL:
                raise
            for phase in phases:
                leave_out(name, phase, error)

    flags = _flags(cell, subjects, trials[FORWARD], emit)
    samples = []
    for phase, ready in trials.items():
        for name in ready:
            times = measured[phase][name]
            own = [flag for flag in flags[name] if phase == FORWARD or flag != CACHED_OUTPUT]
            times = replace(times, flags=(*times.flags, *own))
            samples.append(Sampled(cell, phase, name, timer.clock, times, is_compared(op, name)))
    return samples


def _flags(
    cell: Cell, subjects: Subjects, forward: Mapping[str, TimedCall], emit: Emit
) -> Mapping[str, list[str]]:
    """The reasons to doubt each subject's time. This changes the inputs, so it must run last."""
    flags = defaultdict(list)
    try:
        for name, trial in forward.items():
            if compiles_nothing(trial):
                flags[name].append(NO_GRAPH)
        cached = {name for name, trial in forward.items() if not subjects.recomputes(trial)}
        for name in cached | subjects.ignoring_new_values(forward):
            flags[name].append(CACHED_OUTPUT)
    except Exception as error:
        why = "out of memory" if is_out_of_memory(error) else describe(error)
        emit(cell.note(UNCHECKED, f"a cached output was not ruled out: {why}", "cached"))
    return flags
