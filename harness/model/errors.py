"""The exceptions that cross layers."""

import traceback
from pathlib import Path

from kernelgauge.model.findings import Finding, Kind, SourceLine

_HARNESS = str(Path(__file__).parents[1])
_LIBRARIES = ("/torch/", "/triton/", "/hypothesis/", "/importlib/", "<frozen")
_LONGEST_MESSAGE = 1200  # characters: enough for a Triton compile error with its excerpt


class UsageError(Exception):
    """A mistake of the user's. The CLI prints the message, with no traceback, and exits 2."""


class DeclarationError(UsageError, ValueError):
    """A declaration is faulty: a wrong argument, or a builder or reference that raises."""


class KernelFault(AssertionError):
    """The emulator caught a kernel in a fault, such as a stray access or a race."""

    def __init__(
        self,
        kind: Kind,
        message: str,
        source: SourceLine | None = None,
        program: tuple[int, int, int] | None = None,
        argument: str = "",
        offset: int | None = None,
    ) -> None:
        super().__init__(kind, message, source, program, argument, offset)
        self.kind = kind
        self.message = message
        self.source = source
        self.program = program
        self.argument = argument
        self.offset = offset  # in elements, from the argument's pointer

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


class Unsupported(Exception):
    """Something could not be checked. The op is `unchecked`, never `passed`."""

    def __init__(self, message: str, source: SourceLine | None = None) -> None:
        super().__init__(message, source)
        self.message = message
        self.source = source

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


def finding_of(fault: KernelFault) -> Finding:
    return Finding(fault.kind, str(fault), fault.argument, fault.source)


def is_out_of_memory(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, MemoryError) or tells_of_no_memory(str(error)):
            return True
        error = error.__cause__
    return False


def tells_of_no_memory(message: str) -> bool:
    """SIGKILL is how Linux answers a process when the machine has no memory left."""
    return any(words in message for words in ("out of memory", "allocate memory", "by SIGKILL"))


def raised_at(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's own code that the error passed through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(frame.filename):
            return SourceLine(frame.filename, frame.lineno or 0)
    return None


def is_users_file(file: str) -> bool:
    return not file.startswith(_HARNESS) and not any(part in file for part in _LIBRARIES)


def describe(error: BaseException) -> str:
    """An error's type, text and place, short enough to stand in for its traceback."""
    text = str(error).strip()
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]} ... {text[-_LONGEST_MESSAGE // 2 :]}"
    place = raised_at(error)
    return type(error).__name__ + (f": {text}" if text else "") + (f" ({place})" if place else "")
