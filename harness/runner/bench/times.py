"""The tasks of `bench` that read a clock: each takes one cell, in a worker."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.analyze.plan import DryRunPlan
from kernelgauge.analyze.trace import Tracer
from kernelgauge.call import BACKWARD, FORWARD
from kernelgauge.generate.build import build_workload
from kernelgauge.generate.copies import tensors
from kernelgauge.model.errors import Unsupported, describe, is_out_of_memory
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.reports.store.schema import KERNEL, Note
from kernelgauge.runner.bench.costs import dry_run_plan
from kernelgauge.runner.bench.findings import note_findings, note_known, triage_at
from kernelgauge.runner.bench.plan import INFO, UNCHECKED, Cell, Emit, Sampled
from kernelgauge.runner.bench.subjects import Subjects, subjects_of
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.kernel_run import finding_of_error
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.timing.clock import TimedCall, host_clock, wall_clock
from kernelgauge.timing.compiled import NO_GRAPH, compiles_nothing
from kernelgauge.timing.cuda import CudaClock
from kernelgauge.timing.measure import CACHED_OUTPUT, Measured, measure_on_cpu, measure_on_device
from kernelgauge.timing.rivals import measure_without_failing_rivals
from kernelgauge.timing.stopping import Rule

THROUGH_DRY_RUN = "includes the dry run's own work, as the wrapper needs values"

# A workload sized for a GPU can take a CPU minutes a call, and each series takes dozens of calls.
_LONGEST_CPU_CALL_S = 5.0
_BEAT_EVERY_S = 2.0

Measure = Callable[[Mapping[str, TimedCall]], dict[str, Measured]]


def _for_host(rule: Rule) -> Rule:
    """Only a gross change of host time counts, so a rough median will do."""
    return replace(
        rule, warm_at_least_s=0, warm_at_most_s=0.02, precision=0.02, sample_at_most_s=0.05,
        max_samples=50, slow_call_s=0.02,
    )  # fmt: skip


def time_host(op: Op, cell: Cell, rule: Rule, emit: Emit) -> None:
    """Time the Python path of a Triton op, on tensors with no data and launches that do nothing."""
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
        return {phase: replace(one, flags=(THROUGH_DRY_RUN,)) for phase, one in found.items()}

    plan = dry_run_plan(op, cell)
    with Tracer(plan).dry_run() as built:
        inputs = built.inputs
    try:
        with bridge.stubbed(plan.gpu):
            measured = measure(inputs)
    except (RuntimeError, IndexError, TypeError, Unsupported):  # values, or real beside meta
        measured = plan.guessing(measure_in_dry_run)
    for phase, one in measured.items():
        emit(Sampled(cell, phase, KERNEL, clock.name, one))


def time_wall(op: Op, cell: Cell, names: Sequence[str], rule: Rule, emit: Emit) -> None:
    """Time an op that launches no Triton kernel, and so runs natively on the CPU."""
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
        _time_passes(op, cell, names, subjects, (clock.name, try_out, measure), emit)


@functools.cache
def cuda_clock() -> CudaClock:
    return CudaClock()


def time_device(
    op: Op, cell: Cell, names: Sequence[str], rule: Rule, emit: Emit, card: str
) -> None:
    if (clock := cuda_clock()).card != card:
        raise Unsupported(f"its card is a {clock.card}, and this run's times are from a {card}")
    subjects = _subjects(op, cell, "cuda", emit)
    measure = functools.partial(
        measure_on_device, device=clock, rule=rule, recomputes=subjects.recomputes
    )
    timer = (clock.name, lambda trial: clock.time([trial] * 2), measure)
    _time_passes(op, cell, names, subjects, timer, emit)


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
            if any(one.is_cuda for one in tensors(subjects.passes.inputs).values()):
                Platform(torch.device("cuda")).context_lost(error)
            if name != KERNEL:
                emit(_not_timed(cell, name, phase, error))
            elif known := triage_at(op, cell, [finding_of_error(error)]).known:
                note_known(cell, known, emit)
            else:
                raise
            return False


def _time_passes(
    op: Op,
    cell: Cell,
    names: Sequence[str],
    subjects: Subjects,
    timer: tuple[str, Callable[[TimedCall], object], Measure],
    emit: Emit,
) -> None:
    """`timer` is the clock's name, what compiles and vets a trial, and what measures them."""
    clock, try_out, measure = timer
    trials: dict[str, dict[str, TimedCall]] = {FORWARD: {}, BACKWARD: {}}
    for name in names:
        if not _try_subject(op, cell, name, subjects, try_out, trials, emit) and name == KERNEL:
            return None

    measured = {}
    for phase, ready in trials.items():
        measured[phase], failed = measure_without_failing_rivals(ready, KERNEL, measure)
        for name, error in failed.items():
            if clock == CudaClock.name and torch.cuda.is_initialized():
                Platform(torch.device("cuda")).context_lost(error)
            emit(_not_timed(cell, name, phase, error))
            del ready[name]
    eager: set[str] = set()
    try:
        eager = {name for name, one in trials[FORWARD].items() if compiles_nothing(one)}
        cached = {name for name, one in trials[FORWARD].items() if not subjects.recomputes(one)}
        cached |= subjects.ignoring_new_values(trials[FORWARD])
    except Exception as error:
        why = "out of memory" if is_out_of_memory(error) else describe(error)
        emit(cell.note(UNCHECKED, f"a cached output was not ruled out: {why}", "cached"))
        cached = set()
    for phase, by_name in measured.items():
        for name, one in by_name.items():
            own = (*one.flags, *[NO_GRAPH] * (name in eager))
            own += (CACHED_OUTPUT,) if name in cached and phase == FORWARD else ()
            emit(Sampled(cell, phase, name, clock, replace(one, flags=own)))
