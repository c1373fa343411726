"""What the command's processes are told to watch. This module imports no torch."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import OpRef
from kernelgauge.workers.command.functions import Named


@dataclass(frozen=True)
class TracedOp:
    """A function whose calls are judged: by a declaration, or else against a `reference`."""

    name: str
    kernel: Named
    reference: Named | None = None
    declaration: OpRef | None = None
    is_adapted: bool = False  # The declaration's own `kernel` only passes its inputs on to this.


@dataclass(frozen=True)
class CallPicks:
    """Which calls are judged. All calls are counted."""

    spans: tuple[tuple[int, int | None], ...] = ()  # each with its first and last call
    every: int = 1
    only: tuple[str, ...] = ()  # patterns for the names of ops
    skip: tuple[str, ...] = ()

    def includes_op(self, op: str) -> bool:
        if any(fnmatchcase(op, pattern) for pattern in self.skip):
            return False
        return not self.only or any(fnmatchcase(op, pattern) for pattern in self.only)

    def includes(self, op: str, call: int) -> bool:
        if not self.includes_op(op):
            return False
        for first, last in self.spans or [(1, None)]:
            if first <= call <= (last or call) and (call - first) % self.every == 0:
                return True
        return False


def parse_spans(text: str | None) -> tuple[tuple[int, int | None], ...]:
    spans: list[tuple[int, int | None]] = []
    for part in [] if text is None else text.split(","):
        match = re.fullmatch(r"\s*([1-9]\d*)(-([1-9]\d*)?)?\s*", part)
        if not match or (match[3] and int(match[3]) < int(match[1])):
            raise UsageError(f"--calls takes numbers from 1, such as 81,100-120,500-, not {text}")
        last = match[3] if match[2] else match[1]
        spans.append((int(match[1]), int(last) if last else None))
    return tuple(spans)


@dataclass(frozen=True)
class TracePlan:
    ops: tuple[TracedOp, ...]  # With none, every launch is watched.
    picks: CallPicks
    device: str | None
    gpu: str  # the one to emulate
    bundles: Path | None = None
    memory_cap: float | None = None  # GiB
    home: Path = field(default_factory=Path.cwd)  # The command may change its folder.

    def bundle_folder(self) -> Path:
        from kernelgauge.repro.calls.saving import PRIVATE_FOLDER

        return self.home / (self.bundles or PRIVATE_FOLDER)
