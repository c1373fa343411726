"""All that the HTML report shows of each op: its row, and what that opens to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kernelgauge.reports.render.items import Item, grouped
from kernelgauge.reports.render.limits import by_room
from kernelgauge.reports.store.metrics import ACCURACY, format_value, plural
from kernelgauge.reports.store.schema import Source
from kernelgauge.reports.store.series import TIME_METRICS
from kernelgauge.reports.verdicts.outcome import Checked, Limited, Outcome, Row, Verdict
from kernelgauge.reports.verdicts.speed import Speed

# Worst first. An op has the first that applies.
VERDICTS = (
    *("failed", "regressed", "unchecked", "inconclusive", "advisory", "improved", "fixed"),
    *("accepted", "known", "missing", "passed", "unchanged", "new", "skipped"),
)
COSTS = ("launches", "bytes_read", "bytes_written", "peak_allocation", "flops")
RESOURCES = ("registers", "shared_memory", "spills")
_PLACE = re.compile(r"([^\s:(]+\.py):(\d+)")


@dataclass(frozen=True)
class WorkloadView:
    """One pass of an op at one size, in one dtype, on one kind of hardware."""

    name: str
    rows: dict[str, Row]  # by metric
    speed: Speed | None

    @property
    def time(self) -> Row | None:
        return self.rows.get(TIME_METRICS["device"]) or self.rows.get(TIME_METRICS["wall"])


@dataclass
class OpView:
    name: str
    items: list[Item] = field(default_factory=list)
    checks: list[Checked] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    limits: list[Limited] = field(default_factory=list)  # the tightest first
    sources: list[Source] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        found = {item.label for item in self.items} | {one.check.status for one in self.checks}
        found |= {"unchecked"} if self.gaps or "error" in found else set()
        plain = {str(row.verdict) for row in self.rows} & {"missing", "unchanged", "new"}
        found |= plain or ({"inconclusive"} if self.rows and not found else set())
        return next((one for one in VERDICTS if one in found), "skipped")

    @property
    def rank(self) -> tuple[object, ...]:
        """What gates keeps the order of its items."""
        first = self.items[0] if self.items and self.items[0].gates else None
        return (0, first.rank) if first else (1, VERDICTS.index(self.verdict))

    @property
    def sharpness(self) -> float | None:
        """The least sharp of its checks, if all passed."""
        figures = [one.check.sharpness for one in self.checks if one.check.status != "skipped"]
        return max(filter(None, figures)) if figures and all(figures) else None

    @property
    def lacks(self) -> list[str]:
        return list(dict.fromkeys(name for one in self.checks for name in one.check.lacks))

    @property
    def keeps(self) -> list[str]:
        held = dict.fromkeys(name for one in self.checks for name in one.check.guarantees)
        return [name for name in held if name not in self.lacks]

    @property
    def workloads(self) -> list[WorkloadView]:
        whole = (row for row in self.rows if not (row.series.kernel or row.series.target))
        speeds, found = {(one.series, one.hardware): one for one in self.speeds}, []
        for rows in grouped(sorted(whole, key=_order), _order):
            # Where runs come from several machines, each machine's times get a line.
            by_metric = grouped(rows, lambda row: row.series.metric)
            for at in range(max(map(len, by_metric))):
                own = {one[at].series.metric: one[at] for one in by_metric if at < len(one)}
                speed = next(
                    filter(None, (speeds.get((r.series, r.hardware)) for r in own.values())), None
                )
                machines = {one[at].hardware for one in by_metric if at < len(one) > 1}
                name = " · ".join(filter(None, [rows[0].series.variant, *sorted(machines)]))
                found.append(WorkloadView(name, own, speed))
        return [one for one in found if one.rows.keys() & {*COSTS, *TIME_METRICS.values()}]

    @property
    def resources(self) -> dict[str, dict[str, dict[str, Row]]]:
        """By kernel, target and metric: the row that changed, or else the largest."""
        table: dict[str, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
        rows = (
            row for row in self.rows if row.series.metric in RESOURCES and row.after is not None
        )
        for row in sorted(rows, key=lambda row: (row.rank[0], -(row.after or 0))):
            table[row.series.kernel][row.series.target].setdefault(row.series.metric, row)
        return dict(sorted(table.items()))

    @property
    def targets(self) -> list[str]:
        found = {target for by_target in self.resources.values() for target in by_target}
        return sorted(found, key=lambda name: (not name.startswith("sm"), len(name), name))

    @property
    def accuracy(self) -> list[Row]:
        rows = (row for row in self.rows if row.series.metric == ACCURACY and row.after is not None)
        return sorted(rows, key=lambda row: (row.series.dtype, row.series.phase == "backward"))

    def listing(self, source: Source) -> Iterator[tuple[int, str, str]]:
        """Each line's number, its text, and whether it is `guilty` or `unreached`."""
        guilty = {
            line
            for file, line in self._blamed()
            if source.file.endswith(file) or file.endswith(source.file)
        }
        for number, text in enumerate(source.text.splitlines(), source.first_line):
            is_unreached = number in source.unreached
            yield number, text, "guilty" if number in guilty else "unreached" * is_unreached

    def _blamed(self) -> Iterator[tuple[str, int]]:
        for item in (one for one in self.items if one.label not in ("fixed", "improved")):
            findings = [one.finding for one in item.problems]
            texts = [*item.details, *(f"{one.source} {one.message}" for one in findings)]
            yield from ((file, int(line)) for file, line in _PLACE.findall(" ".join(texts)))


def _order(row: Row) -> tuple[str, str, bool]:
    return row.series.workload, row.series.dtype, row.series.phase == "backward"


def lead_of(workloads: Sequence[WorkloadView]) -> WorkloadView | None:
    """The one that speaks for the op: one that moved, or else the first with a time."""

    def weight(one: WorkloadView) -> tuple[bool, bool]:
        moved = any(row.stands or row.verdict is Verdict.IMPROVED for row in one.rows.values())
        return one.time is None, not moved

    return min(workloads, key=weight, default=None)


def main_costs(workload: WorkloadView) -> tuple[str, str]:
    """For an op with no time: the bytes that it moves, and its launches."""
    figures = {name: row.after for name, row in workload.rows.items() if row.after is not None}
    moved = [figures[name] for name in ("bytes_read", "bytes_written") if name in figures]
    launches = plural(int(figures["launches"]), "launch", "es") if "launches" in figures else ""
    return f"{format_value(sum(moved), 'bytes_read')} moved" if moved else "", launches


def views_of(outcome: Outcome, items: Sequence[Item], speeds: Sequence[Speed]) -> list[OpView]:
    """Worst first."""
    views: dict[str, OpView] = {}

    def view(op: str) -> OpView:
        return views.get(op) or views.setdefault(op, OpView(op))

    for item in (one for one in items if one.op):
        view(item.op).items.append(item)
    for checked in outcome.checks:
        view(checked.check.op).checks.append(checked)
    for limited in by_room(outcome.limits):
        view(limited.limit.op).limits.append(limited)
    for row in outcome.rows:
        view(row.series.op).rows.append(row)
    for speed in speeds:
        view(speed.series.op).speeds.append(speed)
    for run in outcome.latest:
        for note in run.notes:
            if note.op and note.level not in ("finding", "info"):
                view(note.op).gaps.append(note.message)
    latest = {
        (one.op, one.file, one.first_line): one for run in outcome.latest for one in run.sources
    }
    for source in latest.values():
        view(source.op).sources.append(source)
    return sorted(views.values(), key=lambda one: (one.rank, one.name))
