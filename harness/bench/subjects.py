"""Turn an op's kernel, reference and baselines into trials on one shared set of inputs."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.bench.approval import CallSketch
from kernelgauge.bench.costs import dry_run_plan
from kernelgauge.bench.plan import Cell
from kernelgauge.bench.sketch import Sketch, sketch_of
from kernelgauge.call import BACKWARD, FORWARD, Call, mutated
from kernelgauge.generate.build import seeded
from kernelgauge.generate.copies import private_copy, raw_bytes, tensors
from kernelgauge.measure.costs.passes import Passes
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.recomputing import main_output, recomputes
from kernelgauge.model.errors import Unsupported, is_out_of_memory
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import UPSTREAM, DeclaredBaseline, Known
from kernelgauge.model.tree import GRAD
from kernelgauge.reports.store.schema import KERNEL, REFERENCE
from kernelgauge.trial.calls.returned import result_leaves

# Halving and shifting the inputs changes a result by far more than rounding does.
_CLEAR_CHANGE = 0.05
# Enough elements to see a change, and few enough to keep for every subject.
_FINGERPRINT = 1 << 16
# All inputs are restored for each run when there are baselines, so one may use them as scratch.
_SCRATCH = Known("a baseline may overwrite its inputs", Kind.INPUT_MODIFIED, None)
_FORWARD_ONLY = Known("a baseline need not be differentiable", Kind.GRADIENT, None)


def _declared(op: Op) -> dict[str, Callable[..., Any]]:
    own = {KERNEL: op.kernel, **({REFERENCE: op.reference} if op.reference else {})}
    taken = (KERNEL, REFERENCE)
    others = {f"baseline {name}" if name in taken else name: f for name, f in op.baselines.items()}
    return {**own, **others}


def subjects_of(op: Op) -> dict[str, Callable[..., Any]]:
    return {
        name: function.function if isinstance(function, DeclaredBaseline) else function
        for name, function in _declared(op).items()
    }


def is_compared(op: Op, subject: str) -> bool:
    """False for a baseline whose values differ on purpose."""
    function = _declared(op)[subject]
    return (
        subject in (KERNEL, REFERENCE)
        or not isinstance(function, DeclaredBaseline)
        or function.compare
    )


def as_op(op: Op, subject: str, *, has_backward: bool = True) -> Op:
    """The op by which a subject is judged. A baseline needs right values, but no guarantees."""
    if subject == KERNEL:
        return replace(op)
    return replace(
        op,
        name=f"{op.name}, {subject}",
        kernel=subjects_of(op)[subject],
        properties=() if op.reference else op.properties,
        known=(_SCRATCH,) if has_backward else (_SCRATCH, _FORWARD_ONLY),
        rejects=(),
        guarantees=(),
        batches=(),
        must_launch=False,
    )


def phases_of(op: Op, cell: Cell) -> tuple[str, ...]:
    """The passes that a cell may have, as far as its inputs tell."""
    with contextlib.suppress(Unsupported), Tracer(dry_run_plan(op, cell)).dry_run() as passes:
        if not passes.leaves:
            return (FORWARD,)
    return FORWARD, BACKWARD


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Elements from all over the tensor, as doubles on the host."""
    if tensor.is_complex() or tensor.layout != torch.strided:
        return torch.zeros(0)
    step = tensor.numel() // _FINGERPRINT | 1  # odd, so that it does not keep to a few columns
    return tensor.detach().flatten()[::step].to("cpu", torch.float64, copy=True)


def _sketches(named: Mapping[str, Any]) -> dict[str, Sketch]:
    """A tensor that torch cannot read as numbers, such as one of packed bits, is left out."""
    sketches = {}
    for name, tensor in tensors(named).items():
        try:
            sketches[name] = sketch_of(tensor)
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
    return sketches


class Subjects:
    """Every trial starts from the same values, whatever the one before it overwrote."""

    def __init__(
        self,
        op: Op,
        inputs: dict[str, Any],
        restores: bool = True,
        beat: Callable[[], object] = lambda: None,
    ) -> None:
        """`beat` is called before each run, to show that the worker is alive."""
        self._op, self.passes = op, Passes(op, inputs)
        self._beat = beat
        self._clobbers_upstream = restores and bool(UPSTREAM in op.clobbers or op.baselines)
        self._pristine: dict[torch.UntypedStorage, tuple[torch.Tensor, torch.Tensor]] = {}
        if restores:
            # A baseline may overwrite any input, and not only those in `clobbers`.
            exposed = tensors(self.passes.inputs) if op.baselines else self.passes.written
            for tensor in exposed.values():
                self._remember(tensor)

    def _remember(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and tensor.untyped_storage() not in self._pristine:
            memory = raw_bytes(tensor)
            self._pristine[tensor.untyped_storage()] = memory, memory.clone()

    def _remember_upstream(self, gradients: list[torch.Tensor]) -> None:
        if self._clobbers_upstream:
            for gradient in gradients:
                self._remember(gradient)

    def _restore(self) -> None:
        self._beat()
        if self._pristine:
            memories, pristine = zip(*self._pristine.values(), strict=True)
            torch._foreach_copy_(memories, pristine)

    def forward(self, function: Callable[..., Any]) -> TimedCall:
        ready: list[Call] = []

        def prepare() -> None:
            self._restore()
            ready[:] = [self.passes.call()]

        return TimedCall(lambda: ready.pop().forward(function), prepare)

    def backward(self, function: Callable[..., Any]) -> TimedCall | None:
        """Each run has a forward pass of its own, since a backward pass may use up what it saved.

        None if there is nothing to differentiate.
        """
        ready: list[Callable[[], object]] = []

        def prepare() -> None:
            ready.clear()
            self._restore()
            call = self.passes.call()
            call.forward(function)
            if (roots := self.passes.roots(call)) is not None:
                ready.append(functools.partial(call.backward, *roots))
                self._remember_upstream(roots.upstream)

        if self.passes.leaves:
            prepare()
        if not ready:
            return None
        ready.clear()
        return TimedCall(lambda: ready.pop()(), prepare)

    def sketch(
        self, function: Callable[..., Any], device: torch.device, *, backward: bool = True
    ) -> CallSketch:
        """Make one call, with the same random numbers in every process."""
        op, inputs = self._op, self.passes.inputs
        self._restore()
        given, call = _sketches(inputs), self.passes.call()
        scratch = [name for name in op.clobbers if name in inputs and op.select]
        intact = {name: private_copy(inputs[name]) for name in scratch}
        with seeded(0, device):
            result = call.forward(function)
            if op.select is not None:
                result = op.select(result, call.arguments | intact)
            outputs = _sketches(result_leaves(result, inputs) | mutated(op, call.arguments))
            if backward and (roots := self.passes.roots(call)) is not None:
                self._remember_upstream(roots.upstream)
                grads = zip(call.leaves, call.backward(*roots), strict=True)
                outputs |= _sketches({path + GRAD: grad for path, grad in grads})
        return CallSketch(given, outputs)

    def _given(self) -> list[torch.Tensor]:
        return [*tensors(self.passes.inputs).values(), *self.passes.upstream.values()]

    def recomputes(self, trial: TimedCall) -> bool:
        return recomputes(trial, self._given())

    def ignoring_new_values(self, trials: Mapping[str, TimedCall]) -> set[str]:
        """The subjects whose result ignores an in-place change of inputs that moves another's.

        The inputs stay changed.
        """
        before = {name: self._fingerprint(trial) for name, trial in trials.items()}
        self._restore()
        for tensor in dict.fromkeys(tensors(self.passes.inputs).values()):
            wide = tensor.is_floating_point() and tensor.element_size() > 1
            if wide and tensor.layout == torch.strided and tensor.is_contiguous():
                tensor.data.copy_(tensor.data.roll(1)).mul_(0.5)
        for memory, pristine in self._pristine.values():
            pristine.copy_(memory)
        after = {name: self._fingerprint(trial) for name, trial in trials.items()}
        changes = {
            name: float((after[name] - old).norm() / old.norm())
            for name, old in before.items()
            if old.shape == after[name].shape and old.any()
        }
        if not any(change > _CLEAR_CHANGE for change in changes.values()):
            return set()
        return {name for name, change in changes.items() if change == 0}

    def _fingerprint(self, trial: TimedCall) -> torch.Tensor:
        output = main_output(trial, self._given())
        return torch.zeros(0) if output is None else fingerprint(output).nan_to_num(0, 0, 0)
