"""With a reference: judge each call as it returns, and again when its gradients arrive."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.bridge.launch_mode import STACK
from kernelgauge.bridge.memory import storage_of
from kernelgauge.bridge.modes.snapshots import unobserved
from kernelgauge.bridge.modes.watched import WatchedOnGpu
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.generate.copies import tensors
from kernelgauge.model.errors import KernelFault, Unsupported, UsageError
from kernelgauge.model.status import Failure
from kernelgauge.trace import judging
from kernelgauge.trace.aside import is_aside, random_state, random_state_restored, run_aside
from kernelgauge.trace.callers import callers_here
from kernelgauge.trace.gradients import Gradients, GradientWatch, edges_of
from kernelgauge.trace.journal import Journal, WrongCall, context_of, rank
from kernelgauge.trace.judging import MadeCall
from kernelgauge.trace.kept_state import kept_state_restored
from kernelgauge.trace.plan import TracedOp, TracePlan
from kernelgauge.trace.run_mode import RunWatcher
from kernelgauge.trace.subjects import CallSubject


class _PickedCall:
    """One call that is judged: as it returns, and again after its backward pass."""

    def __init__(self, tracer: "CallTracer", op: str, number: int, made: MadeCall) -> None:
        self._tracer, self._op, self._number, self.made = tracer, op, number, made
        self._callers = callers_here()[0]

    def forward(self, real: Gradients) -> None:
        """The run may never come to the backward pass, so this one is judged alone."""

        def work() -> Failure | None:
            self.made = replace(self.made, call=judging.with_writes_declared(self.made.call, real))
            alone = replace(self.made, call=self.made.call.without_gradients())
            return judging.judge(alone, real, self._tracer.plan)

        self._decide(work, is_backward=False)

    def backward(self, upstream: Callable[[], Gradients], real: Gradients) -> None:
        def work() -> Failure | None:
            made = judging.with_upstream(self.made, upstream())
            # With `select`, the run's upstream gradients are not all those that the judge sends.
            return judging.judge(made, {} if made.call.op.select else real, self._tracer.plan)

        self._decide(work, is_backward=True)

    def _decide(self, work: Callable[[], Failure | None], *, is_backward: bool) -> None:
        journal, op, number = self._tracer.journal, self._op, self._number
        subject = f"{op}, in the backward pass," if is_backward else op
        with journal.unchecked_on_error(subject, number), self._tracer.lock:
            with kept_state_restored(self.made.call.declared.kernel):
                failure = run_aside(work)
            if not is_backward:
                journal.judged(op)
            if failure is not None:
                site = self._callers.site()
                journal.stop(WrongCall(op, number, failure, site, is_backward, rank()))


class CallTracer(RunWatcher):
    def __init__(self, plan: TracePlan, journal: Journal) -> None:
        self.plan, self.journal = plan, journal
        self._subjects: dict[str, CallSubject] = {}
        self._is_loading = False
        self._in_backward: list[GradientWatch] = []
        self.lock = threading.RLock()  # Launch modes are shared by all threads.

    @untraced
    def call(self, op: TracedOp, function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Make the user's call, and judge it if it is picked."""
        if is_aside():
            return function(*args, **kwargs)
        with self.lock:
            is_real = self.is_in_the_run() and not self._is_loading
            number = self.journal.next_call(op.name) if is_real else 0
        if not (number and self.plan.picks.includes(op.name, number)):
            return function(*args, **kwargs)
        picked = None
        with self.journal.unchecked_on_error(op.name, number):
            _require_plain_tensors([args, kwargs])
            subject, has_gradients = self._subject(op, function), torch.is_grad_enabled()
            with unobserved():
                call, live = subject.copy_of(args, kwargs)
                call = call if has_gradients else call.without_gradients()
            edges, state = edges_of(live), random_state()
            activations = tuple(path for path, x in tensors(live).items() if not x.is_leaf)
            made = MadeCall(replace(call, context=(context_of(number),)), activations)
            picked = _PickedCall(self, op.name, number, made)
        if picked is None:
            return function(*args, **kwargs)
        try:
            with _recording_picks() as picks:
                result = function(*args, **kwargs)
        except (KernelFault, Unsupported):  # The judge meets the same in its repeat.
            picked.forward({})
            raise
        except Exception as error:
            # A checkpoint ends its recomputation by raising.
            if type(error).__module__ != "torch.utils.checkpoint":
                kind = type(error).__name__
                sentence = f"call {number} of {op.name} raised {kind}, and so gave nothing to judge"
                self.journal.note(op.name, kind, sentence)
            raise
        with self.journal.unchecked_on_error(op.name, number):
            picked.made = replace(made, picks=picks, is_random=random_state() != state)
            real = judging.outputs_of(result, live)
            picked.forward(real)
            if has_gradients:
                GradientWatch(real, edges, picked.backward, self._in_backward)
        return result

    def failed(self, kernel: str, problem: KernelFault | Unsupported) -> None:
        """The problem will end a backward pass that is under way, so its calls are judged now."""
        for watch in list(self._in_backward):
            watch.finish()

    def at_exit(self) -> None:
        if self._in_backward:
            self.journal.unchecked("a backward pass", None, "it raised before its end")

    def _subject(self, op: TracedOp, function: Any) -> CallSubject:
        """It is loaded in the run's own thread, which may hold the lock of a module it needs."""
        with self.lock:
            if op.name not in self._subjects:
                self._is_loading = True
                try:
                    with random_state_restored():
                        self._subjects[op.name] = CallSubject.load(op, function)
                except UsageError as error:  # No call could be judged, so the run need not go on.
                    self.journal.stop(UsageError(str(error)))
                finally:
                    self._is_loading = False
        return self._subjects[op.name]


def _require_plain_tensors(given: Any) -> None:
    for tensor in tensors(given).values():
        if storage_of(tensor) is None or tensor.is_meta:
            raise Unsupported(f"it was given a {type(tensor).__name__} with no plain storage")
    runtime = getattr(STACK[-1], "runtime", None)
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if is_capturing or (runtime and runtime.recording):
        raise Unsupported("it runs in a CUDA graph")


@contextlib.contextmanager
def _recording_picks() -> Iterator[list[bridge.Pick]]:
    """The emulator always takes an autotuner's first config, and so does the judge."""
    mode, picks = STACK[-1], list[bridge.Pick]()
    if not isinstance(mode, WatchedOnGpu):
        yield picks
        return
    outer, mode.picks = mode.picks, picks
    try:
        yield picks
    finally:
        mode.picks = outer
        if outer is not None:
            outer += picks
