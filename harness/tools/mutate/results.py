"""What became of an op's mutants. Plain records: they travel from workers, and need no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from kernelgauge.check.wording import line_ranges, shorten
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.findings import SourceLine

JSON_VERSION: Final = 1


@dataclass(frozen=True)
class Survivor:
    source: SourceLine
    change: str
    hint: str


@dataclass
class MutationResult:
    name: str
    label: str
    killed: int = 0
    survivors: list[Survivor] = field(default_factory=list)
    left_out: int = 0  # those that change no code, or do not compile
    untried: int = 0  # beyond the limit on their number
    never_compiled: list[SourceLine] = field(default_factory=list)  # where some were left out
    problem: str = ""  # why the op was not mutated, or not to the end
    exit_code: ExitCode = ExitCode.OK

    @property
    def mutants(self) -> int:
        return self.killed + len(self.survivors)

    def lines(self) -> Iterator[str]:
        if self.mutants:
            share = 100 * self.killed // self.mutants
            yield f"{self.label}: {self.killed} of {self.mutants} mutants killed ({share}%)"
        if self.problem:
            yield f"{self.label}: {self.problem}"
        for survivor in self.survivors:
            yield shorten(f"  survived   {survivor.source}: {survivor.change}")
            yield f"             {survivor.hint}"
        for span in line_ranges(self.never_compiled):
            yield shorten(
                f"  not run    lines {span}, which no case compiles: no mutant there counts"
            )
        if self.left_out:
            yield f"  left out   {self.left_out} that change no code or do not compile"
        if self.untried:
            yield f"  not tried  {self.untried} more: --mutants 0 tries all, --seed picks others"


def mutation_json(results: Sequence[MutationResult]) -> dict[str, Any]:
    ops = [
        {
            "name": result.name,
            "label": result.label,
            "mutants": result.mutants,
            "killed": result.killed,
            "survivors": [
                {"source": str(survivor.source), "change": survivor.change, "hint": survivor.hint}
                for survivor in result.survivors
            ],
            "left_out": result.left_out,
            "untried": result.untried,
            "never_compiled": list(map(str, result.never_compiled)),
            "problem": result.problem or None,
        }
        for result in results
    ]
    return {"format": "kernelgauge-mutate", "version": JSON_VERSION, "ops": ops}
