"""Floats from outside a call: weights that a function closes over, or a cached table.

They are inputs. Those that the other side has too are taken as true. Any other has been rounded,
and that rounding stays in the exact run, so perturbed runs move it by as much.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.operators import Operator
from kernelgauge.engines.core.bit_casts import narrowest_format
from kernelgauge.engines.core.constants import is_short
from kernelgauge.judge.oracle.mode import Oracle, OutsideFloats

# A table that was computed in float32 is rounded twice, so a few entries differ from the oracle's.
_MATCHING_SHARE: Final = 0.99
_FEWEST_COMMON: Final = 8  # first values, for two tables to be taken for the same one


@dataclass
class RoundedTable:
    storage: torch.UntypedStorage
    values: torch.Tensor  # as the storage held them
    format: str
    unrounded: torch.Tensor | None = None  # its first values as the other side has them, if it does

    @property
    def is_narrow(self) -> bool:
        return self.format != "float32"

    def holds(self, memory: torch.Tensor) -> bool:
        return _same(memory, self.values.double())


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def _sorted(tables: Sequence[torch.Tensor]) -> torch.Tensor:
    """The nonzero values in order, which stay if a table is transposed, padded or joined."""
    values = torch.cat([table.double() for table in tables])
    return values[values != 0].sort().values


def rounded_tables(
    ours: OutsideFloats, other_side: OutsideFloats, inputs: Sequence[torch.Tensor]
) -> list[RoundedTable]:
    """The floats of `ours` that are no plain constants, and that no other side or input has."""
    outside = [values for _, values in other_side]
    theirs = [*outside, *inputs]
    left = [
        (storage, values)
        for storage, values in ours
        if not any(_same(values, other) for other in theirs)
        and not is_short(values.double().numpy())
    ]
    if left and theirs:
        others = [_sorted([other]) for other in theirs]
        if outside and _same(_sorted([values for _, values in ours]), _sorted(outside)):
            return []
        left = [
            (storage, values)
            for storage, values in left
            if not any(_same(_sorted([values]), other) for other in others)
        ]
    tables = []
    for storage, values in left:
        wide = values.double()
        tables.append(RoundedTable(storage, values, narrowest_format(wide.numpy())))
        for other in sorted(theirs, key=len):  # the other side may have cached fewer rows, or more
            common = min(len(wide), len(other))
            if common >= _FEWEST_COMMON and _same(wide[:common], other[:common].double()):
                tables[-1].unrounded = wide[:common]
    return tables


class TableFinder(Oracle):
    """Runs a reference, to find the values that the kernel's narrow tables were rounded from.

    A reference often computes the first rows of what the kernel has cached.
    """

    def __init__(self, tables: Sequence[RoundedTable]) -> None:
        super().__init__()
        self._tables = [table for table in tables if table.format in ("float16", "bfloat16")]

    def trace(self, op: Operator, args: Sequence[Any], result: torch.Tensor) -> None:
        if result.is_complex():
            return
        wide = self.wide(result).flatten()
        for table in self._tables:
            found = 1 if table.unrounded is None else len(table.unrounded)
            if not found <= len(wide) <= len(table.values):
                continue
            start, dtype = table.values[: len(wide)].double(), getattr(torch, table.format)
            is_equal = wide.to(dtype).double() == start
            is_near = (wide - start).abs() <= start.abs() * torch.finfo(dtype).eps
            if is_equal.double().mean() >= _MATCHING_SHARE and (is_equal | is_near).all():
                table.unrounded = wide.clone()
