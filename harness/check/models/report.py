"""What `kg.assert_modules_match` returns when every module is right."""

from dataclasses import dataclass, field
from typing import Final

ROOT: Final = "<root>"  # the model's own code, whose path is empty
_MOST_ROWS: Final = 10


@dataclass(frozen=True)
class ModuleRounding:
    """The result or gradient of one module that lies furthest from float64."""

    path: str
    output: str
    error: float  # relative, in the Euclidean norm, on the twin's inputs
    reference_error: float  # the same for the twin's module


@dataclass
class ModulesReport:
    rounding: list[ModuleRounding] = field(default_factory=list)  # the largest error first
    judged: list[str] = field(default_factory=list)  # the paths of the modules that differ
    same: list[str] = field(default_factory=list)  # These ran the twin's operators, bit for bit.
    within_parent: dict[str, str] = field(default_factory=dict)  # each with the reason
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"Modules judged: {len(self.judged)}. Judged within their parents: "
            f"{len(self.within_parent)}. The same as the reference's: {len(self.same)}."
        ]
        if rows := self.rounding[:_MOST_ROWS]:
            width = max(len("module"), *(len(row.path) for row in rows))
            lines.append(f"{'module':{width}}  error    reference's  output")
            for row in rows:
                errors = f"{row.error:<7.1e}  {row.reference_error:<11.1e}"
                lines.append(f"{row.path:{width}}  {errors}  {row.output}")
        return "\n".join([*lines, *self.notes])
