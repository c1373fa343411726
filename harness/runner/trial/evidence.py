"""What passing trials have shown, and whether a wrong kernel could have failed them at all."""

from dataclasses import dataclass
from typing import Final

from kernelgauge.model.op import Op

PROPERTIES: Final = "properties"  # stands among the names of the outputs for all the properties


@dataclass(frozen=True)
class Evidence:
    margin: float = 0.0  # the largest error / allowance among the outputs that passed
    names: frozenset[str] = frozenset()  # of all outputs, empty ones too
    compared: frozenset[str] = frozenset()
    rejects_zeros: frozenset[str] = frozenset()  # where zeros, or no change, would have failed
    excused: bool = False  # some elements could not be judged

    def __or__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            max(self.margin, other.margin),
            self.names | other.names,
            self.compared | other.compared,
            self.rejects_zeros | other.rejects_zeros,
            self.excused or other.excused,
        )

    def gap(self, op: Op, dtype: str) -> str | None:
        """Why a set of cases with no finding is no pass, if it is not."""
        if not self.compared:
            return "nothing was compared: the op gave no elements. An in-place op needs `mutates`"
        if not self.rejects_zeros:
            idle = ", or one that does nothing," if op.mutates else ""
            return f"a kernel that gives zeros{idle} would pass every case in {dtype}"
        return None
