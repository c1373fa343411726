"""Follow a workload through a change of its op's name, or of the op's params.

Either changes the name of every series. A workload that is gone is matched with one that is new in
the same run, if their params agree and nothing shows that they are different work.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from kernelgauge.reports.store.history import Night
from kernelgauge.reports.store.schema import Cost
from kernelgauge.reports.store.series import Series

# Two workloads are different work if the sizes of their tensors differ by more than this share.
_SAME_SIZE = 0.1


class WorkloadName(NamedTuple):
    op: str
    params: str  # as text, such as "rows=8, cols=512"


@dataclass(frozen=True)
class _Evidence:
    params: dict[str, str]
    kernels: frozenset[str]
    least_bytes: dict[tuple[str, str], float]  # by dtype and pass
    figures: frozenset[tuple[object, ...]]


def _evidence(workload: WorkloadName, night: Night) -> _Evidence:
    costs: list[Cost] = []
    for lane, figures in night.figures.items():
        if lane.family == "costs":
            costs += [cost for key, own in figures.items() if key[:2] == workload for cost in own]
    least: dict[tuple[str, str], float] = defaultdict(float)
    kernels: set[str] = set()
    for cost in costs:
        if cost.least:
            least[cost.dtype, cost.phase] += cost.least
        if cost.metric == "launches":
            kernels.update(name for name in cost.parts if not name.startswith("aten."))
    pairs = (part.partition("=") for part in re.split(r", (?=\w+=)", workload.params) if part)
    return _Evidence(
        {name: value for name, _, value in pairs},
        frozenset(kernels),
        dict(least),
        frozenset((cost.dtype, cost.phase, cost.metric, cost.target, cost.value) for cost in costs),
    )


def _params_agree(old: dict[str, str], new: dict[str, str]) -> bool:
    """Params may be added, dropped or renamed, but none may change its value."""
    if any(old[name] != new[name] for name in old.keys() & new.keys()):
        return False
    dropped = sorted(value for name, value in old.items() if name not in new)
    added = sorted(value for name, value in new.items() if name not in old)
    return not dropped or not added or set(dropped) <= set(added)


def _is_same_work(old: _Evidence, new: _Evidence, same_op: bool) -> bool:
    shared = old.least_bytes.keys() & new.least_bytes.keys()
    for call in shared:
        if not math.isclose(old.least_bytes[call], new.least_bytes[call], rel_tol=_SAME_SIZE):
            return False
    if not _params_agree(old.params, new.params):
        return False
    return same_op or bool(old.kernels & new.kernels or shared or old.params.keys() & new.params)


def _matches(
    gone: dict[WorkloadName, Night],
    added: list[WorkloadName],
    night: Night,
    ops: set[str],
    old_ops: set[str],
) -> Iterator[tuple[WorkloadName, WorkloadName]]:
    """Of several candidates, the one with most figures unchanged is taken for the successor."""
    new_evidence = {workload: _evidence(workload, night) for workload in added}
    candidates = []
    for old, last_night in gone.items():
        before = _evidence(old, last_night)
        for new, after in new_evidence.items():
            same_op = old.op == new.op
            is_renamed = old.op not in ops and new.op not in old_ops
            if (same_op or is_renamed) and _is_same_work(before, after, same_op):
                kernels, figures = before.kernels & after.kernels, before.figures & after.figures
                candidates.append(((same_op, len(kernels), len(figures)), old, new))
    taken: set[WorkloadName] = set()
    for _, old, new in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        if old not in taken and new not in taken:
            taken |= {old, new}
            yield old, new


def _renames_by_night(nights: Sequence[Night]) -> Iterator[dict[WorkloadName, WorkloadName]]:
    """Only runs that were asked for the same ops, on the same card, are set against each other."""
    streams: dict[tuple[str, str], dict[WorkloadName, Night]] = defaultdict(dict)
    earlier_keys: list[list[Series]] = []
    workloads: list[WorkloadName] = []
    for night in nights:
        last_seen = streams[night.run.machine.gpu, night.run.selection]
        # Most nights have the same series as the night before, which is quick to see.
        keys = [list(figures) for lane, figures in night.figures.items() if lane.family != "checks"]
        if keys != earlier_keys:
            names = dict.fromkeys(key[:2] for key in chain.from_iterable(keys))
            workloads, earlier_keys = [WorkloadName(*name) for name in names], keys
        present = dict.fromkeys(workloads, night)
        added, skipped = [name for name in present if name not in last_seen], night.unreached
        gone = {
            name: earlier
            for name, earlier in last_seen.items()
            if name not in present and name.op not in skipped
        }
        renamed = {}
        if gone and added and not night.absent_shards:
            old_ops = {name.op for name in last_seen}
            # An op that was checked is still there, though a failure has left it unmeasured.
            ops = {key.op for figures in night.figures.values() for key in figures}
            renamed = dict(_matches(gone, added, night, ops, old_ops))
        for old in renamed:
            del last_seen[old]
        last_seen.update(present)
        yield renamed


def renamed_series(key: Series, renamed: dict[WorkloadName, WorkloadName]) -> Series:
    new = renamed.get(WorkloadName(key.op, key.workload))
    return key._replace(op=new.op, workload=new.params) if new else key


def follow_renames(nights: Sequence[Night]) -> list[dict[WorkloadName, WorkloadName]]:
    """Give the figures of earlier nights their present names.

    Returns, for each night, the present name of each workload that was renamed on it.
    """
    events = list(_renames_by_night(nights))
    later: dict[str, dict[WorkloadName, WorkloadName]] = defaultdict(dict)  # by card
    for night, event in zip(reversed(nights), reversed(events), strict=True):
        renamed = later[night.run.machine.gpu]
        for lane, figures in night.figures.items():
            if renamed and lane.family != "checks":
                stale = [key for key in figures if key[:2] in renamed]
                figures = night.figures[lane] = dict(figures)
                moved = {renamed_series(key, renamed): figures.pop(key) for key in stale}
                figures.update(moved)
        for old, new in event.items():
            event[old] = renamed.get(new, new)
        renamed.update(event)
    return events
