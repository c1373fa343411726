"""One side of a piece: a function of tensors that runs a module with its children cut out.

A bundle stores these records as they are, so their names and fields are a stored format.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

import torch
from torch import nn

from kernelgauge.check.models.patches import DecoratedFunction, SharedPatch
from kernelgauge.check.models.recording import Spelling
from kernelgauge.check.models.state import (
    CALL,
    State,
    call_of,
    changed_state,
    host_generators_seeded,
    install,
    tensors_of,
)
from kernelgauge.check.models.trees import assign, leaves_in, rebuilt
from kernelgauge.check.models.weights import Slot
from kernelgauge.generate.copies import dress_like
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.tree import RESULT, is_under

OUTPUT: Final = "output"  # the key of what the module itself returns
UNCHANGED: Final = Slot("")  # a tensor among a child's arguments that the child leaves alone


def key_of_output(path: str) -> str:
    """The key for a leaf of a call's result, or of its arguments."""
    return OUTPUT + path.removeprefix(RESULT) if is_under(path, RESULT) else path


@dataclass(frozen=True)
class ChildCall:
    """What takes the place of one call of a child."""

    label: str  # such as `q_proj`, or `norm#2` for a second call
    spelling: Spelling
    passed: tuple[str, ...]  # the paths of the tensors among its arguments
    result: Any
    changed: dict[str, Any]  # the arguments that it changes, as it leaves them
    in_place: tuple[str, ...]  # the paths of the tensors that it writes to

    def key_of(self, path: str) -> str:
        return f"{self.label}({path})"


@dataclass(frozen=True)
class Excerpt:
    """Its templates have a `Slot` for each input. Any other tensor is this side's own."""

    module: nn.Module
    is_root: bool  # If a submodule's class has its own `__call__`, that runs in its parent's piece.
    has_grad: bool
    spelling: Spelling
    arguments: dict[str, Any]
    states: list[tuple[nn.Module, State]]
    # For each child, an entry for each of its calls. With None, that call really runs.
    children: list[tuple[nn.Module, list[ChildCall | None]]]
    outputs: tuple[str, ...]  # the paths of the leaves of its result, and of arguments it changes
    buffers: list[tuple[nn.Module, str, str]]  # each with its name there, and its key
    patches: list[SharedPatch]
    is_twin: bool
    differentiated: tuple[str, ...] = ()  # the keys of the results that get a gradient
    dropped: tuple[str, ...] = ()  # the keys of the results that need no judging
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # for results to be cast to

    def call(self, /, **inputs: torch.Tensor) -> Any:
        results = self.run(inputs).results
        return results[OUTPUT] if list(results) == [OUTPUT] else results

    def run(self, inputs: Mapping[str, torch.Tensor]) -> "ExcerptRun":
        """The modules keep this run's state, which a checkpoint needs in the backward pass."""
        run = ExcerptRun(self, inputs)
        for patch in self.patches:
            patch.put(patch.original if self.is_twin else patch.replacement)
        done: dict[int, Any] = {}
        for module, state in self.states:
            install(module, changed_state(state, run.filled, done))
        entry = self.module if self.is_root else call_of(self.module)
        for module, calls in self.children:
            real = call_of(module) if None in calls else None
            vars(module)[CALL] = partial(run.call_child, module, real, calls)
        named = rebuilt(self.arguments, run.filled)
        args, kwargs = self.spelling.spelt(named)
        with torch.set_grad_enabled(self.has_grad), host_generators_seeded():
            result = entry(*args, **kwargs)
        run.is_over = True
        found = leaves_in(result, RESULT) | leaves_in(named)
        for path in self.outputs:
            run.keep(key_of_output(path), found.get(path))
        for module, name, key in self.buffers:
            run.keep(key, tensors_of(vars(module)).get(name))
        return run


@dataclass
class ExcerptRun:
    excerpt: Excerpt
    inputs: Mapping[str, torch.Tensor]
    results: dict[str, Any] = field(default_factory=dict)
    passed_on: dict[str, str] = field(default_factory=dict)  # the input that a result is, if any
    is_over: bool = False
    _origins: dict[int, tuple[str, torch.Tensor]] = field(default_factory=dict)  # by identity
    _calls: Counter[nn.Module] = field(default_factory=Counter)

    def filled(self, _: str, leaf: Any) -> Any:
        if isinstance(leaf, Slot):
            tensor = leaf.take(self.inputs)
            if leaf.is_whole:
                self._origins[id(tensor)] = leaf.name, tensor
            return tensor
        if isinstance(leaf, DecoratedFunction):
            return leaf.made_again()
        if isinstance(leaf, torch.Tensor):
            return dress_like(leaf.detach().clone(), leaf)
        return leaf

    def keep(self, key: str, leaf: Any) -> None:
        """A tensor is copied, since a later kernel may use its memory again."""
        if leaf is None or key in self.excerpt.dropped:
            return
        if isinstance(leaf, torch.Tensor):
            if id(leaf) in self._origins and not leaf._backward_hooks:
                self.passed_on[key], _ = self._origins[id(leaf)]
            leaf = leaf if key in self.excerpt.differentiated else leaf.detach()
            with torch.enable_grad():
                leaf = leaf.to(self.excerpt.dtypes.get(key, leaf.dtype)).clone()
        self.results[key] = leaf

    def call_child(
        self,
        module: nn.Module,
        real: Callable[..., Any] | None,
        calls: list[ChildCall | None],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.is_over and len(calls) > 1:
            raise Unsupported("a checkpoint recomputes a module that is called more than once")
        number = 0 if self.is_over else self._calls[module]
        self._calls[module] += 1
        child = calls[number] if number < len(calls) else None
        if child is None:
            if real is None:
                raise Unsupported(f"it calls {type(module).__name__} more often than it first did")
            return real(*args, **kwargs)
        named = child.spelling.named(args, kwargs)
        live = leaves_in(named)
        for path in child.passed:
            if not self.is_over:
                self.keep(child.key_of(path), live.get(path))

        def left(path: str, leaf: Any) -> Any:
            if isinstance(leaf, Slot) and leaf == UNCHANGED:
                return live[path]
            value = self.filled(path, leaf)
            return live[path].copy_(value) if path in child.in_place else value

        for name, value in rebuilt(child.changed, left).items():
            assign(named[name], value)
        return rebuilt(child.result, self.filled)
