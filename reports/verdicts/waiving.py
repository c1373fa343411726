"""Find the waiver that covers a regression, or a series that is no longer measured.

A waiver marks one run of a series. The series is then judged as if its history began there.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelgauge.reports.store.metrics import format_value
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.store.series import Series
from kernelgauge.reports.store.waivers import Waiver
from kernelgauge.reports.verdicts.outcome import Row
from kernelgauge.reports.verdicts.renames import WorkloadName


class Waived(NamedTuple):
    start: int  # the index of the run
    reason: str


def _last_within(row: Row, values: Sequence[float], level: float, tolerance: float) -> int:
    """The last run that is worse than the row's base and within the level, or else 0."""
    assert row.before is not None and row.after is not None
    worse, slack = math.copysign(1, row.after - row.before), max(row.slack, tolerance * level)
    # Once the level is the base, a further change is a new one, however small.
    if worse * (level - row.before) > slack / 2:
        for index, value in reversed(list(enumerate(values))):
            if worse * (value - row.before) > 0 and worse * (value - level) <= slack:
                return index
    return 0


class Waivers:
    def __init__(
        self,
        waivers: Iterable[Waiver] = (),
        renamed: Mapping[WorkloadName, WorkloadName] | None = None,
    ) -> None:
        """A waiver that was written before an op was renamed still holds."""
        self._by_series: dict[str, list[Waiver]] = defaultdict(list)
        for waiver in waivers:
            self._by_series[waiver.series].append(waiver)
        self._former: dict[WorkloadName, list[WorkloadName]] = defaultdict(list)
        for old, new in (renamed or {}).items():
            self._former[new].append(old)

    def _naming(self, series: Series) -> Iterator[Waiver]:
        workload = WorkloadName(series.op, series.workload)
        for op, params in (workload, *self._former.get(workload, ())):
            yield from self._by_series.get(series._replace(op=op, workload=params).name, ())

    def _of(self, row: Row) -> Iterator[Waiver]:
        for waiver in self._naming(row.series):
            if waiver.hardware == row.hardware or (row.exact and waiver.run_time is None):
                yield waiver

    def find(
        self, row: Row, runs: Sequence[Run], values: Sequence[float], tolerance: float
    ) -> Waived | None:
        """The last of a regressed series' runs that is meant.

        A figure may exceed a waiver's level by `tolerance`, as a share, or by the row's slack.
        """
        found = []
        for waiver in self._of(row):
            if waiver.run_time is not None:
                last = bisect_right(runs, waiver.run_time, key=lambda run: run.time) - 1
                found.append(Waived(last, waiver.reason))
            elif waiver.level is not None:
                last = _last_within(row, values, waiver.level, tolerance)
                found.append(Waived(last, waiver.reason))
        return max((waived for waived in found if waived.start > 0), default=None)

    def covering_loss(self, row: Row, last_seen: Run) -> Row:
        """The row of a lost series, with the reason if its loss is meant."""
        for waiver in self._naming(row.series):
            is_later = waiver.run_time is None or waiver.run_time > last_seen.time
            if waiver.level is None and is_later:
                return replace(row, accepted=waiver.reason)
        return row

    def with_limit(self, row: Row) -> Row:
        """The row of a standing regression, which says so if a waiver allows only part of it."""
        assert row.before is not None and row.after is not None
        low, high = sorted((row.before, row.after))
        for waiver in self._of(row):
            if waiver.level is not None and low <= waiver.level <= high:
                level = format_value(waiver.level, row.series.metric)
                clauses = [row.reason, f"beyond the {level} that a waiver allows"]
                return replace(row, reason="; ".join(filter(None, clauses)))
        return row
