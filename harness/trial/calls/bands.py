"""The guard bands of one kernel run, and its inputs between them."""

from collections.abc import Callable
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.errors import KernelFault

Fills = Callable[[int], bridge.Fill]
"""Says what the bands of a tensor hold, given its number in the order of banding."""


def all_with(fill: bridge.Fill) -> Fills:
    return lambda _: fill


class Bands:
    """Guard bands for one kernel run.

    With no `fills` they are off: inputs are copied normally, and no fault is reported.
    """

    def __init__(self, device: torch.device, fills: Fills | None) -> None:
        self._bands = bridge.GuardBands(device, fills) if fills else None
        self._input_paths: dict[str, str] = {}  # by the name that messages use

    @property
    def cover_all(self) -> bool:
        """Whether every tensor of the run had them."""
        return self._bands is not None and not self._bands.left_one_out

    @property
    def names(self) -> list[str]:
        """What messages call each tensor that has had bands, in order."""
        return self._bands.names if self._bands else []

    def mode(self) -> bridge.Banding | None:
        return bridge.Banding(self._bands) if self._bands else None

    def inputs(self, given: dict[str, Any]) -> dict[str, Any]:
        self._input_paths |= {f"input {path}": path for path in tensors(given)}
        return self._copy(given, "input ")

    def subject_of(self, name: str) -> str:
        """The subject of a finding about one of the `names`: for an input, that is its path."""
        return self._input_paths.get(name, name)

    def upstream(self, name: str, grad: torch.Tensor) -> torch.Tensor:
        return self._copy(grad, f"the upstream gradient of {name}")

    def _copy(self, tree: Any, prefix: str) -> Any:
        if (bands := self._bands) is None:
            return private_copy(tree)
        return private_copy(tree, None, lambda path, tensor: bands.copy(tensor, prefix + path))

    def fault(self, outputs: Outputs | None) -> KernelFault | None:
        if self._bands is None:
            return None
        live = tensors(outputs.live if outputs else {}).items()
        names = {
            tensor.untyped_storage(): name
            for name, tensor in live
            if tensor.layout == torch.strided
        }
        return self._bands.fault(names)
