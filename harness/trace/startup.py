"""What each Python process of a traced command runs before its own code. It imports no torch."""

import atexit
import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelgauge.model.errors import UsageError
from kernelgauge.trace.journal import Journal
from kernelgauge.trace.plan import TracedOp, TracePlan
from kernelgauge.workers.command.functions import Named
from kernelgauge.workers.command.hooks import after_torch, stand_in_for

if TYPE_CHECKING:
    from kernelgauge.trace.calls import CallTracer
    from kernelgauge.trace.run_mode import RunWatcher

_COMPILED = "torch.compile has put it into a graph. Set TORCH_COMPILE_DISABLE=1"


class _CallableStandIn:
    """Stands in for a callable object, such as a custom op, whose methods must stay at hand."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = original, call

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class TracedProcess:
    def __init__(self, plan: TracePlan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._calls: CallTracer | None = None

    def enter_mode(self, stack: contextlib.ExitStack) -> None:
        watcher: RunWatcher
        if self._plan.ops:
            from kernelgauge.trace.calls import CallTracer

            watcher = self._calls = CallTracer(self._plan, self._journal)
        else:
            from kernelgauge.trace.launches import LaunchTracer

            watcher = LaunchTracer(self._plan, self._journal)
        try:
            stack.enter_context(watcher.entered(self._plan))
        except UsageError as error:
            self._journal.stop(error)
        stack.callback(watcher.at_exit)

    def stand_in(self, named: Named, function: Any) -> Any:
        op = next(op for op in self._plan.ops if op.kernel == named)
        try:
            named.require_function(function, "--kernel")
            if hasattr(function, "named_parameters"):
                kind = type(function).__name__
                raise UsageError(f"--kernel: {named} is a module, so name {kind}.forward")
        except UsageError as error:
            self._journal.stop(error)
        self._journal.watching(op.name)
        call = self._call_of(op, function)
        if inspect.isroutine(function):
            return functools.wraps(function)(call)
        return _CallableStandIn(function, call)

    def _call_of(self, op: TracedOp, function: Any) -> Callable[..., Any]:
        def note_compiled() -> bool:
            if self._plan.picks.includes_op(op.name):
                self._journal.unchecked(op.name, None, _COMPILED)
            return True

        # Dynamo calls such a function while it traces, and so makes the graph that it would have.
        vars(note_compiled)["_dynamo_marked_constant"] = True

        def call(*args: Any, **kwargs: Any) -> Any:
            import torch

            if (torch.compiler.is_compiling() and note_compiled()) or self._calls is None:
                return function(*args, **kwargs)
            return self._calls.call(op, function, args, kwargs)

        return call


def start(folder: Path, plan: TracePlan) -> None:
    journal = Journal(folder)
    journal.end_if_stopped()
    process, stack = TracedProcess(plan, journal), contextlib.ExitStack()
    atexit.register(stack.close)  # It comes after all the script's own handlers.
    after_torch(lambda: process.enter_mode(stack))
    stand_in_for([op.kernel for op in plan.ops], process.stand_in)
