"""The float64 values behind the tensors of one run."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final

import torch

from kernelgauge.bridge.memory import elements_of
from kernelgauge.model.op import dtype_name

WIDER: Final = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.float64: torch.float64,
    torch.complex64: torch.complex128,
    torch.complex128: torch.complex128,
}
"""Integers and floats of 8 bits or fewer are missing: their rounding is what the op means."""

# From the base class, since the fake GPU's stand-ins look at their caller each time.
_to: Final = torch._C.TensorBase.to
_is_meta: Final = vars(torch._C.TensorBase)["is_meta"].__get__
_REAL: Final = {dtype: dtype.to_real() for dtype in WIDER}


@dataclass(frozen=True)
class Trail:
    """A tensor's part in attention, as the rules of noise have followed it."""

    shift: float = 0.0  # 1 plus the size of what was subtracted to make it, if anything was
    scores: float = 0.0  # it is made of exponentials of scores that were this large
    weights: torch.Tensor | None = None  # it is V, and was multiplied by this P
    drift: torch.Tensor | None = None  # it comes from dP, and dS is off by this


@dataclass(slots=True)
class Shadow:
    values: torch.Tensor  # covers the storage densely, in any shape
    dtype: torch.dtype  # of the storage's elements
    nbytes: int  # of the storage
    mirrors: bool = True  # the storage holds these values, rounded to the nearest
    computed: bool = False  # arithmetic made it, so an implementation had to round it
    statistic: bool = False  # it comes from reductions alone, like a mean
    forward: bool = True  # it was made before the backward pass
    trail: Trail = Trail()

    @property
    def memory(self) -> torch.Tensor:
        """One float64 for each element of the storage."""
        return self.values.as_strided((self.nbytes // self.dtype.itemsize,), (1,), 0)


def has_shadow(tensor: torch.Tensor) -> bool:
    return tensor.dtype in WIDER and tensor.layout is torch.strided and not _is_meta(tensor)


class Shadows:
    """Call its methods while no dispatch mode is active."""

    def __init__(self, on_outside: Callable[[torch.UntypedStorage, Shadow], None]) -> None:
        """`on_outside` is shown each storage that is met and is neither an input nor a result."""
        self._on_outside = weakref.WeakMethod(on_outside)
        # By the identity of the storage. A WeakKeyDictionary would cost a tenth of each operator.
        self._entries: dict[int, tuple[Shadow, weakref.ref[torch.UntypedStorage]]] = {}

    def get(self, storage: torch.UntypedStorage) -> Shadow | None:
        entry = self._entries.get(id(storage))
        return entry[0] if entry is not None and entry[1]() is storage else None

    def dtype_name_of(self, storage: torch.UntypedStorage) -> str:
        """The dtype for which the storage has a shadow. It is empty if there is none."""
        shadow = self.get(storage)
        return dtype_name(shadow.dtype) if shadow else ""

    def _put(self, storage: torch.UntypedStorage, shadow: Shadow) -> None:
        key, shadows = id(storage), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := shadows()) is not None:
                alive._entries.pop(key, None)

        self._entries[key] = shadow, weakref.ref(storage, forget)

    def drop(self, storage: torch.UntypedStorage) -> None:
        self._entries.pop(id(storage), None)

    def storages(self) -> list[torch.UntypedStorage]:
        found = [reference() for _, reference in list(self._entries.values())]
        return [storage for storage in found if storage is not None]

    def of(self, tensor: torch.Tensor) -> Shadow:
        return self.of_storage(tensor.untyped_storage(), _REAL[tensor.dtype])

    def of_storage(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, *, is_trusted: bool = False
    ) -> Shadow:
        old = self.get(storage)
        if old is not None and old.dtype is dtype and old.nbytes == storage.nbytes():
            return old
        memory = elements_of(storage, dtype).to(torch.float64, copy=True)
        shadow = Shadow(memory, dtype, storage.nbytes())
        self._put(storage, shadow)
        if old is not None and old.dtype is dtype:  # the storage was resized
            kept = min(len(memory), len(old.memory))
            memory[:kept] = old.memory[:kept]
        elif not is_trusted and (on_outside := self._on_outside()) is not None:
            on_outside(storage, shadow)
        return shadow

    def trust(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take the tensors' values for the true ones, as those of an input are."""
        for tensor in tensors:
            if has_shadow(tensor):
                self.of_storage(tensor.untyped_storage(), _REAL[tensor.dtype], is_trusted=True)

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """The shadow, laid out as `tensor` is."""
        shadow = self.of(tensor)
        values = shadow.values
        if shadow.dtype is not tensor.dtype:
            memory = shadow.memory
            values = memory[: len(memory) // 2 * 2].view(torch.complex128)
        view = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if tensor.is_conj():
            return view.conj()
        return -view if tensor.is_neg() else view

    def visible(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A tensor of `dtype` that has `wide` for its shadow."""
        tensor = _to(wide, dtype, False, True)
        if tensor.stride() != wide.stride() or wide.storage_offset() or wide.is_conj():
            wide = torch.empty_like(tensor, dtype=wide.dtype).copy_(wide)
        if _REAL[dtype] is not dtype:
            wide = torch.view_as_real(wide)
        storage = tensor.untyped_storage()
        self._put(storage, Shadow(wide, _REAL[dtype], storage.nbytes()))
        return tensor
