"""Name the arguments of a real call, and copy them before the call can change them."""

import contextlib
import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch

from kernelgauge.bridge.memory import span_of
from kernelgauge.generate.copies import dress_like, map_tensors, private_copy, raw_bytes, tensors
from kernelgauge.model.errors import UsageError
from kernelgauge.model.tree import leaves, map_leaves
from kernelgauge.workers.command.functions import signature_of

_ALIGNMENT: Final = (
    256  # bytes. A copy keeps each address modulo this, as kernels specialise on it.
)
_MOST_SPARE_BYTES: Final = 1024  # A storage with more than this beside its views is cut to them.


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    signature = signature_of(function)
    return signature.parameters if signature else {}


def positional_names(function: Any) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, parameter in parameters_of(function).items() if parameter.kind in kinds]


def named_arguments(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The arguments by name, and the names of those that were passed by position."""
    positional = tuple(names[at] if at < len(names) else f"arg{at}" for at in range(len(args)))
    for name in positional:
        if name in kwargs:
            raise UsageError(f"the argument `{name}` is given both by position and by name")
    return {**dict(zip(positional, args, strict=True)), **kwargs}, positional


def _is_a_plain_view(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and tensor.numel() > 0


def _spans(given: Any) -> dict[torch.UntypedStorage, tuple[int, int]]:
    """The bytes of each storage that its views reach, from the first to past the last."""
    spans: dict[torch.UntypedStorage, tuple[int, int]] = {}
    for tensor in filter(_is_a_plain_view, tensors(given).values()):
        start, end = span_of(tensor)
        first, last = spans.get(tensor.untyped_storage(), (start, end))
        spans[tensor.untyped_storage()] = min(first, start), max(last, end)
    return spans


def copied(given: Any) -> Any:
    """Like `private_copy`, but a batch that is a view of a data set leaves the rest behind."""
    spans = _spans(given)
    cut: dict[torch.UntypedStorage, torch.Tensor] = {}

    def trimmed(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if (
            tensor.is_conj() or tensor.is_neg()
        ):  # These are flags of the view, and not in its bytes.
            return dress_like(tensor.detach().resolve_conj().resolve_neg(), tensor)
        if not _is_a_plain_view(tensor):
            return tensor
        storage = tensor.untyped_storage()
        start, end = spans[storage]
        if storage.nbytes() - (end - start) <= _MOST_SPARE_BYTES:
            return tensor
        lead = start % _ALIGNMENT
        if storage not in cut:
            cut[storage] = raw_bytes(tensor).new_zeros(lead + end - start)
            cut[storage][lead:] = raw_bytes(tensor)[start:end]
        offset = tensor.storage_offset() - (start - lead) // tensor.itemsize
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        view.set_(cut[storage].untyped_storage(), offset, tensor.shape, tensor.stride())
        return dress_like(view, tensor)

    with torch.inference_mode(False):
        return private_copy(map_tensors(trimmed, given))


def with_copied_objects(inputs: dict[str, Any]) -> dict[str, Any]:
    """Copy each argument that is no tensor and may have state, such as a cache or a generator.

    One that cannot be copied, such as a process group, stays as it is.
    """
    memo: dict[int, Any] = {id(tensor): tensor for tensor in tensors(inputs).values()}

    def copy_of(_: str, leaf: Any) -> Any:
        if not callable(leaf):
            with contextlib.suppress(TypeError, RuntimeError, copy.Error):
                return copy.deepcopy(leaf, memo)
        return leaf

    plain = (torch.Tensor, bool, int, float, str, type(None))
    if all(isinstance(leaf, plain) for leaf in leaves(inputs).values()):
        return inputs
    return map_leaves(copy_of, inputs)
