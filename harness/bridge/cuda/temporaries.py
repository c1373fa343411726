"""Tell when an extension has let go of a tensor that it made.

The harness holds each until the call ends. A card's allocator would give its memory to the next
allocation, so a pointer that the extension has kept to it dangles from then on.
"""

from collections import Counter
from typing import Final

import torch

_MOST_FOLLOWED: Final = 64  # the latest ones, since each allocation looks at them all


def holders_of(tensor: torch.Tensor) -> int:
    """How many references C++ counts to the tensor. Python's object is one of them."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def _is_dead(storage: torch.UntypedStorage, tensors: dict[int, torch.Tensor]) -> bool:
    """Python's object is one holder of each tensor and of the storage. A view holds its base."""
    if torch._C._storage_Use_Count(storage._cdata) > len(tensors) + 1:
        return False
    views = Counter(tensor._base._cdata for tensor in tensors.values() if tensor._base is not None)
    return all(holders_of(tensor) <= 1 + views[key] for key, tensor in tensors.items())


class Temporaries:
    def __init__(self) -> None:
        # All the tensors of each storage that Python knows, by the address of the C++ object.
        self._tensors: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}

    def add(self, tensor: torch.Tensor) -> None:
        """Follow a tensor that an operator has just allocated."""
        if len(self._tensors) == _MOST_FOLLOWED:
            del self._tensors[next(iter(self._tensors))]
        self._tensors[tensor.untyped_storage()] = {tensor._cdata: tensor}

    def add_view(self, tensor: torch.Tensor) -> None:
        if (tensors := self._tensors.get(tensor.untyped_storage())) is not None:
            tensors[tensor._cdata] = tensor

    def take_dead(self) -> list[torch.UntypedStorage]:
        dead = [storage for storage, tensors in self._tensors.items() if _is_dead(storage, tensors)]
        for storage in dead:
            del self._tensors[storage]
        return dead
