"""What an autotuner's cache carries from one call to another that has the same key."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch


@dataclass(frozen=True)
class Cached:
    config: Any
    candidates: tuple[Any, ...]  # the configs that it was chosen from
    arguments: Mapping[str, Any]  # of the launch that it was chosen for; see `outlines`


Cache = Mapping[tuple[Any, Any], Cached]  # by autotuner and key


@dataclass(frozen=True)
class Decision:
    """How an autotuner with several configs chose the one for a launch. Configs are labels."""

    kernel: str
    key: tuple[str, ...]  # the values of its `key` arguments
    dtypes: tuple[str, ...]  # of its tensors, which are part of the key too
    config: str
    offered: tuple[str, ...]  # what pruning leaves for this launch's own arguments
    unfit: frozenset[str]  # those that were found not to compile or fit for them
    is_cold: bool  # the config was chosen for this launch
    prunes_by_key: bool  # the pruner looked at nothing that the key lacks
    # If the cached config is one that this launch could not choose: the arguments to blame.
    key_lacks: tuple[str, ...] | None = None


@dataclass(frozen=True)
class _ArgumentOutline:
    """Stands for a tensor or another object, so that a cache does not keep that alive."""

    form: tuple[Any, ...]


def outline(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return _ArgumentOutline((tuple(value.shape), value.stride(), value.storage_offset()))
    if isinstance(value, tuple):
        return _ArgumentOutline(tuple(map(outline, value)))
    return _ArgumentOutline((type(value).__name__ if hasattr(value, "shape") else repr(value),))


def outlines(autotuner: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = {**autotuner.nargs, **kwargs}
    return {name: outline(value) for name, value in named.items() if name in autotuner.arg_names}


def pruned_for(
    autotuner: Any, kwargs: Mapping[str, Any], changes: Mapping[str, Any] | None = None
) -> list[Any]:
    """The configs that a cold autotuner would time, with `changes` to the launch's arguments.

    Triton would not ask the pruner here, so it gets copies to edit, and what it raises is dropped.
    """
    if not (autotuner.early_config_prune or autotuner.perf_model):
        return autotuner.configs
    changes, stand_in = changes or {}, copy.copy(autotuner)
    stand_in.nargs = {name: changes.get(name, value) for name, value in autotuner.nargs.items()}
    stand_in.configs = [copy.copy(config) for config in autotuner.configs]
    for config in stand_in.configs:
        config.kwargs = dict(config.kwargs)
    try:
        return list(stand_in.prune_configs({k: changes.get(k, v) for k, v in kwargs.items()}))
    except Exception:
        return []


class _Sealed:
    """Stands for an argument that is not in the key, and notes any use but that of its dtype."""

    def __init__(self, value: Any, uses: list[str]) -> None:
        self._uses = uses
        if hasattr(value, "dtype"):
            self.dtype = value.dtype

    def __getattr__(self, name: str) -> NoReturn:
        self._uses.append(name)
        raise TypeError(name)

    def _refuse(self, *_: Any) -> NoReturn:
        self.__getattr__("an operator")

    # Every other operator raises by itself.
    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse


def prunes_by_key(autotuner: Any, kwargs: Mapping[str, Any], offered: Sequence[Any]) -> bool:
    """Whether the pruner still offers those configs when it can see only the key."""
    uses: list[str] = []
    named = {**autotuner.nargs, **kwargs}
    hidden = named.keys() - set(autotuner.keys)
    sealed = {name: _Sealed(named[name], uses) for name in hidden}
    left = [config.all_kwargs() for config in pruned_for(autotuner, kwargs, sealed)]
    settings = (value for config in left for value in config.values())
    if uses or any(isinstance(value, _Sealed) for value in settings):
        return False
    return left == [config.all_kwargs() for config in offered]


def lacking_from_key(autotuner: Any, kwargs: Mapping[str, Any], cached: Cached) -> tuple[str, ...]:
    """The arguments that make this launch unlike the one that the config was chosen for."""
    ours, theirs = outlines(autotuner, kwargs), cached.arguments
    differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    scalars = [name for name in differing if not isinstance(theirs.get(name), _ArgumentOutline)]

    def is_offered(changed: list[str]) -> bool:
        configs = pruned_for(autotuner, kwargs, {name: theirs.get(name) for name in changed})
        return any(config.all_kwargs() == cached.config.all_kwargs() for config in configs)

    if is_offered([]):  # It is unfit, and only what is compiled in can have made it so.
        constants = _constants_of(autotuner)
        return tuple([name for name in scalars if name in constants] or differing)
    if not is_offered(scalars):
        return tuple(differing)
    for name in list(scalars):
        if is_offered(others := [other for other in scalars if other != name]):
            scalars = others
    return tuple(scalars)


def _constants_of(autotuner: Any) -> set[str]:
    function = autotuner
    while not hasattr(function, "params") and hasattr(function, "fn"):
        function = function.fn
    return {param.name for param in getattr(function, "params", ()) if param.is_constexpr}
