"""What passing trials have shown, and whether a wrong kernel could have failed them at all."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from kernelgauge.model.op import Op

PROPERTIES: Final = "properties"  # stands among the names of the outputs for all the properties


def family(name: str) -> str:
    """The tensors in a list of inputs count as one output, since each case has other ones."""
    return re.sub(r"(?<!^result)\[\d+\]", "[*]", name)


@dataclass(frozen=True)
class Evidence:
    """All but `names` goes by `family`."""

    margin: float = 0.0  # the largest error / allowance among the outputs that passed
    names: frozenset[str] = frozenset()  # of all outputs, empty ones too
    compared: frozenset[str] = frozenset()
    rejects_zeros: frozenset[str] = frozenset()  # where zeros, or no change, would have failed
    significant: frozenset[str] = frozenset()  # where they would have passed, and been wrong
    judged: frozenset[str] = frozenset()  # compared, and not wholly set aside
    exact: frozenset[str] = frozenset()  # judged by an exact run
    # The least relative error that would have failed, where that was measured and is below 1.
    sharpness: Mapping[str, float] = field(default_factory=dict)
    excused: bool = False  # some elements could not be judged

    def __or__(self, other: "Evidence") -> "Evidence":
        shares = sorted(
            [*self.sharpness.items(), *other.sharpness.items()], key=lambda one: -one[1]
        )
        return Evidence(
            max(self.margin, other.margin),
            self.names | other.names,
            self.compared | other.compared,
            self.rejects_zeros | other.rejects_zeros,
            self.significant | other.significant,
            self.judged | other.judged,
            self.exact | other.exact,
            dict(shares),
            self.excused or other.excused,
        )

    def gap(self, op: Op, dtype: str) -> str | None:
        """Why a set of cases with no finding is no pass, if it is not."""
        if not self.compared:
            return "nothing was compared: the op gave no elements. An in-place op needs `mutates`"
        if not self.rejects_zeros:
            idle = ", or one that does nothing," if op.mutates else ""
            return f"a kernel that gives zeros{idle} would pass every case in {dtype}"
        if blind := sorted(self.significant - self.rejects_zeros):
            return f"zeros, or no change, would pass for {', '.join(blind[:6])} in {dtype}"
        return None
