"""The exit codes of every command."""

from collections.abc import Iterable
from enum import IntEnum


class ExitCode(IntEnum):
    """Worst first."""

    INTERRUPTED = 130
    ERROR = 2  # wrong usage, or a faulty declaration
    FAILED = 1  # findings or regressions
    UNCHECKED = 3
    OK = 0

    @classmethod
    def worst(cls, codes: Iterable["ExitCode"], *, allow_unchecked: bool = False) -> "ExitCode":
        worst = min(codes, key=list(cls).index, default=cls.OK)
        return cls.OK if allow_unchecked and worst is cls.UNCHECKED else worst
