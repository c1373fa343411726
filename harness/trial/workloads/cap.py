"""The cap on the memory that one trial may take, and whether a case fits it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.size import WorkloadSize, size_of_inputs, with_reference
from kernelgauge.model.op import Op
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import memory
from kernelgauge.workers.devices import card_bytes

GIB: Final = 1 << 30
_ON_A_CPU: Final = 8 * GIB
_IN_THE_EMULATOR: Final = GIB  # here time runs out before memory does
_SHARE_OF_A_CARD: Final = 0.75  # the rest is for the other workers' small cases
_LEAST_ON_A_CARD: Final = 16 << 20
# The judge's peak, in float64 copies of each element of the outputs, of the inputs, and of all
# that the reference holds at once.
_COPIES: Final = (24, 4, 3)
BYTES_PER_ELEMENT: Final = 8 * sum(_COPIES)  # of an elementwise op
# A CPU's time is bounded along with its memory.
_FLOPS_PER_BYTE: Final = 16
_MOST_OPERATORS: Final = 20_000


@dataclass(frozen=True)
class Cap:
    most_bytes: int
    gpu: str  # the card that dry runs pass for
    bounds_time: bool

    @classmethod
    def on(cls, platform: Platform, asked_gib: float | None, *, is_emulated: bool) -> "Cap":
        if asked_gib is not None:
            most = int(asked_gib * GIB)
        elif platform.is_hardware:
            most = int(_SHARE_OF_A_CARD * card_bytes())
        else:
            most = _IN_THE_EMULATOR if is_emulated else _ON_A_CPU
        return cls(most, platform.gpu, not platform.is_hardware)

    def __str__(self) -> str:
        return f"the memory cap of {self.most_bytes / GIB:.3g} GiB"

    def within_free_memory(self, device: torch.device) -> "Cap":
        """A device may have less to spare than the cap allows. It is then halved, to vary less."""
        if device.type == "cuda":
            least, spare = _LEAST_ON_A_CARD, memory.spare_on_card(device)
        else:
            least, spare = GIB, memory.memory_budget()
        most = self.most_bytes
        while most > max(least, spare):
            most //= 2
        return Cap(most, self.gpu, self.bounds_time)

    def need(self, op: Op, params: Mapping[str, Any], dtype: torch.dtype) -> int | None:
        """The bytes that a trial takes, or None if it does not fit. This makes dry runs.

        A builder that needs values gives no estimate. Its case is tried, and stopped at the cap.
        """
        plan = DryRunPlan(op, params, dtype, self.gpu)
        if (size := size_of_inputs(plan)) is None:
            return self.most_bytes
        if op.steps * _bytes_needed(size, dtype) <= self.most_bytes:
            size = with_reference(plan, size, _MOST_OPERATORS)
        too_slow = size.operators > _MOST_OPERATORS
        too_slow = too_slow or size.flops > _FLOPS_PER_BYTE * self.most_bytes
        need = op.steps * _bytes_needed(size, dtype)
        return None if need > self.most_bytes or (too_slow and self.bounds_time) else need


def _bytes_needed(size: WorkloadSize, dtype: torch.dtype) -> int:
    width = dtype.itemsize
    outputs = size.output_bytes // width or size.input_elements // 4
    counts = (outputs, size.input_elements, size.peak_bytes // width)
    return 8 * sum(copies * count for copies, count in zip(_COPIES, counts, strict=True))
