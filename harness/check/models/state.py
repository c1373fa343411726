"""Set a module's state aside, and give it another for the length of a run.

The user's own module objects run, since a patched `forward` may be a closure over its module. They
never run on their own tensors, lists or caches.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np
import torch
from torch import nn

from kernelgauge.check.models.trees import for_tensors, rebuilt

State = dict[str, Any]
"""The attributes of one module, as `vars` has them."""

WEIGHTS: Final = ("_parameters", "_buffers")
# `Module.__call__` calls this attribute where it is set, in place of the hooks and `forward`.
CALL: Final = "_compiled_call_impl"
_COMPILED: Final = "_orig_mod"  # the name under which `torch.compile` keeps a module


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def changed_state(
    state: State, change: Callable[[str, Any], Any], done: dict[int, Any] | None = None
) -> State:
    """A copy with `change(name, leaf)` for each leaf. Weights have the names of a `state_dict`."""
    done = {} if done is None else done
    return {
        name: rebuilt(dict(value), change)
        if name in WEIGHTS
        else rebuilt(value, change, name, done=done)
        for name, value in state.items()
    }


def tensors_of(state: State) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    changed_state(state, for_tensors(found.setdefault))
    return found


def install(module: nn.Module, state: State) -> None:
    vars(module).clear()
    vars(module).update(state)


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What a call of the module runs, hooks included."""
    return vars(module).get(CALL) or module._call_impl


class ModelTree:
    """A model's modules, each with its paths and with the state that the user left it in."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.paths: dict[nn.Module, list[str]] = {}
        self.at: dict[str, nn.Module] = {}
        for name, module in root.named_modules(remove_duplicate=False):
            path = joined(*(part for part in name.split(".") if part != _COMPILED))
            self.paths.setdefault(module, []).append(path)
            self.at.setdefault(path, module)
        self.states = {module: dict(vars(module)) for module in self.paths}
        # Dynamo would trace whatever watched these, so they go with the module that was compiled.
        self.compiled_with = {
            module: list(module.modules())[1:]
            for module in self.paths
            if vars(module).get(CALL) or _COMPILED in module._modules
        }

    def name_of(self, module: nn.Module, leaf: str = "") -> str:
        return joined(self.paths[module][0], leaf)

    def load(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
        """Give each module a copy of its first state, with `change(name, tensor)` in it."""
        done: dict[int, Any] = {}
        for module, state in self.states.items():

            def named(leaf: str, tensor: torch.Tensor, module: nn.Module = module) -> torch.Tensor:
                return change(self.name_of(module, leaf), tensor)

            install(module, changed_state(state, for_tensors(named), done))

    def restore(self) -> None:
        for module, state in self.states.items():
            install(module, state)


@contextlib.contextmanager
def host_generators_seeded() -> Iterator[None]:
    """Seed Python's and NumPy's generators, from which a model may draw the layers to drop."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        random.seed(0)
        np.random.seed(0)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
