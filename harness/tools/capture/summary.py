"""Summarise an argument of a call. Only small integer tensors have their data recorded."""

import dataclasses
import enum
import math
import sys
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch

from kernelgauge.generate.copies import same_bits
from kernelgauge.model.op import dtype_name
from kernelgauge.tools.capture.seen import Seen, SeenGroup, SeenTensor, SeenValue

_MOST_SORTED: Final = 1 << 22  # integers; more than these are data, not indices
_MOST_KEPT: Final = 1024  # integers, for a declaration to list
_LEAST_ROWS: Final = 4  # With fewer, norms or sums of 1 could be chance.
_NEAR_ONE: Final = 0.01  # This allows for the rounding of bfloat16.


def _of_integers(flat: torch.Tensor) -> dict[str, Any]:
    padding, kept = None, tuple(flat.tolist()) if len(flat) <= _MOST_KEPT else ()
    if flat.max() >= 0 and len(negatives := flat[flat < 0][:_MOST_SORTED].unique()) == 1:
        padding, flat = int(negatives), flat[flat >= 0]
    is_short = len(flat) <= _MOST_SORTED
    return {
        "low": int(flat.min()),
        "high": int(flat.max()),
        "padding": padding,
        "is_sorted": is_short and bool((flat.diff() >= 0).all()),
        "is_distinct": is_short and len(flat.unique()) == len(flat),
        "is_distinct_but_zeros": is_short and len(flat[flat > 0].unique()) == int((flat > 0).sum()),
        "integers": kept,
        "total": int(flat.sum()),
        "longest_step": int(flat.diff().max()) if is_short and len(flat) > 1 else 0,
    }


def _row_rule(values: torch.Tensor) -> str:
    if values.dim() < 2 or values.shape[-1] < 2 or values.numel() < _LEAST_ROWS * values.shape[-1]:
        return ""
    if (values.norm(dim=-1) - 1).abs().max() < _NEAR_ONE:
        return "unit"
    if values.min() >= 0 and (values.sum(-1) - 1).abs().max() < _NEAR_ONE:
        return "sum"
    return ""


def _matrix_rule(values: torch.Tensor) -> str:
    if values.dim() < 2 or not _LEAST_ROWS <= values.shape[-1] == values.shape[-2]:
        return ""
    above, below = bool(values.triu(1).any()), bool(values.tril(-1).any())
    if above == below:
        is_symmetric = above and values.min() < values.max() and torch.equal(values, values.mT)
        return "symmetric" if is_symmetric else ""
    strictly = "" if values.diagonal(0, -2, -1).any() else "strictly "
    return strictly + ("upper" if above else "lower")


def _of_mask(tensor: torch.Tensor) -> dict[str, bool]:
    rows = torch.atleast_1d(tensor.detach().float())
    is_binary = bool(((rows == 0) | (rows == 1)).all())
    is_padded = is_binary and bool(rows[..., 0].all() and (rows.diff() <= 0).all())
    return {"is_binary": is_binary, "is_padded_mask": is_padded}


def _of_tensor(tensor: torch.Tensor) -> SeenTensor:
    facts: dict[str, Any] = {}
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if tensor.numel() and not is_float:
        facts = _of_integers(tensor.detach().flatten().long())
    elif tensor.numel() and not tensor.is_complex():
        values = tensor.detach().float().nan_to_num(0, 0, 0)
        facts = {"low": float(values.min()), "high": float(values.max())}
        facts["rule"] = _row_rule(values) or _matrix_rule(values)
    if facts and 0 <= facts["low"] <= facts["high"] <= 1:
        facts |= _of_mask(tensor)
    return SeenTensor(
        tuple(tensor.shape),
        tensor.stride(),
        dtype_name(tensor.dtype),
        is_float,
        tensor.is_contiguous(),
        tensor.requires_grad and torch.is_grad_enabled(),
        not tensor.is_cuda,
        **facts,
    )


def _importable(value: Any) -> SeenValue | None:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if module in (None, "__main__") or module not in sys.modules:
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    return SeenValue(f"{module}.{name}", module) if found is value else None


def _of_value(value: Any) -> SeenValue:
    if isinstance(value, enum.Enum) and (kind := _importable(type(value))):
        return SeenValue(f"{kind.code}[{value.name!r}]", kind.module)
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is float and not math.isfinite(value):
        return SeenValue(f'float("{value}")')
    if type(value) in (bool, int, float, str, bytes):
        return SeenValue(repr(value), integer=value if type(value) is int else None)
    if isinstance(value, torch.dtype):
        return SeenValue(str(value), "torch")
    if isinstance(value, torch.device):
        return SeenValue("make.device")
    return _importable(value) or SeenValue("None", unknown=type(value).__qualname__)


def summarise(value: Any) -> Callable[[], Seen]:
    """Call this before the kernel, and its result afterwards, to learn which tensors changed."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        seen, before = _of_tensor(value), value.detach().clone()
        return lambda: dataclasses.replace(seen, changed=not same_bits(value, before))
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    if is_record and not isinstance(value, type) and (kind := _importable(type(value))):
        names = getattr(value, "_fields", None) or [
            f.name for f in dataclasses.fields(value) if f.init
        ]
        group = SeenGroup(f"{kind.code}(", ")", (), kind.module)
        items = [(f"{name}=", getattr(value, name)) for name in names]
    elif isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        group, items = (
            SeenGroup("{", "}", ()),
            [(f"{key!r}: ", item) for key, item in value.items()],
        )
    elif isinstance(value, list | tuple):
        ends = "[]" if isinstance(value, list) else ("(", ",)" if len(value) == 1 else ")")
        group, items = SeenGroup(ends[0], ends[1], ()), [("", item) for item in value]
    else:
        plain = None if value is None else _of_value(value)
        return lambda: plain
    later = [(key, summarise(item)) for key, item in items]
    return lambda: dataclasses.replace(group, items=tuple((key, finish()) for key, finish in later))
