"""What a run remembers of its calls, and of each attempt at a piece."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final

RESULT: Final = "result.json"
LOGS: Final = ("stdout.log", "stderr.log")
BUNDLES: Final = "bundles"


class Setting(StrEnum):
    """What is done in one setting counts for no other."""

    CARD = "card"
    REHEARSAL = "rehearsal"
    CPU = "cpu"
    CPU_REHEARSAL = "cpu rehearsal"

    @property
    def has_card(self) -> bool:
        return self in (Setting.CARD, Setting.REHEARSAL)

    @property
    def is_rehearsal(self) -> bool:
        return self in (Setting.REHEARSAL, Setting.CPU_REHEARSAL)


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNCHECKED = "unchecked"
    ERROR = "error"
    STOPPED = "stopped"  # It had its full share of a call, and did not finish.
    CUT_SHORT = "cut short"  # The call ended before it had its share.

    @property
    def is_final(self) -> bool:
        return self not in (Outcome.STOPPED, Outcome.CUT_SHORT)


@dataclass(frozen=True)
class CallInfo:
    """One call of gpu_run.py."""

    started: str
    code: str  # a digest of the sources
    commit: str
    setting: Setting
    machine: dict[str, str]  # the card, and the versions of the software


@dataclass(frozen=True)
class Attempt:
    piece: str
    call: int  # an index into the run's calls
    outcome: Outcome
    seconds: float
    folder: str  # of its files in the archive
    lines: list[str] = field(default_factory=list)  # the end of what it printed
