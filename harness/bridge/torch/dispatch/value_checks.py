"""Raise on the host where one of torch's CUDA kernels would trip a device assert.

A CPU raises an ordinary error for an index out of range or a probability above 1. A card asserts
instead, which ends the process's CUDA context. The checks here read back only the extremes of a
tensor, and never copy the table that an index points into.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final

import torch
from torch.utils._pytree import tree_map

from kernelgauge.bridge.torch.dispatch.mode import PassiveMode
from kernelgauge.bridge.torch.dispatch.operators import flat, operator

_Arguments = Mapping[str, Any]  # by their names in the operator's schema

_INDEX_DTYPES: Final = (torch.int32, torch.int64)
_MOST_BYTES_TO_TRY: Final = 64 << 20


def _require_within(what: str, values: torch.Tensor, low: float, high: float) -> None:
    """NaN is within no range."""
    if not values.numel():
        return
    for extreme in torch.stack(torch.aminmax(values.detach())).tolist():
        if not low <= extreme <= high:
            raise RuntimeError(f"{what} must lie in [{low}, {high}], but one is {extreme}")


def _require_indices(index: torch.Tensor, size: int, *, wraps: bool = False) -> None:
    if index.dtype in _INDEX_DTYPES:
        _require_within("indices", index, -size if wraps else 0, size - 1)


def _advanced_index(given: _Arguments) -> None:
    table, dim = given["self"], 0
    if not all(tensor.numel() for tensor in flat([table, given["indices"]])):
        return  # No element is addressed.
    for index in given["indices"]:
        if index is not None and index.dtype not in _INDEX_DTYPES:
            dim += index.dim()  # It is a mask.
            continue
        if index is not None and dim < table.dim():
            _require_indices(index, table.size(dim), wraps=True)
        dim += 1


def _index_along_dim(given: _Arguments, *, wraps: bool = False) -> None:
    table = given["self"]
    if table.numel():
        size = table.size(given["dim"]) if table.dim() else 1
        _require_indices(given["index"], size, wraps=wraps)


def _flat_index(given: _Arguments) -> None:
    _require_indices(given["index"], given["self"].numel(), wraps=True)


def _embedding(given: _Arguments) -> None:
    _require_indices(given["indices"], len(given["weight"]))


def _class_labels(given: _Arguments) -> None:
    scores, target = given["self"], given["target"]
    classes = scores.size(min(scores.dim() - 1, 1))
    if classes:
        _require_indices(target.masked_fill(target == given["ignore_index"], 0), classes)


def _binary_cross_entropy(given: _Arguments) -> None:
    _require_within("inputs", given["self"], 0, 1)
    _require_within("targets", given["target"], 0, 1)


def _bernoulli(given: _Arguments) -> None:
    if isinstance(probabilities := given.get("p", given["self"]), torch.Tensor):
        _require_within("probabilities", probabilities, 0, 1)


def _multinomial(given: _Arguments) -> None:
    weights = given["self"]
    _require_within("weights", weights, 0, torch.finfo(weights.dtype).max)
    if weights.numel() and not weights.any(-1).all():
        raise RuntimeError("the weights of a row are all zero")


def _not_negative(name: str) -> Callable[[_Arguments], None]:
    def check(given: _Arguments) -> None:
        if isinstance(given.get(name), torch.Tensor):
            _require_within(f"the values of `{name}`", given[name], 0, torch.inf)

    return check


def _repeat_interleave(given: _Arguments) -> None:
    repeats, size = given["repeats"], given["output_size"]
    _require_within("repeats", repeats, 0, torch.inf)
    if size is not None and int(repeats.sum()) != size:
        raise RuntimeError("`output_size` is not the sum of the repeats")


def _masked_scatter(given: _Arguments) -> None:
    mask = torch.broadcast_tensors(given["mask"], given["self"])[0]
    if int(mask.count_nonzero()) > given["source"].numel():
        raise RuntimeError("the mask selects more elements than the source has")


def _assertion(given: _Arguments) -> None:
    if not given["self"].all():
        raise RuntimeError(given.get("assert_msg") or "the value is zero")


_CHECKS: Final[dict[str, Callable[[_Arguments], None]]] = {
    **dict.fromkeys(("index", "_unsafe_index"), _advanced_index),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), _advanced_index),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _index_along_dim),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _index_along_dim),
    "index_fill": lambda given: _index_along_dim(given, wraps=True),
    **dict.fromkeys(("take", "put"), _flat_index),
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _embedding),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _class_labels),
    "binary_cross_entropy": _binary_cross_entropy,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "poisson": _not_negative("self"),
    "normal": _not_negative("std"),
    "repeat_interleave": _repeat_interleave,
    "masked_scatter": _masked_scatter,
    **dict.fromkeys(("_assert_async", "_functional_assert_async"), _assertion),
}


def _is_aten(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload) and func.namespace == "aten"


def check_values(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if the operator is known to assert on these arguments, and they are on a card."""
    check = _CHECKS.get(operator(func).name) if _is_aten(func) else None
    if check is None or operator(func).composite:
        return
    tensors = flat([*args, *kwargs.values()])
    is_plain = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
    if not (is_plain and any(tensor.is_cuda for tensor in tensors)):
        return
    given = dict(kwargs)
    for at, argument in enumerate(func._schema.arguments):
        given.setdefault(argument.name, args[at] if at < len(args) else argument.default_value)
    try:
        check(given)
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # It is the card's own, such as a lack of memory.
            raise
        raise RuntimeError(f"{func}: {error}") from None


def _to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def _try_on_host(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Let the CPU's form of an operator refuse copies of its arguments, if those are small."""
    if not _is_aten(func) or operator(func).is_view or torch.Tag.pointwise in func.tags:
        return
    tensors = flat([*args, *kwargs.values()])
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    if size > _MOST_BYTES_TO_TRY or not any(tensor.is_cuda for tensor in tensors):
        return
    args, kwargs = tree_map(_to_host, (args, kwargs))
    # An operator that is not implemented exists only for a card.
    with torch.random.fork_rng(devices=[]), contextlib.suppress(NotImplementedError):
        func(*args, **kwargs)


class _ValueChecks(PassiveMode):
    def __init__(self, tries_all: bool) -> None:
        super().__init__()
        self._tries_all = tries_all

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        check_values(func, args, kwargs)
        if self._tries_all:
            _try_on_host(func, args, kwargs)
        return func(*args, **kwargs)


@contextlib.contextmanager
def raising_as_on_a_cpu(device: torch.device, *, tries_all: bool = False) -> Iterator[None]:
    """Apply `check_values` inside. An assert that gets past it is raised at the block's end.

    With `tries_all`, operators that have no check are first run on the host, which is slow.
    """
    if device.type != "cuda":
        yield
        return
    with _ValueChecks(tries_all):
        yield
    torch.cuda.synchronize(device)
