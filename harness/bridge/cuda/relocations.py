"""Find the tensors among a kernel's parameters, which are only bytes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import torch

from kernelgauge.bridge.cuda.signatures import parameter_names
from kernelgauge.bridge.cuda.views import ViewExtent, holders_of
from kernelgauge.engines.ptx import PtxKernel

ADDRESS: Final = struct.Struct("<q")


@dataclass(frozen=True)
class Relocation:
    """An address among the parameters. It follows its tensor, should a mode swap or move that."""

    parameter: int
    offset: int  # in the parameter's bytes
    tensor: str  # its keyword in the call
    displacement: int  # in bytes, from the tensor's first element


def find_tensors(
    kernel: PtxKernel, parameters: Sequence[bytes], extents: list[ViewExtent]
) -> tuple[dict[str, torch.Tensor], tuple[Relocation, ...]]:
    """Tie each word of the parameters, those of structs too, to the views that it points into."""
    tensors: dict[str, torch.Tensor] = {}
    names: dict[ViewExtent, str] = {}
    relocations = []
    lowest = min((extent.storage.start for extent in extents), default=0)
    highest = max((extent.storage.stop for extent in extents), default=0)

    def name_of(extent: ViewExtent, wanted: str) -> str:
        if extent not in names:
            name = wanted if wanted not in tensors else f"{wanted} ({len(tensors) + 1})"
            names[extent], tensors[name] = name, extent.view.tensor
        return names[extent]

    others = []
    for at, (data, name) in enumerate(zip(parameters, parameter_names(kernel), strict=True)):
        for offset in range(0, len(data) - ADDRESS.size + 1, ADDRESS.size):
            [address] = ADDRESS.unpack_from(data, offset)
            if not lowest <= address <= highest or not (holders := holders_of(address, extents)):
                continue
            nearest, *rest = holders
            others += rest
            if len(data) == ADDRESS.size:
                names.pop(nearest, None)  # One tensor may be given for several parameters.
                tensor = name_of(nearest, name)
            else:
                tensor = name_of(nearest, nearest.view.name)
            relocations.append(Relocation(at, offset, tensor, address - nearest.addresses.start))
    for extent in others:
        name_of(extent, extent.view.name)
    return tensors, tuple(relocations)
