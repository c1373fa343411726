"""Watch a solution's `__init__` operator by operator, and write weights into it as it runs.

A weight that is written right after the solution has initialised it reaches all that `__init__`
goes on to derive from it, such as a transposed copy or a folded scale.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.bridge.torch.dispatch.operators import flat, operator
from kernelgauge.tools.kernelbench.weights import Weight

# These set a tensor in place, whatever it held.
_OVERWRITING: Final = ("fill", "zero", "copy", "uniform", "normal")
_COPYING: Final = ("clone", "_to_copy", "copy")  # The source is their last tensor.

Place = tuple[torch.UntypedStorage, int, int]  # a storage, an offset and a count of elements
Moment = tuple[int, int]  # the number of an operator's call, and of one of its results


def place_of(tensor: torch.Tensor) -> Place:
    return tensor.untyped_storage(), int(tensor.storage_offset()), tensor.numel()


def is_dense_float(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return value.is_floating_point() and value.layout == torch.strided and not value.is_meta


@dataclass
class MadeTensor:
    """A tensor that `__init__` made, whether or not the solution keeps it."""

    moment: Moment  # at which it took the values that count
    operator: str
    shape: torch.Size
    equals: frozenset[str]  # the names of the weights whose initial values it had then
    is_combined: bool  # it was computed from several tensors
    is_parameter: bool = False
    original: "MadeTensor | None" = None  # the one that it is a copy of


def _is_derived(made: MadeTensor, earlier: MadeTensor) -> bool:
    """Whether arithmetic in place has folded something into a weight, and initialised none."""
    is_another_weight = bool(made.equals - earlier.equals) and not made.is_combined
    return bool(earlier.equals) and not is_another_weight


class _Counting(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._calls += 1
        given = list(filter(is_dense_float, flat([*args, *(kwargs or {}).values()])))
        results = flat([result])
        if operator(func).written:  # A write to a slice changes the whole tensor too.
            results += flat([tensor._base for tensor in results])
        for index, tensor in enumerate(filter(is_dense_float, results)):
            self._saw((self._calls, index), func, given, tensor)
        return result

    def _saw(self, moment: Moment, func: Any, given: list[torch.Tensor], new: torch.Tensor) -> None:
        raise NotImplementedError


class WeightSurvey(_Counting):
    """Lists the tensors that are made, and changes none."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__()
        self._weights = weights
        self.made: dict[Place, MadeTensor] = {}

    def _equals(self, tensor: torch.Tensor) -> Iterator[str]:
        for weight in self._weights:
            if weight.initial.numel() == tensor.numel():
                if torch.equal(weight.initial.to(tensor).flatten(), tensor.flatten()):
                    yield weight.name

    def _saw(self, moment: Moment, func: Any, given: list[torch.Tensor], new: torch.Tensor) -> None:
        about, place = operator(func), place_of(new)
        earlier = self.made.get(place)
        if not about.is_view or about.name == "lift_fresh":
            equals = frozenset(() if "empty" in about.name else self._equals(new))
            is_arithmetic = about.name not in _OVERWRITING
            made = MadeTensor(
                moment, about.name, new.shape, equals, is_arithmetic and len(given) > 1
            )
            if about.name in _COPYING and given:
                made.original = self.made.get(place_of(given[-1]))
            if earlier is None or not (is_arithmetic and _is_derived(made, earlier)):
                made.is_parameter = earlier is not None and earlier.is_parameter
                self.made[place] = made
        for tensor in given:
            if isinstance(tensor, torch.nn.Parameter) and place_of(tensor) in self.made:
                self.made[place_of(tensor)].is_parameter = True


class Giving(_Counting):
    """Writes each value at its moment, in a second run of the `__init__` that was surveyed."""

    def __init__(self, due: Mapping[Moment, tuple[MadeTensor, torch.Tensor]]) -> None:
        super().__init__()
        self.due = dict(due)  # what is left of it when the second run has gone another way
        self._from_weights: set[torch.UntypedStorage] = set()
        self._blank: set[torch.UntypedStorage] = set()

    def _saw(self, moment: Moment, func: Any, given: list[torch.Tensor], new: torch.Tensor) -> None:
        about, storage = operator(func), new.untyped_storage()
        if moment in self.due:
            made, value = self.due[moment]
            if (made.operator, made.shape) == (about.name, new.shape):
                new.detach().copy_(value.reshape(new.shape))
                self._from_weights.add(storage)
                del self.due[moment]
        if "empty" in about.name:
            self._blank.add(storage)
        elif not about.is_view:
            self._blank.discard(storage)
            if any(tensor.untyped_storage() in self._from_weights for tensor in given):
                self._from_weights.add(storage)

    def is_explained(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor was made from the given weights, or holds nothing yet."""
        return tensor.untyped_storage() in self._from_weights | self._blank
