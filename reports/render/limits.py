"""The order and the words in which size limits are shown."""

from collections.abc import Iterable

from kernelgauge.reports.store.schema import LimitRecord
from kernelgauge.reports.verdicts.outcome import Limited, Outcome

_REASONS = {
    "overflow": "then int32 overflows",
    "grid_limit": "then the grid is too large",
    "refused": "then it is refused",
    "unknown": "unknown beyond",
}


def tightest_first(limits: Iterable[Limited]) -> list[Limited]:
    """Faults come first, then unknown limits. Within each kind, the least headroom comes first."""

    def rank(limited: Limited) -> tuple[bool, bool, bool, float]:
        limit = limited.limit
        headroom = (limit.holds_up_to or 0) / max(limit.start, 1)
        return not limit.is_faulty, limit.kind != "unknown", limit.kind == "memory", headroom

    return sorted(limits, key=rank)


def where_of(limit: LimitRecord) -> str:
    start = f"from {limit.size}={limit.start}"
    return " · ".join(filter(None, [start, limit.others, limit.dtype]))


def in_brief(limit: LimitRecord) -> tuple[str, str]:
    """For an op's row: how far its tightest size can grow, and what stops it there."""
    if limit.kind == "memory":
        return "none", "within memory"
    reason = _REASONS.get(limit.kind, limit.kind)
    if limit.holds_up_to is None:
        return f"{limit.size}: {'?' if limit.kind == 'unknown' else 'no headroom'}", reason
    return f"{limit.size} ≤ {limit.holds_up_to:,}", reason


def tightest_limits(outcome: Outcome) -> list[str]:
    """A line for each op that fails at some larger size, or whose limit is unknown."""
    lines: dict[str, str] = {}
    for limit in (limited.limit for limited in tightest_first(outcome.limits)):
        if limit.is_faulty or limit.kind == "unknown":
            lines.setdefault(limit.op, f"{limit.op}: {limit.message} ({where_of(limit)})")
    return list(lines.values())
