"""A call that a program has made, with copies of its arguments, as an op that can be judged."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.bridge.memory import track_unwritten
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.model import declare
from kernelgauge.model.declare import FixedInputs
from kernelgauge.model.errors import DeclarationError, UsageError
from kernelgauge.model.op import Op
from kernelgauge.model.options import Predicate, holds
from kernelgauge.repro.calls.arguments import (
    copied,
    named_arguments,
    parameters_of,
    positional_names,
    with_copied_objects,
)
from kernelgauge.workers.command.functions import is_apply

_INNER: Final = ("fn", "func", "_init_fn")  # of an autotuner, a partial and a custom op

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]


class CallForm(StrEnum):
    """What was called. Bundles store the values."""

    OP = "op"
    PAIR = "pair"  # of functions or of modules
    LAUNCH = "launch"


def ambient_autocast() -> torch.dtype | None:
    """The dtype of the autocast region that the caller is in. The fake GPU uses the CPU's."""
    for device_type in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    return None


@dataclass(frozen=True, eq=False)
class RealCall:
    form: CallForm
    declared: Op  # Its kernel and reference are the user's own, whatever arguments they take.
    inputs: dict[str, Any]
    positional: tuple[str, ...] = ()  # the inputs that were passed by position, in order
    grid: Any = None  # of a launch
    copies_objects: bool = False  # see `with_own_objects`
    upstream: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by a result's path
    autocast: torch.dtype | None = field(default_factory=ambient_autocast)
    context: tuple[str, ...] = ()  # lines that say where the call was made

    @cached_property
    def op(self) -> Op:
        """The op to judge. Its kernel and reference take `inputs` by name."""
        declared = self.declared
        return replace(
            declared,
            kernel=self._by_name(declared.kernel),
            reference=None if declared.reference is None else self._by_name(declared.reference),
            builder=FixedInputs(self.inputs),
        )

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest float among the inputs, or that of autocast."""
        given = tensors(self.inputs).values()
        floats = [each.dtype for each in given if each.dtype in WIDER and not each.is_complex()]
        if self.autocast:
            floats.append(self.autocast)
        return min(floats, key=lambda found: found.itemsize, default=torch.float32)

    def without_gradients(self) -> "RealCall":
        inputs = copied(self.inputs)
        for tensor in tensors(inputs).values():
            tensor.requires_grad_(False)
        return replace(self, inputs=inputs, upstream={})

    def with_own_objects(self) -> "RealCall":
        """Give each run its own copy of the arguments that have state, as they are now."""
        return replace(self, inputs=with_copied_objects(self.inputs), copies_objects=True)

    def _by_name(self, function: Any) -> Callable[..., Any]:
        form, positional, grid, autocast = self.form, self.positional, self.grid, self.autocast
        if not (form is CallForm.LAUNCH or positional or autocast or self.copies_objects):
            return function

        def call(**inputs: Any) -> Any:
            called = function
            if self.copies_objects:
                inputs = with_copied_objects(inputs)
            if form is CallForm.LAUNCH:
                for tensor in tensors(inputs).values():
                    track_unwritten(tensor)
                called = function[grid]
            with _autocasting(autocast, inputs):
                result = called(*[inputs.pop(name) for name in positional], **inputs)
            return None if form is CallForm.LAUNCH else result

        return call


def _autocasting(
    dtype: torch.dtype | None, inputs: Keywords
) -> contextlib.AbstractContextManager[Any]:
    if dtype is None:
        return contextlib.nullcontext()
    has_gpu = bridge.cuda_is_faked() or any(tensor.is_cuda for tensor in tensors(inputs).values())
    return torch.autocast("cuda" if has_gpu else "cpu", dtype, cache_enabled=False)


def name_of(function: Any) -> str:
    """The name of a function or a Triton kernel, or else that of its class."""
    if is_apply(function):
        return function.__self__.__name__
    if isinstance(name := getattr(function, "__name__", None), str):
        return name
    inner = next(filter(None, (getattr(function, at, None) for at in _INNER)), None)
    return name_of(inner) if callable(inner) else type(function).__name__


def _holds_for(when: Predicate | None, inputs: Keywords, *, if_unknown: bool) -> bool:
    """A real call has no params, so `when` is given its inputs, which may not be enough."""
    try:
        return holds(when, inputs)
    except DeclarationError:
        return if_unknown


def declared_pair(kernel: Any, reference: Any, inputs: Keywords, options: Keywords) -> Op:
    """The `options` are those of `kg.op`. A `kg.known` among them was given for this very call."""
    options = {"name": name_of(kernel), **options}
    declared = declare.op(kernel=kernel, reference=reference, **options)(FixedInputs({}))
    rules = [rule for rule in declared.known if _holds_for(rule.when, inputs, if_unknown=True)]
    return replace(declared, known=tuple(replace(rule, when=None) for rule in rules))


def declared_launch(kernel: Any, inputs: Keywords) -> Op:
    """A launch has no reference, and may write to any of its tensors."""
    written = [name for name, value in inputs.items() if tensors(value)]
    return replace(declared_pair(kernel, kernel, inputs, {"mutates": written}), reference=None)


def call_of_op(op: Op, args: Arguments, kwargs: Keywords) -> RealCall:
    """One call of a declared op's kernel.

    A `kg.known` or `kg.rejects` applies only if its `when` can be answered from the arguments.
    """
    names = positional_names(op.kernel)
    if len(args) > len(names):
        names = positional_names(op.reference)
    if len(args) > len(names):
        raise UsageError(f"op {op.name} does not name {len(args)} arguments, so pass them by name")
    inputs, _ = named_arguments(names, args, kwargs)
    wanted = parameters_of(op.reference)
    for name, parameter in parameters_of(op.kernel).items():
        if name in wanted and parameter.default is not parameter.empty:
            inputs.setdefault(name, parameter.default)
    known = [rule for rule in op.known if _holds_for(rule.when, inputs, if_unknown=False)]
    rejects = [rule for rule in op.rejects if _holds_for(rule.when, inputs, if_unknown=False)]
    declared = replace(
        op,
        params={},
        steps=1,
        workloads=(),
        cases=(),
        where=None,
        guarantees=(),
        known=tuple(replace(rule, when=None) for rule in known),
        rejects=tuple(replace(rule, when=lambda: True) for rule in rejects),
    )
    return RealCall(CallForm.OP, declared, copied(inputs))


def call_of_pair(
    kernel: Any, reference: Any, args: Arguments, kwargs: Keywords, /, **op_options: Any
) -> RealCall:
    """Both get the arguments as they were passed. `op_options` are those of `kg.op`."""
    names = positional_names(kernel)
    if len(args) > len(names):
        names = max(names, positional_names(reference), key=len)
    inputs, positional = named_arguments(names, args, kwargs)
    inputs = copied(inputs)
    declared = declared_pair(kernel, reference, inputs, op_options)
    return RealCall(CallForm.PAIR, declared, inputs, positional)


def call_of_launch(kernel: Any, grid: Any, args: Arguments, kwargs: Keywords) -> RealCall:
    """`kernel[grid](*args, **kwargs)`, for a Triton kernel with or without an autotuner."""
    inputs, positional = named_arguments(getattr(kernel, "arg_names", ()), args, kwargs)
    inputs = copied(inputs)
    for tensor in tensors(inputs).values():
        tensor.requires_grad_(False)
    declared = declared_launch(kernel, inputs)
    return RealCall(CallForm.LAUNCH, declared, inputs, positional, grid, autocast=None)
