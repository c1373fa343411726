"""Cases and their inputs as JSON, with the tensors' memory set aside. Nothing is pickled."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.generate.copies import raw_bytes
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.values import ALL_VALUES
from kernelgauge.model.case import Case, TensorSpec
from kernelgauge.model.errors import UsageError
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op, dtype_name, without_addresses
from kernelgauge.model.options import Size
from kernelgauge.model.tree import leaves, map_leaves

MOST_ELEMENTS: Final = 1 << 28  # in one view: a few expanded bytes could otherwise fill the memory
_SEARCHED_FOR_A_PARAM: Final = 500
# Fields of a case that are stored under their own names.
_INTEGERS: Final = ("seed", "frozen", "unused", "config")
_FLAGS: Final = ("first_call", "second_call", "resync")


class Opaque:
    """Stands for a value that JSON cannot hold, such as a function or a module."""

    def __init__(self, label: str, contents: Mapping[str, Any], choice: int | None = None) -> None:
        self.label, self.contents, self.choice = label, contents, choice

    def __repr__(self) -> str:
        return self.label


def label_of(value: Any) -> str:
    return without_addresses(repr(value))[:200]


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype of this torch")
    return dtype


class Encoder:
    def __init__(self) -> None:
        self.memories: dict[str, torch.Tensor] = {}
        self.views: list[dict[str, Any]] = []
        self._memory_of: dict[torch.UntypedStorage, str] = {}
        self._view_of: dict[torch.Tensor, int] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is float:
            return {"float": repr(value)}
        if kind in (list, tuple, torch.Size):
            return {"list" if kind is list else "tuple": [self(item) for item in value]}
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {"dict": [[key, self(item)] for key, item in value.items()]}
        if kind is torch.dtype:
            return {"dtype": dtype_name(value)}
        if kind is torch.device:
            return {"device": value.type}
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return {"tensor": self._view(value)}
        return self.other(value)

    def other(self, value: Any) -> Any:
        """A value that JSON cannot hold. The builder makes it again."""
        inside = {path: self(leaf) for path, leaf in leaves(value).items() if leaf is not value}
        return {"opaque": label_of(value), "contents": inside}

    def _view(self, tensor: torch.Tensor) -> int:
        if tensor not in self._view_of:
            storage = tensor.untyped_storage()
            if storage not in self._memory_of:
                key = self._memory_of[storage] = f"memory.{len(self.memories)}"
                self.memories[key] = raw_bytes(tensor).to("cpu", copy=True)
            self._view_of[tensor] = len(self.views)
            self.views.append(
                {
                    "memory": self._memory_of[storage],
                    "dtype": dtype_name(tensor.dtype),
                    "shape": list(tensor.shape),
                    "strides": list(tensor.stride()),
                    "offset": tensor.storage_offset(),
                    "device": tensor.device.type,
                    "requires_grad": tensor.requires_grad,
                    "parameter": isinstance(tensor, torch.nn.Parameter),
                }
            )
        return self._view_of[tensor]

    def case(self, op: Op, case: Case) -> dict[str, Any]:
        params = {name: self(value) for name, value in case.params.items()}
        for name, value in params.items():
            if isinstance(value, dict) and "opaque" in value and isinstance(op.params[name], tuple):
                matches = (
                    at for at, choice in enumerate(op.params[name]) if choice is case.params[name]
                )
                value["choice"] = next(matches, None)
        return {name: getattr(case, name) for name in (*_INTEGERS, *_FLAGS)} | {
            "params": params,
            "guarantee": case.guarantee,
            **({"tuned_by": self.case(op, case.tuned_by)} if case.tuned_by else {}),
            "dtype": dtype_name(case.dtype),
            "looks": [[spec.values, spec.layout] for spec in case.specs],
            "upstream": [[spec.values, spec.layout] for spec in case.upstream],
        }


@dataclass
class Decoder:
    """Raises KeyError, TypeError, ValueError or IndexError where the JSON is not what it seems."""

    views: list[dict[str, Any]]
    memories: Mapping[str, torch.Tensor]
    device: torch.device  # takes the place of the device that the case ran on
    ran_on: str = "cpu"

    def __post_init__(self) -> None:
        self._placed: dict[str, torch.Tensor] = {}
        self._tensors = [self._tensor(view) for view in self.views]

    def _here(self, device: str) -> torch.device:
        # A tensor that a GPU run kept on the host stays there.
        return torch.device("cpu") if device == "cpu" != self.ran_on else self.device

    def _tensor(self, view: dict[str, Any]) -> torch.Tensor:
        dtype, key = named_dtype(view["dtype"]), view["memory"]
        shape, strides, offset = view["shape"], view["strides"], view["offset"]
        if not all(type(n) is int and 0 <= n < 1 << 62 for n in (*shape, *strides, offset)):
            raise ValueError("a tensor has a size or stride that is no whole number")
        if math.prod(max(n, 1) for n in shape) > MOST_ELEMENTS:
            raise ValueError(f"a tensor of shape {shape} is too large")
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if 0 not in shape and (last + 1) * dtype.itemsize > self.memories[key].nbytes:
            raise ValueError("a tensor reaches past its memory")
        if key not in self._placed:
            self._placed[key] = self.memories[key].to(self._here(view["device"]), copy=True)
        memory = self._placed[key]
        tensor = torch.empty(0, dtype=dtype, device=memory.device)
        tensor.set_(memory.untyped_storage(), offset, shape, strides)
        if view["parameter"]:
            return torch.nn.Parameter(tensor, view["requires_grad"])
        return tensor.requires_grad_(view["requires_grad"])

    def __call__(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"float": text}:
                return float(text)
            case {"list": items}:
                return [self(item) for item in items]
            case {"tuple": items}:
                return tuple(self(item) for item in items)
            case {"dict": pairs}:
                return {key: self(item) for key, item in pairs}
            case {"dtype": name}:
                return named_dtype(name)
            case {"device": name}:
                return self._here(name)
            case {"tensor": index}:
                return self._tensors[index]
            case {"opaque": label, "contents": contents}:
                inside = {path: self(leaf) for path, leaf in contents.items()}
                return Opaque(str(label), inside, node.get("choice"))
        raise ValueError(f"unknown value {str(node)[:60]}")

    def case(self, node: Mapping[str, Any]) -> Case:
        def specs(pairs: Any) -> tuple[TensorSpec, ...]:
            if not pairs or not all(v in ALL_VALUES and layout in LAYOUTS for v, layout in pairs):
                raise ValueError("unknown kind of values or layout")
            return tuple(TensorSpec(*pair) for pair in pairs)

        plain: dict[str, Any] = {name: int(node[name]) for name in _INTEGERS}
        plain |= {name: bool(node[name]) for name in _FLAGS}
        return Case(
            params={name: self(value) for name, value in node["params"].items()},
            dtype=named_dtype(node["dtype"]),
            specs=specs(node["looks"]),
            upstream=specs(node["upstream"]),
            guarantee=Guarantee(node["guarantee"]) if node.get("guarantee") else None,
            tuned_by=self.case(node["tuned_by"]) if node.get("tuned_by") else None,
            **plain,
        )


def has_opaque(tree: Any) -> bool:
    return any(isinstance(leaf, Opaque) for leaf in leaves(tree).values())


def revive_params(op: Op, params: Mapping[str, Any]) -> dict[str, Any]:
    """Look up, among the op's choices, each param that could not be stored."""

    def revive(name: str, value: Any) -> Any:
        spec = op.params.get(name)
        if not has_opaque(value) or spec is None or isinstance(spec, Size):
            return value
        from kernelgauge.model.strategies import draw

        options = spec if isinstance(spec, tuple) else draw(spec, _SEARCHED_FOR_A_PARAM, 0)
        with contextlib.suppress(AttributeError, IndexError, TypeError):
            options = [options[value.choice], *options]
        return next((option for option in options if label_of(option) == label_of(value)), value)

    return {name: revive(name, value) for name, value in params.items()}


def revive_inputs(stored: Any, rebuilt: Any, path: str = "") -> Any:
    """`stored`, with each value that could not be stored taken from a new run of the builder.

    The tensors inside such a value, a module's weights for example, are still the stored ones.
    """
    if isinstance(stored, Opaque):
        contents = stored.contents

        def overlay(inner: str, leaf: Any) -> Any:
            return leaf if has_opaque(contents.get(inner)) else contents.get(inner, leaf)

        return map_leaves(overlay, rebuilt)
    if not has_opaque(stored):
        return stored
    try:
        if isinstance(stored, dict):
            return {key: revive_inputs(stored[key], rebuilt[key], str(key)) for key in stored}
        return type(stored)(revive_inputs(s, r, path) for s, r in zip(stored, rebuilt, strict=True))
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"the builder no longer makes the input {path} that is stored") from None
