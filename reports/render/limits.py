"""The order and the words in which size limits are shown."""

from collections.abc import Iterable

from kernelgauge.reports.store.schema import LimitRecord
from kernelgauge.reports.verdicts.outcome import Limited, Outcome


def by_room(limits: Iterable[Limited]) -> list[Limited]:
    """Faults come first, and then what is not known. Among those, the tightest leads."""

    def rank(limited: Limited) -> tuple[bool, bool, bool, float]:
        limit = limited.limit
        room = (limit.holds_up_to or 0) / max(limit.start, 1)
        return not limit.is_faulty, limit.kind != "unknown", limit.kind == "memory", room

    return sorted(limits, key=rank)


def where_of(limit: LimitRecord) -> str:
    start = f"from {limit.size}={limit.start}"
    return " · ".join(filter(None, [start, limit.others, limit.dtype]))


def tightest_limits(outcome: Outcome) -> list[str]:
    """A line for each op that has a fault ahead of it, or that is not known to have none."""
    lines: dict[str, str] = {}
    for limit in (limited.limit for limited in by_room(outcome.limits)):
        if limit.is_faulty or limit.kind == "unknown":
            lines.setdefault(limit.op, f"{limit.op}: {limit.message} ({where_of(limit)})")
    return list(lines.values())
