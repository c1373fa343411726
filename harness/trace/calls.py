"""With a reference: judge each call as it returns, and again when its gradients arrive."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
from kernelgauge.model.tree import RESULT, is_under
from kernelgauge.repro.calls.arguments import copied
from kernelgauge.trace import judging
from kernelgauge.trace.aside import is_aside, random_state, random_state_restored, run_aside
from kernelgauge.trace.callers import Callers, callers_here
from kernelgauge.trace.journal import Journal, WrongCall, context_of, rank
from kernelgauge.trace.judging import MadeCall
from kernelgauge.trace.plan import TracedOp, TracePlan
from kernelgauge.trace.run_mode import RunWatcher
from kernelgauge.trace.subjects import CallSubject


@dataclass(frozen=True)
class _Counted:
    op: str
    number: int
    callers: Callers


class CallTracer(RunWatcher):
    def __init__(self, plan: TracePlan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._subjects: dict[str, CallSubject] = {}
        self._is_loading = False
        self._judging = threading.RLock()  # Launch modes are shared by all threads.

    @untraced
    def call(self, op: TracedOp, function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Make the user's call, and judge it if it is picked."""
        if is_aside():
            return function(*args, **kwargs)
        with self._judging:
            is_real = self.is_in_the_run() and not self._is_loading
            number = self._journal.next_call(op.name) if is_real else 0
        if not (number and self._plan.picks.includes(op.name, number)):
            return function(*args, **kwargs)
        counted, made, live = _Counted(op.name, number, callers_here()[0]), None, {}
        with self._journal.unchecked_on_error(op.name, number):
            _require_plain_tensors([args, kwargs])
            subject, has_gradients = self._subject(op, function), torch.is_grad_enabled()
            with unobserved():
                call, live = subject.copy_of(args, kwargs)
                call = call if has_gradients else call.without_gradients()
            made = MadeCall(replace(call, context=(context_of(number),)))
        if made is None:
            return function(*args, **kwargs)
        state, nodes = random_state(), {id(x): x.grad_fn for x in tensors(live).values()}
        try:
            with _recording_picks() as picks:
                result = function(*args, **kwargs)
        except (KernelFault, Unsupported):  # The judge meets the same in its repeat.
            self._forward(counted, made, {})
            raise
        except Exception as error:
            # A checkpoint ends its recomputation by raising.
            if type(error).__module__ != "torch.utils.checkpoint":
                kind = type(error).__name__
                sentence = f"call {number} of {op.name} raised {kind}, and so gave nothing to judge"
                self._journal.note(op.name, kind, sentence)
            raise
        with self._journal.unchecked_on_error(op.name, number):
            made = replace(made, picks=picks, is_random=random_state() != state)
            real = judging.outputs_of(result, live)
            made = self._forward(counted, made, real)
            ends = _differentiable_ends(real, nodes)
            if ends and torch.is_grad_enabled():
                _Upstream(ends, functools.partial(self._backward, counted, made))
        return result

    def _subject(self, op: TracedOp, function: Any) -> CallSubject:
        """It is loaded in the run's own thread, which may hold the lock of a module it needs."""
        with self._judging:
            if op.name not in self._subjects:
                self._is_loading = True
                try:
                    with random_state_restored():
                        self._subjects[op.name] = CallSubject.load(op, function)
                except UsageError as error:  # No call could be judged, so the run need not go on.
                    self._journal.stop(UsageError(str(error)))
                finally:
                    self._is_loading = False
        return self._subjects[op.name]

    def _forward(self, counted: _Counted, made: MadeCall, real: dict[str, Any]) -> MadeCall:
        """The run may never come to the backward pass, so this one is judged alone."""

        def work() -> Any:
            nonlocal made
            made = replace(made, call=judging.with_writes_declared(made.call, real))
            alone = replace(made, call=made.call.without_gradients())
            return judging.judge(alone, real, self._plan)

        with self._journal.unchecked_on_error(counted.op, counted.number), self._judging:
            failure = run_aside(work)
            self._journal.judged(counted.op)
            if failure is not None:
                site = counted.callers.site()
                self._journal.stop(
                    WrongCall(counted.op, counted.number, failure, site, rank=rank())
                )
        return made

    @untraced
    def _backward(self, counted: _Counted, made: MadeCall, upstream: Callable[[], Any]) -> None:
        def work() -> Any:
            with_gradients = replace(made, call=replace(made.call, upstream=upstream()))
            return judging.judge(with_gradients, {}, self._plan)

        op, number = counted.op, counted.number
        with self._journal.unchecked_on_error(f"{op}, backward,", number), self._judging:
            if (failure := run_aside(work)) is not None:
                site = counted.callers.site()
                self._journal.stop(WrongCall(op, number, failure, site, True, rank()))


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


def _differentiable_ends(
    real: dict[str, torch.Tensor], nodes_before: dict[int, Any]
) -> dict[str, torch.Tensor]:
    """The results and updated inputs that the call has put into the graph, each once."""
    ends: dict[int, tuple[str, torch.Tensor]] = {}
    for path in sorted(real, key=lambda path: not is_under(path, RESULT)):
        tensor = real[path]
        if tensor.grad_fn is not None and tensor.grad_fn is not nodes_before.get(id(tensor)):
            ends.setdefault(id(tensor), (path, tensor))
    return dict(ends.values())


class _Upstream:
    """Collects the gradients that reach a call, through hooks that leave them as they are.

    It holds none of the run's tensors, so it goes with the graph. A result that gets no gradient
    is given zeros, as autograd does.
    """

    def __init__(self, ends: dict[str, torch.Tensor], then: Callable[..., None]) -> None:
        self._forms = {path: (end.shape, end.dtype, end.device) for path, end in ends.items()}
        self._then: Callable[..., None] | None = then
        self._arrived: dict[str, torch.Tensor | None] = {}
        for path, end in ends.items():
            end.register_hook(functools.partial(self._arrive, path))

    @untraced
    def _arrive(self, path: str, gradient: torch.Tensor | None) -> None:
        if self._then is None:
            return
        if not self._arrived and len(self._forms) > 1:  # The others may never come.
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        with unobserved():
            is_plain = gradient is not None and storage_of(gradient) is not None
            self._arrived[path] = copied(gradient) if is_plain else gradient
        if len(self._arrived) == len(self._forms):
            self._finish()

    def _finish(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            then(self._gradients)
            self._arrived.clear()

    def _gradients(self) -> dict[str, torch.Tensor]:
        gradients = {}
        for path, (shape, dtype, device) in self._forms.items():
            gradient = self._arrived.get(path)
            if gradient is None:
                gradient = torch.zeros(shape, dtype=dtype, device=device)
            elif storage_of(gradient) is None:
                raise Unsupported("its upstream gradient has no plain storage")
            gradients[path] = gradient
        return gradients
