"""Where each storage appears to be. One with no entry here is on the first GPU."""

from enum import Enum
from weakref import WeakKeyDictionary

import torch

from kernelgauge.bridge.memory import storage_of


class Place(Enum):
    GPU = "cuda:0"
    SECOND_GPU = "cuda:1"
    HOST = "the host"  # from `.cpu()`
    # Made with no device. Where host memory is not kept apart, it passes for being on the GPU.
    UNPLACED = "the host, since it was made with no `device=`"
    PINNED = "pinned host memory"  # likewise, but a kernel can reach it

    @property
    def is_host(self) -> bool:
        return self not in ON_GPUS


ON_GPUS = (Place.GPU, Place.SECOND_GPU)  # by index

_places: WeakKeyDictionary[torch.UntypedStorage, Place] = WeakKeyDictionary()


def place_of(tensor: torch.Tensor) -> Place:
    storage = storage_of(tensor) if _places else None
    return Place.GPU if storage is None else _places.get(storage, Place.GPU)


def put(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    if (storage := storage_of(tensor)) is not None:
        if place is not Place.GPU:
            _places[storage] = place
        elif _places:
            _places.pop(storage, None)
    return tensor
