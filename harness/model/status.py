"""What an op's findings come to, and a finding as it is shown to a person."""

import shlex
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.findings import EngineKind, Finding


class Status(StrEnum):
    """Worst first."""

    ERROR = "error"
    FAILED = "failed"
    UNCHECKED = "unchecked"
    KNOWN = "known"
    PASSED = "passed"
    SKIPPED = "skipped"

    @classmethod
    def of(
        cls,
        *,
        error: object = None,
        failed: object = None,
        unchecked: object = None,
        known: object = None,
    ) -> "Status":
        """The worst status whose argument is true, or not empty."""
        reasons = zip(cls, (error, failed, unchecked, known), strict=False)
        return next((status for status, reason in reasons if reason), cls.PASSED)

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.__members__.get(self.name, ExitCode.OK)


@dataclass(frozen=True)
class SlicedWorkload:
    """A workload that was too large to judge in full."""

    case: str
    slices: tuple[str, ...]  # the sizes of each
    cuts: tuple[str, ...]  # the sizes that no slice had at the workload's value


@dataclass(frozen=True)
class Failure:
    finding: Finding
    dtype: str
    case: str = ""  # the params of the smallest failing case
    circumstances: tuple[str, ...] = ()  # what else it takes to fail
    worst: tuple[str, ...] = ()  # a table of the worst elements
    error_map: tuple[tuple[float | None, ...], ...] = ()
    bundle: str | None = None
    known: str = ""  # the reason, if the declaration expects it
    recipe: str = ""  # the case as JSON, from which a later run builds it again
    engine: EngineKind = EngineKind.EMULATOR  # the one whose search found it
    found: str = ""  # where two engines searched, what each says of it
    disagreement: bool = False  # the other engine could have shown it, and does not
    lost_process: bool = False  # it is a crash or a timeout
    has_real_data: bool = False  # Its inputs are a user's own, so no report may hold its values.

    @property
    def repro(self) -> str:
        if not self.bundle:
            return ""
        path, here = Path(self.bundle), Path.cwd()
        # A user's own program may have left the folder in which the command will be typed.
        is_near = path.is_relative_to(here) and not self.has_real_data
        shown = path.relative_to(here) if is_near else path
        return f"kernelgauge repro {shlex.quote(str(shown))}"
