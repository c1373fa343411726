"""An op's figures, as one line for each workload, dtype and pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgauge.reports.render.items import grouped
from kernelgauge.reports.store.metrics import format_value, plural
from kernelgauge.reports.store.schema import Cost, Timing
from kernelgauge.reports.store.series import TIME_METRICS, Series
from kernelgauge.reports.verdicts.outcome import Row, Verdict
from kernelgauge.reports.verdicts.speed import Speed

COSTS = ("launches", "bytes_read", "bytes_written", "peak_allocation", "flops")

Measured = tuple[Series, str]  # a series, and the hardware that it was measured on


@dataclass(frozen=True)
class WorkloadView:
    """One pass of an op at one size, in one dtype, on one kind of hardware."""

    name: str
    rows: dict[str, Row]  # by metric
    floors: dict[str, Cost]  # by card: the least time that the pass could take there
    timing: Timing | None  # the record of `time` in the last run
    speedups: dict[str, float]  # by the name of the reference or the baseline

    @property
    def time(self) -> Row | None:
        return _time_row(self.rows)

    @property
    def over_floor(self) -> float | None:
        """The time, as a multiple of the floor of the card that it was taken on."""
        if self.time and self.time.after and self.timing and self.timing.floor:
            return self.time.after / self.timing.floor
        return None

    @property
    def main_costs(self) -> tuple[str, str]:
        """What an op's row shows in place of a time: the bytes moved, and the launches."""
        values = {metric: row.after for metric, row in self.rows.items() if row.after is not None}
        moved = [values[metric] for metric in ("bytes_read", "bytes_written") if metric in values]
        traffic = f"{format_value(sum(moved), 'bytes_read')} moved" if moved else ""
        launches = plural(int(values["launches"]), "launch", "es") if "launches" in values else ""
        return traffic, launches


def workloads_of(
    rows: Sequence[Row],
    floors: Sequence[Cost],
    timings: dict[Measured, Timing],
    speeds: dict[Measured, Speed],
) -> list[WorkloadView]:
    of_whole_calls = [row for row in rows if not (row.series.kernel or row.series.target)]
    views = []
    for same_pass in grouped(sorted(of_whole_calls, key=_pass_of), _pass_of):
        series = same_pass[0].series
        own_floors = {
            cost.target: cost
            for cost in floors
            if (cost.workload, cost.dtype, cost.phase)
            == (series.workload, series.dtype, series.phase)
        }
        by_metric = grouped(same_pass, lambda row: row.series.metric)
        # A metric has several rows if several machines measured it. Each then gets a line.
        for line in range(max(map(len, by_metric))):
            present = [same for same in by_metric if line < len(same)]
            own = {same[line].series.metric: same[line] for same in present}
            if own.keys().isdisjoint([*COSTS, *TIME_METRICS.values()]):
                continue
            machines = sorted({same[line].hardware for same in present if len(same) > 1})
            time = _time_row(own)
            key = (time.series, time.hardware) if time else (series, "")
            views.append(
                WorkloadView(
                    name=" · ".join(filter(None, [series.variant, *machines])),
                    rows=own,
                    floors=own_floors if line == 0 else {},
                    timing=timings.get(key) if time else None,
                    speedups=speeds[key].speedups if key in speeds else {},
                )
            )
    return views


def main_workload(workloads: Sequence[WorkloadView]) -> WorkloadView | None:
    """The one that the op's row shows: one with a time if possible, and one that changed."""

    def rank(workload: WorkloadView) -> tuple[bool, bool]:
        rows = workload.rows.values()
        has_changed = any(row.stands or row.verdict is Verdict.IMPROVED for row in rows)
        return workload.time is None, not has_changed

    return min(workloads, key=rank, default=None)


def _time_row(rows: dict[str, Row]) -> Row | None:
    return rows.get(TIME_METRICS["device"]) or rows.get(TIME_METRICS["wall"])


def _pass_of(row: Row) -> tuple[str, str, bool]:
    return row.series.workload, row.series.dtype, row.series.phase == "backward"
