"""Calls that judge nothing, made side by side to fill the compilers' caches for later ones."""

import contextlib
import itertools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch

from first_run.variants import EAGER
from kernelgauge import bridge
from kernelgauge.bench.subjects import Subjects
from kernelgauge.generate.build import build_sample, build_workload
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.op import Op, OpRef
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import device_lock, interrupts, pool
from kernelgauge.workers.modules import load

_SMALL_CASES: Final = 8  # as many as `bench` judges before it turns to a workload
_CARD: Final = torch.device("cuda")


def _call_at_workloads(op: Op, function: Callable[..., Any]) -> None:
    for workload in op.workloads:
        inputs = build_workload(op, workload.params, workload.dtypes[0], _CARD)
        subjects = Subjects(op, inputs, restores=False)
        call = subjects.backward(function) or subjects.forward(function)
        call.prepare()
        call.run()


def small_cases(op: Op) -> None:
    """From the last to the first, toward the check that takes them in order."""
    cases = itertools.islice(Schedule(op, op.workloads[0].dtypes[0], 0), _SMALL_CASES)
    for case in reversed(list(cases)):
        fresh_run(op, build_sample(op, case, _CARD), Platform(_CARD), draws_upstream=True)


def kernel_as_judged(op: Op) -> None:
    """A check compiles each config with its assertions, so timing cannot use the same binary."""
    pick, configs = 0, 1
    while pick < configs:
        with bridge.session(_CARD, tuning=bridge.Tuning(pick)) as session:
            _call_at_workloads(op, op.kernel)
        configs = max((len(launch.candidates) for launch in session.launches), default=1)
        pick += 1


def kernel_as_timed(op: Op) -> None:
    _call_at_workloads(op, op.kernel)


def baselines(op: Op) -> None:
    for name, function in op.baselines.items():
        if name != EAGER:
            _call_at_workloads(op, function)


@dataclass(frozen=True)
class CompileJob:
    ref: OpRef
    calls: Callable[[Op], None]


def _run(job: CompileJob, emit: pool.Emit) -> None:
    op = load(job.ref)
    with device_lock.shared(_CARD):
        job.calls(op)
        torch.cuda.synchronize()


def compile_now(jobs: Sequence[CompileJob], workers: int = 1) -> None:
    """This process must not have used CUDA. A failure here changes no verdict."""
    for job, lost in pool.run_jobs(_run, jobs, workers=workers, start=pool.Start.FORK):
        if lost is not None:
            what = job.calls.__name__.replace("_", " ")
            print(f"{job.ref.name}: compiling ahead stopped ({what}): {lost.message}", flush=True)


def _in_the_background(jobs: Sequence[CompileJob], workers: int) -> None:
    interrupts.end_silently()
    compile_now(jobs, workers)


@contextlib.contextmanager
def compiling_beside(ref: OpRef, cores: int) -> Iterator[None]:
    """Compile what `bench` will need, on the cores that the block leaves idle."""
    if cores == 1:
        yield
        compile_now([CompileJob(ref, kernel_as_timed)])
        return
    steps = (small_cases, kernel_as_judged, kernel_as_timed, baselines)
    arguments = [CompileJob(ref, calls) for calls in steps], cores - 1
    process = multiprocessing.get_context("fork").Process(target=_in_the_background, args=arguments)
    with interrupts.held():
        process.start()
    try:
        yield
        process.join()
    finally:
        process.kill()  # Its workers follow it.
        process.join()
