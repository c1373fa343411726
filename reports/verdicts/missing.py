"""Series that the last run lacks. One that it should have measured is lost, until it is waived."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kernelgauge.reports.store.history import Lane, Night
from kernelgauge.reports.store.metrics import metric_of, plural
from kernelgauge.reports.store.schema import KERNEL, Run
from kernelgauge.reports.store.series import TIME_METRICS, Series
from kernelgauge.reports.verdicts.outcome import Row, Verdict
from kernelgauge.reports.verdicts.waiving import Waivers

_MOST_NAMED = 3


def is_owed(key: Series) -> bool:
    """Whether a run that lacks this series has lost sight of something.

    Host time is kept apart by the CPU's model, and CI hands out whatever CPU is free.
    """
    if key.subject != KERNEL or key.metric in ("check", TIME_METRICS["host"]):
        return False
    return not metric_of(key.metric).optional


def should_have_run(runs: Sequence[Run], last: Night) -> bool:
    """Whether the last night was asked for the same ops as one of these runs, and is whole."""
    return not last.absent_shards and any(run.selection == last.run.selection for run in runs)


def missing_rows(lane: Lane, key: Series, last_seen: Run, figure: Any) -> Iterator[Row]:
    reason = f"last seen on {last_seen.time:%Y-%m-%d}"
    row = Row(series=key, hardware=lane.hardware, verdict=Verdict.MISSING, reason=reason)
    if lane.family == "costs":
        for cost in figure:
            series = key._replace(kernel=cost.kernel)
            yield replace(row, series=series, exact=True, before=cost.value)
    elif lane.family == "checks":
        yield replace(row, exact=True, reason=f"{reason}, as {figure.status}")
    elif key.subject == KERNEL:
        yield replace(row, before=figure.seconds)


def as_lost(row: Row, last_seen: Run, waivers: Waivers) -> Row:
    return waivers.covering_loss(replace(row, lost=True), last_seen)


def unless_failing(rows: Sequence[Row], failing: Collection[str]) -> list[Row]:
    """An op that fails is not measured, and waiving that would hide a later loss."""
    return [
        replace(row, lost=False) if row.lost and row.series.op in failing else row for row in rows
    ]


def lost_sentences(rows: Sequence[Row]) -> Iterator[str]:
    by_op: dict[str, list[Series]] = defaultdict(list)
    for row in rows:
        if row.lost and not row.accepted:
            by_op[row.series.op].append(row.series)
    for op, lost in by_op.items():
        workloads = list(dict.fromkeys(series.workload for series in lost if series.workload))
        if len(workloads) > _MOST_NAMED:
            workloads = [plural(len(workloads), "workload")]
        where = f" (at {'; '.join(workloads)})" if workloads else ""
        yield f"{op}: {len(lost):,} series that it had before cannot be matched now{where}"
