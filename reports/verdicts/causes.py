"""Say why a cost changed, from the shares of its kernels and torch ops."""

import re
from collections import defaultdict
from collections.abc import Mapping

from kernelgauge.reports.store.metrics import format_value, metric_of
from kernelgauge.reports.store.schema import Cost

# Traffic that grows by half is another pass over some tensor, not a detail of the tiling.
EXTRA_PASS = 1.45
MOST_PARTS = 4
_COPIES = re.compile(r"aten\W+(clone|copy_?|_to_copy|contiguous)\b")


def cause_of(old: Cost, new: Cost, worse: bool) -> str:
    before, after = _shares(old.parts), _shares(new.parts)
    grown = [name for name in after if after[name] > before.get(name, 0)]
    clauses = [_meaning(old, new, grown, before) if worse else ""]
    if old.kernel != new.kernel:
        clauses.append(f"{new.kernel} takes the place of {old.kernel}")
    clauses += [_moved_parts(before, after, new.metric), new.detail if worse else ""]
    return "; ".join(filter(None, [*clauses, against_least(new)]))


def _meaning(old: Cost, new: Cost, grown: list[str], before: Mapping[str, float]) -> str:
    metric = metric_of(new.metric)
    if new.metric != "host_syncs" and any(map(_COPIES.search, grown)):
        return "an extra copy in the wrapper"
    added = [name for name in grown if name not in before]
    if new.metric == "launches" and grown and all(name.startswith("aten") for name in grown):
        return "more torch ops in the wrapper"
    if new.metric == "launches" and len(added) > 1:
        return "more kernel launches, as when a fused kernel is split"
    if new.metric == "compiles" and grown and added == grown and "constexpr" not in new.detail:
        return "more kernels to compile"
    if new.metric in ("bytes_read", "bytes_written") and new.value >= EXTRA_PASS * old.value:
        return "an extra pass over memory"
    if new.metric == "pipeline" and new.value == 1:
        return "the main loop has lost its pipeline"
    if new.metric == "bytes_requested" and new.value >= 2 * old.value:
        return "the same data is loaded more often, as with smaller tiles"
    if new.metric == "host_growth":
        return f"host work is now {format_value(new.value, new.metric)}, as from a nested loop"
    return metric.worse


def _shares(parts: Mapping[str, float]) -> dict[str, float]:
    """Sum the parts by name, without line numbers, which shift with any edit above them."""
    shares: dict[str, float] = defaultdict(float)
    for name, value in parts.items():
        shares[re.sub(r":\d+$", "", name)] += value
    return dict(shares)


def _moved_parts(before: Mapping[str, float], after: Mapping[str, float], metric: str) -> str:
    moves = {name: after.get(name, 0) - before.get(name, 0) for name in {**after, **before}}
    names = sorted((name for name in moves if moves[name]), key=lambda name: -moves[name])
    words = []
    for name in names[:MOST_PARTS]:
        was, now = (format_value(side.get(name), metric) for side in (before, after))
        if was and now:
            words.append(f"{name} {was} → {now}")
        else:
            words.append(f"{name} is new ({now})" if now else f"{name} is gone")
    if len(names) > MOST_PARTS:
        words.append(f"and {len(names) - MOST_PARTS} more")
    return ", ".join(words)


def against_least(cost: Cost) -> str:
    return f"{cost.value / cost.least:.3g}x the least possible" if cost.least else ""
