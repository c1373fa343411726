"""What calls of a kernel have shown, and what they have left to be shown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelgauge.judge.planted import Plant

Planted = frozenset[tuple[str, Plant]]  # outputs, each with an error that was planted in it


def family(name: str) -> str:
    """The tensors in a list of inputs count as one output, since each case has other ones."""
    return re.sub(r"(?<!^result)\[\d+\]", "[*]", name)


@dataclass(frozen=True)
class Evidence:
    """Every field but `names` names an output by its `family`."""

    margin: float = 0.0  # the largest error / allowance among the outputs that passed
    names: frozenset[str] = frozenset()  # of all outputs, empty ones too
    owed: frozenset[str] = frozenset()  # These have elements, and so must be compared.
    known_wrong: frozenset[str] = (
        frozenset()
    )  # These have elements, but a `kg.known` covers their values.
    compared: frozenset[str] = frozenset()
    caught: Planted = frozenset()  # The judge rejected these planted errors.
    missed: Planted = frozenset()  # It let these pass in some case.
    obstacles: Mapping[str, str] = field(default_factory=dict)  # why an output cannot be compared
    judged: frozenset[str] = frozenset()  # compared, with a finite allowance for some element
    exact: frozenset[str] = frozenset()  # judged by an exact run
    # The least relative error that would have failed, where that was measured and is below 1.
    sharpness: Mapping[str, float] = field(default_factory=dict)
    excused: bool = False  # some elements could not be judged

    def __or__(self, other: "Evidence") -> "Evidence":
        # The least share of each output comes last, and so stays in the dict.
        shares = sorted(
            [*self.sharpness.items(), *other.sharpness.items()], key=lambda item: -item[1]
        )
        return Evidence(
            margin=max(self.margin, other.margin),
            names=self.names | other.names,
            owed=self.owed | other.owed,
            known_wrong=self.known_wrong | other.known_wrong,
            compared=self.compared | other.compared,
            caught=self.caught | other.caught,
            missed=self.missed | other.missed,
            obstacles={**other.obstacles, **self.obstacles},
            judged=self.judged | other.judged,
            exact=self.exact | other.exact,
            sharpness=dict(shares),
            excused=self.excused or other.excused,
        )
