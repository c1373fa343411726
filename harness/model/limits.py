"""How far one size of an op can grow before an int32 overflows or a grid is too large."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from kernelgauge.model.findings import SourceLine


class LimitKind(StrEnum):
    """What ended the growth of a size. The values are public: JSON and run files have them."""

    OVERFLOW = "overflow"
    GRID_LIMIT = "grid_limit"
    UNKNOWN = "unknown"  # a dry run cannot tell what happens beyond
    REFUSED = "refused"  # by the wrapper, the compiler or the declaration
    MEMORY = "memory"  # nothing went wrong while the tensors fitted the card


FAULTY = (LimitKind.OVERFLOW, LimitKind.GRID_LIMIT)


@dataclass(frozen=True)
class SizeLimit:
    size: str  # the param that grew
    start: int  # its declared value
    others: str  # the params that kept theirs, as text
    dtype: str
    gpu: str
    kind: LimitKind
    holds_up_to: int | None  # None if not even the declared value is known to hold
    stops_at: int | None = None  # the least value that was seen to fail, or to be refused
    is_exact: bool = False  # the declaration allows no value between those two
    source: SourceLine | None = None
    reason: str = ""  # why it is unknown or refused, as a clause

    @property
    def factor(self) -> float:
        return (self.holds_up_to or 0) / self.start

    @property
    def message(self) -> str:
        holds = f"holds up to {self.size}={self.holds_up_to or 0:,}"
        beyond = "beyond that"
        if self.stops_at and not self.is_exact:
            beyond = f"at {self.size}={self.stops_at:,}"
        if self.kind is LimitKind.MEMORY:
            return f"holds at any {self.size} that fits the {self.gpu}'s memory"
        if self.kind is LimitKind.UNKNOWN:
            if self.holds_up_to is None:
                return f"not known for {self.size}: {self.reason}"
            return f"{holds}; not known beyond that: {self.reason}"
        what = self.reason if self.kind is LimitKind.REFUSED else self._fault
        return f"{beyond}, {what}" if self.holds_up_to is None else f"{holds}; {beyond}, {what}"

    def as_json(self) -> dict[str, Any]:
        """The keys that `check --json` and a run file share."""
        plain = ("size", "start", "others", "dtype", "gpu", "holds_up_to", "stops_at", "message")
        return {
            **{name: getattr(self, name) for name in plain},
            "kind": str(self.kind),
            "source": str(self.source or ""),
        }

    @property
    def _fault(self) -> str:
        line = "a kernel"
        if self.source:
            line = f"line {self.source.line} of {Path(self.source.file).name}"
        if self.kind is LimitKind.OVERFLOW:
            return f"{line} overflows"
        return f"the grid is too large for {'the kernel at ' if self.source else ''}{line}"


def tightest(limits: Iterable[SizeLimit], *kinds: LimitKind) -> SizeLimit | None:
    """Among those of the given kinds, the one that leaves its size the least room."""
    chosen = [limit for limit in limits if limit.kind in kinds]
    return min(chosen, key=lambda limit: limit.factor, default=None)
