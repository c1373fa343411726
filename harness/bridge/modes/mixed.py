"""Torch ops in a dry run, where real tensors and meta tensors meet."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgauge.bridge.launch_mode import CPU, META
from kernelgauge.bridge.modes.dry import SMALL_ELEMENTS, DryRun
from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.bridge.torch.dispatch.operators import has_python_body, is_custom
from kernelgauge.model.errors import Unsupported

_VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class MixedTensors(DispatchMode):
    """A dispatch mode that lets one op mix real and meta tensors, and runs custom ops' bodies."""

    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self.dry_run = dry_run

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_custom(op) and has_python_body(op):
            with self:
                return op.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        if self.dry_run.observer is None:
            return self._run(op, args, kwargs)
        return self.dry_run.observer.op(op, args, kwargs, lambda: self._run(op, args, kwargs))

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view:
            return op(*args, **kwargs)
        tensors = _tensors_among([*args, *kwargs.values()])
        if all(map(self.dry_run.has_values, tensors)) and not _broadcasts_to_large(op, tensors):
            return op(*args, **kwargs)
        if op is torch.ops.aten.index.Tensor and all(
            index is None or self.dry_run.has_values(index) for index in args[1]
        ):
            return op(_as_meta(args[0]), _without_masks(args[1]))
        return self._on_meta(op, args, kwargs, all(tensor.is_meta for tensor in tensors))

    def _on_meta(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_all_meta: bool
    ) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            converted = _as_meta(tensor)
            originals[id(converted)] = tensor
            return converted

        if kwargs.get("device") == CPU and op.overloadpacket.__name__.endswith("_like"):
            return op(*args, **kwargs)  # needs the shape alone
        meta_args, meta_kwargs = args, kwargs
        if not is_all_meta:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
        try:
            result = op(*meta_args, **meta_kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if isinstance(error, NotImplementedError) or not _VALUE_TAGS.isdisjoint(op.tags):
                self.dry_run.fail(Unsupported(f"{op} needs values, which a dry run does not have"))
            raise
        if is_all_meta:
            return result
        for at, parameter in enumerate(op._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                for tensor in tree_leaves(
                    args[at] if at < len(args) else kwargs.get(parameter.name)
                ):
                    if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                        self.dry_run.stale.add(tensor.untyped_storage())
        return tree_map_only(torch.Tensor, lambda out: originals.get(id(out), out), result)


def _tensors_among(arguments: Iterable[Any]) -> list[torch.Tensor]:
    """An operator's arguments nest only in lists. This is ten times faster than torch's pytree."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            tensors.append(argument)
        elif isinstance(argument, list | tuple):
            tensors += _tensors_among(argument)
    return tensors


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    with torch._C._DisableTorchDispatch():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _without_masks(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Real boolean masks as positions, since the shape of the result depends on their values."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            positions += index.nonzero(as_tuple=True)
        else:
            positions.append(index)
    return [None if index is None else _as_meta(index) for index in positions]


def _broadcasts_to_large(op: Any, tensors: list[torch.Tensor]) -> bool:
    """Whether small operands broadcast to something large, as positions do to a causal mask."""
    if len(tensors) < 2 or torch.Tag.pointwise not in op.tags:
        return False
    rank = max(tensor.dim() for tensor in tensors)
    shapes = [(1,) * (rank - tensor.dim()) + tuple(tensor.shape) for tensor in tensors]
    elements = math.prod(map(max, zip(*shapes, strict=True)))
    return elements > max(SMALL_ELEMENTS, *(tensor.numel() for tensor in tensors))
