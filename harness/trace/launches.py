"""With no reference: watch every launch for NaN, infinity and the emulator's faults."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import torch

from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall, map_arguments
from kernelgauge.bridge.launch_mode import LaunchMode
from kernelgauge.bridge.modes.non_finite import NonFiniteSearch
from kernelgauge.bridge.modes.snapshots import LaunchSnapshot, unobserved
from kernelgauge.bridge.torch.autograd_thread import is_in_backward
from kernelgauge.model.errors import KernelFault, Unsupported, describe, finding_of
from kernelgauge.model.gpus import name_of
from kernelgauge.model.status import Failure
from kernelgauge.trace.aside import run_aside
from kernelgauge.trace.callers import ForwardCallers
from kernelgauge.trace.cuda_libraries import loaded_cuda_libraries
from kernelgauge.trace.journal import Journal, WrongCall, bundle_prefix, context_of, rank
from kernelgauge.trace.plan import TracePlan
from kernelgauge.trace.run_mode import RunWatcher

_INDUCTORS_MODULES = "torch._inductor.runtime.compile_tasks."


def _taken_gaps(mode: LaunchMode) -> list[str]:
    """The sentences on checks that had to be off, which the mode then forgets."""
    gaps, mode.gaps, mode.notes = [*mode.gaps, *mode.notes], [], []
    return gaps


class LaunchTracer(RunWatcher):
    reads_code = True

    def __init__(self, plan: TracePlan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._search, self._callers = NonFiniteSearch(), ForwardCallers()

    @contextlib.contextmanager
    def around(
        self, mode: LaunchMode, call: KernelCall, compiled: CompiledLaunch | None
    ) -> Iterator[None]:
        journal, name = self._journal, call.name
        # An autotuner's timing run belongs to the call that follows it.
        is_timing = mode.tuner.choice is not None and mode.tuner.choice.trial
        number = journal.calls_of(name) + 1 if is_timing else journal.next_call(name)
        if not self._plan.picks.includes(name, number):
            with super().around(mode, call, compiled):
                yield
            return
        if not is_in_backward():
            self._callers.note()
        snapshot, gaps = None, []
        try:
            try:
                with unobserved():
                    snapshot = LaunchSnapshot(call, compiled)
                    gaps.append(self._search.before(mode, snapshot).gap)
            except KernelFault:
                raise
            except Exception as error:
                journal.unchecked_for(name, number, error)
            yield
            gaps += _taken_gaps(mode)
            if snapshot is not None and not is_timing:
                self._conclude(mode, number, snapshot, gaps)
        except KernelFault as fault:
            self._stop_at(fault, mode, name, number, snapshot)

    def _conclude(
        self, mode: LaunchMode, number: int, snapshot: LaunchSnapshot, gaps: list[str]
    ) -> None:
        journal, name = self._journal, snapshot.call.name
        try:
            with unobserved():
                last = self._search.after(mode, snapshot)
        except KernelFault:
            raise
        except Exception as error:
            return journal.unchecked_for(name, number, error)
        if gap := next(filter(None, [*gaps, last.gap]), None):
            return journal.unchecked(name, number, gap)
        journal.judged(name)
        if last.given:
            site = self._callers.site()
            where = ", ".join(filter(None, [site.module, *site.stack[:1]]))
            sentence = (
                f"call {number} of {name} ({where}) is the first to pass on a NaN or an infinity "
                f"that no watched launch made: it was in {last.given} before"
            )
            journal.note("", "given", sentence)

    def failed(self, kernel: str, problem: KernelFault | Unsupported) -> None:
        """A fault comes here only if it arose before its launch began, or in one not picked."""
        if isinstance(problem, Unsupported):
            if self._plan.picks.includes_op(kernel):
                self._journal.unchecked(kernel, None, str(problem))
        elif self._plan.picks.includes_op(kernel):
            number = max(self._journal.calls_of(kernel), 1)
            self._stop(kernel, number, Failure(finding_of(problem), ""))

    def at_exit(self) -> None:
        if self.mode.native and any(name.startswith(_INDUCTORS_MODULES) for name in sys.modules):
            reason = "on a GPU their launches are not seen. Set TORCH_COMPILE_DISABLE=1"
            self._journal.unchecked("the kernels of torch.compile", None, reason)
        for library in loaded_cuda_libraries() if self.mode.native else ():
            reason = "on a GPU their launches are not seen. Name its ops with --kernel"
            self._journal.unchecked(f"the CUDA kernels of {library.name}", None, reason)
        for gap in _taken_gaps(self.mode):
            self._journal.unchecked("a part of the run", None, gap)
        if isinstance(fault := self.mode.problem, KernelFault):
            self._journal.unchecked("a part of the run", None, f"the fake GPU raised {fault}")

    def _stop_at(
        self,
        fault: KernelFault,
        mode: LaunchMode,
        name: str,
        number: int,
        snapshot: LaunchSnapshot | None,
    ) -> NoReturn:
        failure = Failure(finding_of(fault), "")
        if snapshot is not None:
            failure = run_aside(lambda: self._saved(failure, mode, number, snapshot))
        if self._journal.calls_of(name) < number:
            self._journal.next_call(name)
        self._journal.judged(name)
        self._stop(name, number, failure)

    def _stop(self, name: str, number: int, failure: Failure) -> NoReturn:
        site = self._callers.site()
        self._journal.stop(WrongCall(name, number, failure, site, is_in_backward(), rank()))

    def _saved(
        self, failure: Failure, mode: LaunchMode, number: int, snapshot: LaunchSnapshot
    ) -> Failure:
        """The bundle has the launch's tensors as they were before it."""
        from kernelgauge.repro.calls.real_call import call_of_launch
        from kernelgauge.repro.calls.saving import save_finding
        from kernelgauge.trial.platform import Platform

        compiled = snapshot.compiled
        try:
            if compiled is not None and compiled.code.makes_pointers:
                raise Unsupported("its addresses hold only in this process")
            with unobserved():
                call = map_arguments(snapshot.restorer(), snapshot.call)
            grid = compiled.grid() if compiled else call.grid
            real = call_of_launch(call.function, grid, call.args, call.kwargs)
            real = replace(real, context=(context_of(number),))
            platform = Platform(torch.device("cpu"), name_of(mode.gpu))
            folder, prefix = self._plan.bundle_folder(), bundle_prefix()
            return save_finding(real, failure.finding, platform, folder, prefix=prefix)
        except Exception as error:  # The failure matters more than its bundle.
            reason = str(error) if isinstance(error, Unsupported) else describe(error)
            return replace(failure, circumstances=(f"no bundle was written: {reason}",))
