"""Run a model once, and keep what each of its modules was given and what it gave."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from kernelgauge import bridge
from kernelgauge.check.models.state import (
    CALL,
    WEIGHTS,
    ModelTree,
    State,
    call_of,
    changed_state,
)
from kernelgauge.check.models.trees import (
    Snapshots,
    for_tensors,
    leaves_in,
    rebuilt,
    tensors_in,
)
from kernelgauge.generate.copies import private_copy
from kernelgauge.model.tree import RESULT
from kernelgauge.repro.calls.real_call import ambient_autocast


@dataclass(frozen=True)
class Spelling:
    """How one call passed its arguments. They go by the names that the twin's module has."""

    positional: tuple[str, ...]
    keywords: Mapping[str, str]  # the name for each keyword

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        by_position = dict(zip(self.positional, args, strict=False))
        return by_position | {self.keywords.get(key, key): value for key, value in kwargs.items()}

    def spelt(self, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [named[name] for name in self.positional]
        return args, {key: named[name] for key, name in self.keywords.items()}


def _parameters(module: nn.Module) -> dict[str, Any]:
    """The named parameters of `forward`, with their defaults."""
    try:
        found = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):  # It is a builtin.
        return {}
    return {p.name: p.default for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def spelling_of(
    module: nn.Module, twin_names: Sequence[str] | None, count: int, keywords: Sequence[str]
) -> tuple[Spelling, dict[str, Any]]:
    """Also returns the defaults. A parameter that the twin lacks takes the name at its position."""
    own = _parameters(module)
    own_names = list(own)
    theirs = own_names if twin_names is None else twin_names

    def name_at(position: int) -> str:
        name = own_names[position] if position < len(own) else f"args[{position}]"
        if name not in theirs and position < len(theirs) and theirs[position] not in own:
            return theirs[position]
        return name

    names = {name: name_at(position) for position, name in enumerate(own)}
    positional = [name_at(at) if name_at(at) in theirs else f"args[{at}]" for at in range(count)]
    spelling = Spelling(tuple(positional), {key: names.get(key, key) for key in keywords})
    return spelling, {names[name]: default for name, default in own.items()}


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. Its tensors are copies, which nothing writes to."""

    module: nn.Module
    path: str
    parent: "ModuleCall | None"
    has_grad: bool
    autocast: torch.dtype | None
    spelling: Spelling
    defaults: dict[str, Any]  # of all its parameters, in their order
    before: dict[str, Any]  # the arguments by name
    after: dict[str, Any] | None = None  # the same when it had returned, with the result
    in_place: frozenset[str] = frozenset()  # the arguments that are still the same tensors then
    keeps_results: bool = False  # It left some in an attribute, such as an auxiliary loss.
    children: list["ModuleCall"] = field(default_factory=list)
    # The modules that its own code used, each as it then was, and with the time of that use.
    states: dict[nn.Module, tuple[int, State]] = field(default_factory=dict)
    kernels: set[str] = field(default_factory=set)  # that its own code launched
    upstream: dict[str, torch.Tensor] = field(default_factory=dict)  # by the paths of `after`
    argument_gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    counterpart: "ModuleCall | None" = None
    # The twin's call that took the same arguments, and gave results of another form.
    near_miss: "ModuleCall | None" = None
    unpaired_since: str = ""  # a clause, if the other model has a module at this path

    @cached_property
    def given(self) -> dict[str, Any]:
        return leaves_in(self.before)

    @cached_property
    def returned(self) -> dict[str, Any]:
        return leaves_in(self.after[RESULT], RESULT) if self.after else {}

    @cached_property
    def left(self) -> dict[str, Any]:
        """The leaves of its arguments when it had returned."""
        return leaves_in({name: self.after[name] for name in self.before}) if self.after else {}

    @cached_property
    def changed(self) -> list[str]:
        """The leaves of its arguments that it added, replaced or wrote to."""
        return [path for path, leaf in self.left.items() if leaf is not self.given.get(path)]

    def descendants(self) -> Iterator["ModuleCall"]:
        """The calls inside it, in the order in which they ended."""
        for child in self.children:
            yield from child.descendants()
            yield child


def _keeps_results(module: nn.Module, before: State) -> bool:
    """A hook that runs first may set a weight, as `weight_norm` does. That is no result."""
    return not module._forward_pre_hooks and any(
        isinstance(value, torch.Tensor) and not value.is_leaf and value is not before.get(name)
        for name, value in vars(module).items()
    )


class _WatchedWeights(dict[str, Any]):
    """A module's parameters or buffers. A parent may use them without calling the module."""

    def __init__(self, weights: Mapping[str, Any], on_use: Callable[[], None]) -> None:
        super().__init__(weights)
        self._on_use = on_use

    def __getitem__(self, name: str) -> Any:
        self._on_use()
        return super().__getitem__(name)

    def items(self) -> Any:
        self._on_use()
        return super().items()


class ModuleRecorder:
    """Records the twin. `pairing` has the subclass that records the model."""

    def __init__(self, tree: ModelTree, session: bridge.Session) -> None:
        self.tree, self._session = tree, session
        self.root: ModuleCall | None = None
        self._running: ModuleCall | None = None
        self._snapshots = Snapshots()
        self._uses = self._launches = 0

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The tree must hold a state that may be spoilt: see `ModelTree.load`."""
        tree = self.tree
        hidden = {inner for modules in tree.compiled_with.values() for inner in modules}
        for module in tree.paths.keys() - hidden:
            state = vars(module)
            for name in WEIGHTS:
                state[name] = _WatchedWeights(state[name], partial(self._use, module))
            if module is not tree.root:
                state[CALL] = partial(self._intercept, module, call_of(module))
        return self._record(tree.root, tree.root, args, kwargs)

    def _intercept(
        self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._running is None:  # A checkpoint recomputes it, or a piece is being judged.
            return call(*args, **kwargs)
        return self._record(module, call, args, kwargs)

    def _use(self, module: nn.Module) -> None:
        call = self._running
        if call is None or module in call.states:
            return
        for used in [module, *self.tree.compiled_with.get(module, ())]:
            self._uses += 1
            state: State = {**vars(used), CALL: self.tree.states[used].get(CALL)}
            state |= {name: dict(dict.items(state[name])) for name in WEIGHTS}
            call.states[used] = self._uses, changed_state(state, for_tensors(self._snapshots.take))

    def _switch_to(self, call: ModuleCall | None) -> None:
        launches = self._session.launches[self._launches :]
        self._launches += len(launches)
        if self._running is not None:
            self._running.kernels.update(launch.kernel for launch in launches)
        self._running = call

    def _record(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        parent = self._running
        spelling, defaults = spelling_of(module, self.twin_names(module), len(args), list(kwargs))
        named = spelling.named(args, kwargs)
        call = ModuleCall(
            module,
            self.tree.name_of(module),
            parent,
            torch.is_grad_enabled(),
            ambient_autocast(),
            spelling,
            defaults,
            self._snapshots.of(named),
        )
        if parent is None:
            self.root = call
        else:
            parent.children.append(call)
        given, attributes = tensors_in(named), dict(vars(module))
        self.on_entry(call)
        self._switch_to(call)
        try:
            self._use(module)
            result = function(*args, **kwargs)
        finally:
            self._switch_to(parent)
        call.after = self._snapshots.of(named | {RESULT: result})
        left = tensors_in(named)
        call.in_place = frozenset(path for path in left if left[path] is given.get(path))
        call.keeps_results = _keeps_results(module, attributes) or any(
            child.keeps_results for child in call.children
        )
        return self.on_return(call, left, result)

    def twin_names(self, module: nn.Module) -> Sequence[str] | None:
        return None

    def on_entry(self, call: ModuleCall) -> None:
        pass

    def on_return(self, call: ModuleCall, left: Mapping[str, torch.Tensor], result: Any) -> Any:
        """Have the backward pass leave the gradient of each output in `call.upstream`."""

        def keep(path: str, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                call.upstream[path] = private_copy(gradient.detach())

        def is_view(leaf: Any) -> bool:
            return isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf._is_view()

        # A view loses its hooks if it is then changed in place.
        if any(map(is_view, leaves_in(result, opens_objects=False).values())):
            result = rebuilt(
                result, lambda _, leaf: leaf.clone() if is_view(leaf) else leaf, opens_objects=False
            )
        changed = {path: left[path] for path in call.changed if path in left}
        for path, tensor in (tensors_in(result, RESULT) | changed).items():
            if tensor.requires_grad:
                tensor.register_hook(partial(keep, path))
        return result
