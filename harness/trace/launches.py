"""With no reference: watch every launch for NaN, infinity and the emulator's faults."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import torch

from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall, map_arguments
from kernelgauge.bridge.launch_mode import LaunchMode
from kernelgauge.bridge.modes.non_finite import Finiteness, NonFiniteSearch
from kernelgauge.bridge.modes.snapshots import LaunchSnapshot, unobserved
from kernelgauge.bridge.torch.autograd_thread import is_in_backward
from kernelgauge.model.errors import KernelFault, Unsupported, describe, finding_of
from kernelgauge.model.gpus import name_of
from kernelgauge.model.status import Failure
from kernelgauge.trace.aside import run_aside
from kernelgauge.trace.callers import ForwardCallers
from kernelgauge.trace.journal import Journal, WrongCall, bundle_prefix, rank
from kernelgauge.trace.plan import TracePlan
from kernelgauge.trace.run_mode import RunWatcher

_INDUCTORS_MODULES = "torch._inductor.runtime.compile_tasks."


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
        self._callers.note()
        snapshot, gaps, found = None, len(mode.gaps), []
        with journal.unchecked_on_error(name, number), unobserved():
            snapshot = LaunchSnapshot(call, compiled)
            with self._stopping_at_faults(mode, call, number, snapshot):
                found.append(self._search.before(mode, snapshot))
        with self._stopping_at_faults(mode, call, number, snapshot):
            yield
        found += [Finiteness(gap) for gap in mode.gaps[gaps:]]
        del mode.gaps[gaps:]
        if snapshot is not None and not is_timing:
            with journal.unchecked_on_error(name, number), unobserved():
                with self._stopping_at_faults(mode, call, number, snapshot):
                    found.append(self._search.after(mode, snapshot))
                self._conclude(name, number, found)

    def _conclude(self, name: str, number: int, found: list[Finiteness]) -> None:
        for gap in (each.gap for each in found if each.gap):
            raise Unsupported(gap)
        self._journal.judged(name)
        for given in (each.given for each in found if each.given):
            site = self._callers.site()
            where = ", ".join(filter(None, [site.module, *site.stack[-1:]]))
            sentence = (
                f"call {number} of {name} ({where}) is the first to pass on a NaN or an infinity "
                f"that no watched launch made: it was in {given} before"
            )
            self._journal.note("", "given", sentence)

    def failed(self, kernel: str, problem: KernelFault | Unsupported) -> None:
        """A fault comes here only if it arose before its launch began, or in one not picked."""
        if isinstance(problem, Unsupported):
            if self._plan.picks.includes_op(kernel):
                self._journal.unchecked(kernel, None, str(problem))
        elif self._plan.picks.includes_op(kernel):
            number = max(self._journal.calls_of(kernel), 1)
            self._stop(kernel, number, Failure(finding_of(problem), ""))

    def at_exit(self) -> None:
        """Report what went round the launches that were watched."""
        if self.mode.native and any(name.startswith(_INDUCTORS_MODULES) for name in sys.modules):
            reason = "on a GPU their launches are not seen. Set TORCH_COMPILE_DISABLE=1"
            self._journal.unchecked("the kernels of torch.compile", None, reason)
        for gap in self.mode.gaps:
            self._journal.unchecked("a part of the run", None, gap)
        if isinstance(fault := self.mode.problem, KernelFault):
            self._journal.unchecked("a part of the run", None, f"the fake GPU raised {fault}")

    @contextlib.contextmanager
    def _stopping_at_faults(
        self, mode: LaunchMode, call: KernelCall, number: int, snapshot: LaunchSnapshot | None
    ) -> Iterator[None]:
        try:
            yield
        except KernelFault as fault:
            failure = Failure(finding_of(fault), "")
            if snapshot is not None:
                failure = run_aside(lambda: self._saved(failure, mode, number, snapshot))
            if self._journal.calls_of(call.name) < number:
                self._journal.next_call(call.name)
            self._journal.judged(call.name)
            self._stop(call.name, number, failure)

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
            call = map_arguments(snapshot.restorer(), snapshot.call)
            grid = compiled.grid() if compiled else call.grid
            real = call_of_launch(call.function, grid, call.args, call.kwargs)
            real = replace(real, context=(f"call {number} of a traced run",))
            platform = Platform(torch.device("cpu"), name_of(mode.gpu))
            folder, prefix = self._plan.bundle_folder(), bundle_prefix()
            return save_finding(real, failure.finding, platform, folder, prefix=prefix)
        except Exception as error:  # The failure matters more than its bundle.
            reason = str(error) if isinstance(error, Unsupported) else describe(error)
            return replace(failure, circumstances=(f"no bundle was written: {reason}",))
