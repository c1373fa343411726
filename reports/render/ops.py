"""All that the HTML report shows of each op: its row, and what the row opens to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from kernelgauge.reports.render import words
from kernelgauge.reports.render.items import Item
from kernelgauge.reports.render.limits import tightest_first
from kernelgauge.reports.render.warnings import OpWarning, warnings_of
from kernelgauge.reports.render.workloads import (
    COSTS,
    WorkloadView,
    main_workload,
    workloads_of,
)
from kernelgauge.reports.store.metrics import ACCURACY, FLOOR
from kernelgauge.reports.store.schema import Cost, Note, Source
from kernelgauge.reports.store.series import hardware_of, series_of
from kernelgauge.reports.verdicts.outcome import Checked, Limited, Outcome, Row
from kernelgauge.reports.verdicts.speed import Speed

# Worst first. An op has the first that applies.
VERDICTS = (
    *("failed", "regressed", "unchecked", "inconclusive", "advisory", "improved", "fixed"),
    *("accepted", "known", "missing", "passed", "unchanged", "new", "skipped"),
)
# The figures that depend on the target, with their columns' headings.
KERNEL_FIGURES = {
    "registers": "Registers",
    "shared_memory": "Shared memory",
    "spills": "Spills",
    "fill": "Card filled",
    "pipeline": "Pipeline depth",
    "instructions": "Instructions",
}
_WORSE_WHEN_LOWER = ("fill", "pipeline")
_FILE_AND_LINE = re.compile(r"([^\s:(]+\.py):(\d+)")


@dataclass(frozen=True)
class KernelView:
    """One kernel, or with no name the whole call, as it was compiled for one target."""

    kernel: str
    target: str
    rows: dict[str, Row]  # by metric: the row that changed, or else that of the worst workload


@dataclass
class OpView:
    name: str
    items: list[Item] = field(default_factory=list)
    checks: list[Checked] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    workloads: list[WorkloadView] = field(default_factory=list)
    limits: list[Limited] = field(default_factory=list)  # the tightest first
    sources: list[Source] = field(default_factory=list)
    unmeasured: list[Note] = field(default_factory=list)

    @cached_property
    def verdict(self) -> str:
        found = {item.label for item in self.items}
        found |= {checked.check.status for checked in self.checks}
        if self.unmeasured or self.lost or "error" in found:
            found.add("unchecked")
        found |= {str(row.verdict) for row in self.rows} & {"missing", "unchanged", "new"}
        if self.rows and not found:
            return "inconclusive"
        return next((verdict for verdict in VERDICTS if verdict in found), "skipped")

    @property
    def rank(self) -> tuple[object, ...]:
        """Ops that failed or regressed come first, in the order of their items."""
        if self.items and self.items[0].gates:
            return 0, self.items[0].rank
        return 1, VERDICTS.index(self.verdict)

    @property
    def sharpness(self) -> float | None:
        """The figure of its least sharp check, if every check has one."""
        checks = [checked.check for checked in self.checks if checked.check.status != "skipped"]
        figures = [check.sharpness for check in checks if check.sharpness]
        return max(figures) if figures and len(figures) == len(checks) else None

    @property
    def guarantees_not_held(self) -> list[str]:
        return list(dict.fromkeys(name for checked in self.checks for name in checked.check.lacks))

    @property
    def guarantees_held(self) -> list[str]:
        held = dict.fromkeys(name for checked in self.checks for name in checked.check.guarantees)
        return [name for name in held if name not in self.guarantees_not_held]

    @cached_property
    def warnings(self) -> list[OpWarning]:
        return warnings_of(self.checks)

    @cached_property
    def lost(self) -> list[Row]:
        return [row for row in self.rows if words.is_lost(row)]

    @cached_property
    def unchecked(self) -> list[str]:
        """A sentence for each thing that its checks, its benchmarks or the comparison left out."""
        places = defaultdict(list)  # by sentence
        for check in (checked.check for checked in self.checks):
            if check.status in ("unchecked", "error") and not check.unchecked:
                places[f"the check's status is {check.status}"].append(check.dtype)
            elif check.status != "skipped":
                for sentence in check.unchecked:
                    places[sentence].append(check.dtype)
        for note in self.unmeasured:
            places[note.message].append(" · ".join(filter(None, [note.dtype, note.workload])))
        for row in self.lost:
            workload = row.series.workload
            places["series that were measured before can no longer be matched"].append(workload)
        sentences = []
        for sentence, own in places.items():
            where = "; ".join(dict.fromkeys(filter(None, own)))
            sentences.append(f"{sentence} ({where})" if where else sentence)
        return sentences

    @cached_property
    def main_workload(self) -> WorkloadView | None:
        return main_workload(self.workloads)

    @property
    def trend_row(self) -> Row | None:
        """The series for its row's trend line: the one that the row names, or else a time."""
        candidates: list[Row | None] = []
        if self.items and self.items[0].rows:
            candidates.append(self.items[0].rows[0])
        if self.main_workload:
            candidates += [self.main_workload.time, self.main_workload.rows.get("host_time")]
        return next((row for row in candidates if row and row.trend), None)

    @property
    def cost_columns(self) -> list[str]:
        present = {metric for workload in self.workloads for metric in workload.rows}
        return [metric for metric in (*COSTS, "host_time") if metric in present]

    @cached_property
    def cards(self) -> list[str]:
        """The cards that any of its workloads has a floor for."""
        return list(dict.fromkeys(card for workload in self.workloads for card in workload.floors))

    @cached_property
    def kernels(self) -> list[KernelView]:
        def rank(row: Row) -> tuple[int, float]:
            value = row.after or 0
            return row.rank[0], value if row.series.metric in _WORSE_WHEN_LOWER else -value

        def order(view: KernelView) -> tuple[str, bool, int, str]:
            return view.kernel, not view.target.startswith("sm"), len(view.target), view.target

        table: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
        rows = [row for row in self.rows if row.series.metric in KERNEL_FIGURES]
        for row in sorted(rows, key=rank):
            if row.after is not None:
                table[row.series.kernel, row.series.target].setdefault(row.series.metric, row)
        views = [KernelView(kernel, target, own) for (kernel, target), own in table.items()]
        return sorted(views, key=order)

    @cached_property
    def kernel_columns(self) -> dict[str, str]:
        present = {metric for kernel in self.kernels for metric in kernel.rows}
        return {metric: title for metric, title in KERNEL_FIGURES.items() if metric in present}

    @cached_property
    def accuracy(self) -> list[Row]:
        rows = (row for row in self.rows if row.series.metric == ACCURACY and row.after is not None)
        return sorted(rows, key=lambda row: (row.series.dtype, row.series.phase == "backward"))

    def listing(self, source: Source) -> Iterator[tuple[int, str, str]]:
        """Each line's number, its text, and its mark: "guilty", "unreached" or none."""
        marks = dict.fromkeys(source.unreached, "unreached")
        for file, line in self._guilty_lines():
            if source.file.endswith(file) or file.endswith(source.file):
                marks[line] = "guilty"
        for number, text in enumerate(source.text.splitlines(), source.first_line):
            yield number, text, marks.get(number, "")

    def _guilty_lines(self) -> Iterator[tuple[str, int]]:
        for item in self.items:
            if item.label in ("fixed", "improved"):
                continue
            texts = list(item.details)
            for problem in item.problems:
                texts += [problem.finding.source, problem.finding.message]
            for file, line in _FILE_AND_LINE.findall(" ".join(texts)):
                yield file, int(line)


def views_of(outcome: Outcome, items: Sequence[Item], speeds: Sequence[Speed]) -> list[OpView]:
    """A view of each op, worst first."""
    views: dict[str, OpView] = {}

    def view_of(op: str) -> OpView:
        if op not in views:
            views[op] = OpView(op)
        return views[op]

    for item in items:
        if item.op:
            view_of(item.op).items.append(item)
    for checked in outcome.checks:
        view_of(checked.check.op).checks.append(checked)
    for limited in tightest_first(outcome.limits):
        view_of(limited.limit.op).limits.append(limited)
    for row in outcome.rows:
        view_of(row.series.op).rows.append(row)

    floors: dict[str, list[Cost]] = defaultdict(list)
    timings, sources = {}, {}
    for run in outcome.latest:
        for note in filter(words.is_unmeasured, run.notes):
            view_of(note.op).unmeasured.append(note)
        for cost in run.costs:
            if cost.metric == FLOOR:
                floors[cost.op].append(cost)
        for timing in run.timings:
            if not timing.flags:
                timings[series_of(timing), hardware_of(run.machine, timing.clock)] = timing
        for source in run.sources:
            sources[source.op, source.file, source.first_line] = source
    for source in sources.values():
        view_of(source.op).sources.append(source)

    speeds_by_series = {(speed.series, speed.hardware): speed for speed in speeds}
    for view in views.values():
        view.workloads = workloads_of(view.rows, floors[view.name], timings, speeds_by_series)
    return sorted(views.values(), key=lambda view: (view.rank, view.name))
