"""Which runs of a kernel get guard bands, and their inputs between those."""

from collections.abc import Callable
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.op import Op
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.sides import Outputs

Fills = Callable[[int], bridge.Fill]

_RESIZES: Final = "no guard bands, since it resizes a tensor: a stray access may go unseen"

# Kernels by id, each kept alive so that its id is not used again.
_emulated: dict[int, object] = {}
_resizing: dict[int, object] = {}


def all_with(fill: bridge.Fill) -> Fills:
    return lambda _: fill


class Bands:
    """Those of one run. Where it has none, the methods make plain copies and find nothing."""

    def __init__(self, op: Op, sample: Sample, platform: Platform, fills: Fills | None) -> None:
        self._kernel, self._platform = op.kernel, platform
        is_needed = platform.is_hardware or id(op.kernel) not in _emulated
        # The test of a guarantee rearranges the call, and its case has passed with bands.
        is_needed &= sample.case.guarantee is None
        resizes = id(op.kernel) in _resizing
        self.notes = (_RESIZES,) * (is_needed and resizes)
        has_any = is_needed and not resizes
        fills = fills or all_with(bridge.Fill.NAN)
        self._bands = bridge.GuardBands(platform.device, fills) if has_any else None

    @property
    def names(self) -> list[str]:
        """Of the tensors that have had bands, in order."""
        return self._bands.names if self._bands else []

    def mode(self) -> bridge.Banding | None:
        return bridge.Banding(self._bands) if self._bands else None

    def inputs(self, given: dict[str, Any]) -> dict[str, Any]:
        return self._copy(given, "input ")

    def upstream(self, name: str, grad: torch.Tensor) -> torch.Tensor:
        return self._copy(grad, f"the upstream gradient of {name}")

    def _copy(self, tree: Any, prefix: str) -> Any:
        if (bands := self._bands) is None:
            return private_copy(tree)
        return private_copy(tree, None, lambda path, one: bands.copy(one, prefix + path))

    def fault(self, outputs: Outputs | None) -> KernelFault | None:
        if self._bands is None:
            return None
        live = tensors(outputs.live if outputs else {}).items()
        names = {one.untyped_storage(): at for at, one in live if one.layout == torch.strided}
        return self._bands.fault(names)

    def learn(self, launched: bool, error: BaseException | None) -> bool:
        """Call this after a run. Whether the bands stopped it, so that it must be repeated.

        A storage between bands cannot grow. The emulator needs none, as it checks each access.
        """
        if launched and not self._platform.is_hardware:
            _emulated[id(self._kernel)] = self._kernel
        if is_stopped := self._bands is not None and "not resizable" in str(error):
            _resizing[id(self._kernel)] = self._kernel
        return is_stopped
