"""Load a folder of run files, and join the shards of each night.

Only a digest of each file is kept, so that memory does not grow with the number of raw samples.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from kernelgauge.collector import no_collection
from kernelgauge.reports.store.folder import Folder
from kernelgauge.reports.store.schema import CheckRecord, Cost, Run
from kernelgauge.reports.store.series import (
    Series,
    hardware_of,
    process_times,
    series_of,
    yardstick_of,
)
from kernelgauge.reports.store.unread import Unread

ACCEPTED_FOLDER = "accepted"
EXACT = ("costs", "checks")  # the families of figures that are not clocks
# The shards of one night start within this of each other, queueing included.
NIGHT = timedelta(hours=12)
# Hardware with no run for this long is out of service, and no longer affects the exit code.
RETIREMENT = timedelta(days=14)
# pytest-benchmark records no GPU, so each of its hosts gets its own series. The exception is more
# host names than MOST_HOSTS, or fewer runs a name than RUNS_PER_HOST: those must be a CI provider's
# throwaway runners.
MOST_HOSTS, RUNS_PER_HOST = 4, 2


class Point(NamedTuple):
    seconds: float  # the median of its `process_times`
    yardstick: float
    processes: int
    flagged: bool


class Lane(NamedTuple):
    """A family of figures on one kind of hardware. Only figures of one lane are compared."""

    family: str  # "costs", "checks", or a clock
    hardware: str


@dataclass
class Digest:
    path: Path
    run: Run  # without its timings, costs and checks
    figures: dict[Lane, dict[Series, Any]]  # Point, tuple of Cost, or CheckRecord, by family


@dataclass
class Night:
    """One run, which may have been written as several shards."""

    files: list[Digest]
    figures: dict[Lane, dict[Series, Any]] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return self.files[0].run

    @property
    def end(self) -> datetime:
        return self.files[-1].run.time

    @property
    def unreached(self) -> set[str]:
        return set().union(*(file.run.unreached for file in self.files))

    @property
    def absent_shards(self) -> list[str]:
        shards = {file.run.shard for file in self.files}
        total = self.run.shard.rpartition("/")[2]
        if not total.isdecimal() or len(total) > 4:
            return []
        return [name for i in range(int(total)) if (name := f"{i + 1}/{total}") not in shards]


@dataclass(frozen=True)
class History:
    nights: tuple[Night, ...]
    skipped: tuple[str, ...] = ()  # a sentence for each file that was passed over
    unread: tuple[Unread, ...] = ()  # those of them that may hold a run

    def lanes(self) -> dict[Lane, list[Night]]:
        """The nights of each lane.

        A clock's lane also gets the nights on which its hardware measured only other things, so
        that its series can be reported as missing.
        """
        lanes: dict[Lane, list[Night]] = defaultdict(list)
        for night in self.nights:
            measured = any(lane.family != "checks" for lane in night.figures)
            for lane in {**lanes, **night.figures}:
                timed = measured and lane.family not in EXACT
                own = timed and lane.hardware == hardware_of(night.run.machine, lane.family)
                if own or lane in night.figures or _owes_costs(night, lane, lanes[lane]):
                    lanes[lane].append(night)
        return lanes

    def in_service(self, night: Night) -> bool:
        return self.nights[-1].end - night.end <= RETIREMENT


def _owes_costs(night: Night, lane: Lane, earlier: Sequence[Night]) -> bool:
    """Whether `bench` ran with no costs to show, where the same command had some before."""
    run = night.run
    if lane != Lane("costs", run.machine.gpu) or run.selection != earlier[-1].run.selection:
        return False
    return "kernelgauge" in run.versions


class Digester:
    """Digests runs. Equal keys and costs are shared to save memory, as most repeat every night."""

    def __init__(self) -> None:
        self._keys: dict[Series, Series] = {}
        self._costs: dict[Series, tuple[Cost, ...]] = {}
        # By GPU and op: its costs in the last run that had any, and their series.
        self._ops: dict[tuple[str, str], tuple[list[Cost], dict[Series, tuple[Cost, ...]]]] = {}

    def digest(self, run: Run, path: Path) -> Digest:
        figures: dict[Lane, dict[Series, Any]] = defaultdict(dict)
        clocks = {timing.clock for timing in run.timings}
        lanes = {clock: Lane(clock, hardware_of(run.machine, clock)) for clock in clocks}
        for timing in run.timings:
            if times := process_times(timing):
                point = Point(median(times), yardstick_of(timing), len(times), bool(timing.flags))
                figures[lanes[timing.clock]][self._key(series_of(timing))] = point
        if costs := self._cost_series(run):
            figures[Lane("costs", run.machine.gpu)] = costs
        unreached = run.unreached
        for check in run.checks:
            if check.op in unreached:
                continue
            key = self._key(check_key(check))
            findings = tuple(replace(finding, error_map=()) for finding in check.findings)
            figures[Lane("checks", run.machine.gpu)][key] = replace(check, findings=findings)
        return Digest(
            path,
            replace(run, timings=(), costs=(), checks=(), targets={}, sources=()),
            dict(figures),
        )

    def _cost_series(self, run: Run) -> dict[Series, tuple[Cost, ...]]:
        """Only the ops whose costs have changed are sorted into series again."""
        by_op: dict[str, list[Cost]] = defaultdict(list)
        for op, some in groupby(run.costs, attrgetter("op")):
            by_op[op] += some
        figures: dict[Series, tuple[Cost, ...]] = {}
        for op, costs in by_op.items():
            last_costs, series = self._ops.get((run.machine.gpu, op), ([], {}))
            if costs != last_costs:
                series = {}
                for key, group in self._group(costs).items():
                    if self._costs.get(key) != group:
                        self._costs[key] = group
                    series[self._key(key)] = self._costs[key]
            self._ops[run.machine.gpu, op] = costs, series
            figures.update(series)
        return figures

    def _key(self, key: Series) -> Series:
        return self._keys.setdefault(key, key)

    @staticmethod
    def _group(costs: Sequence[Cost]) -> dict[Series, tuple[Cost, ...]]:
        """The kernels of one call share a key, so that they can be renamed or split."""
        groups = defaultdict(list)
        for cost in costs:
            if math.isfinite(cost.value):
                where = (cost.op, cost.workload, cost.dtype, cost.phase, cost.metric)
                key = Series(*where, kernel="*" if cost.kernel else "", target=cost.target)
                groups[key].append(cost)
        return {key: tuple(group) for key, group in groups.items()}


def check_key(check: CheckRecord) -> Series:
    """The series of a check, which includes the file's name because ops may share a name.

    The folder is left out, since it differs from one checkout to another.
    """
    return Series(check.op, Path(check.file).name, check.dtype, metric="check")


def read_runs(
    source: Path, skipped: list[str], branch: str | None = None
) -> Iterator[tuple[Path, Run]]:
    """Every usable run under `source`. A sentence is added to `skipped` for each other file."""
    folder = Folder(source, branch, [source / ACCEPTED_FOLDER])
    yield from folder.runs()
    skipped += folder.skipped


def load_history(source: Path, branch: str | None = None, ignore: Path | None = None) -> History:
    folder = Folder(source, branch, [source / ACCEPTED_FOLDER, *filter(None, [ignore])])
    digester = Digester()
    # Digests hold no cycles, and each pass of the garbage collector would visit every figure.
    with no_collection():
        files = [digester.digest(run, path) for path, run in folder.runs()]
    files.sort(key=lambda file: file.run.time)
    _separate_hosts(files)
    nights: list[Night] = []
    for file in files:
        night = _night_of(file, nights)
        night.files.append(file)
        for lane, figures in file.figures.items():
            night.figures[lane] = (
                night.figures[lane] | figures if lane in night.figures else figures
            )
    for earlier, night in pairwise(nights):
        _complete_rerun(earlier, night)
    return History(
        nights=tuple(night for night in nights if night.files),
        skipped=tuple(folder.skipped),
        unread=tuple(folder.lost_runs({file.path: file.run for file in files})),
    )


def lane_of_host(lane: Lane, host: str) -> Lane:
    return Lane(lane.family, f"{lane.hardware} ({host})")


def _separate_hosts(files: list[Digest]) -> None:
    imported = defaultdict(list)
    for file in files:
        if file.run.machine.runtime:
            imported[hardware_of(file.run.machine, "wall")].append(file)
    for group in imported.values():
        hosts = {file.run.machine.host for file in group}
        if 1 < len(hosts) <= min(MOST_HOSTS, len(group) / RUNS_PER_HOST):
            for file in group:
                file.figures = {
                    lane_of_host(lane, file.run.machine.host): figures
                    for lane, figures in file.figures.items()
                }


def _night_of(file: Digest, nights: list[Night]) -> Night:
    """The night that a file joins: one of its commit that has none of its series, or a new one."""
    for night in reversed(nights):
        if file.run.time - night.run.time > NIGHT:
            break
        if _same_job(night.run, file.run):
            keys = set().union(*file.figures.values())
            shards = {other.run.shard for other in night.files} - {""}
            if file.run.shard not in shards and all(map(keys.isdisjoint, night.figures.values())):
                return night
            break
    nights.append(Night([]))
    return nights[-1]


def _same_job(run: Run, other: Run) -> bool:
    if run.shard and other.shard:  # a pool's runners need not have the same CPU
        alike = run.shard.rpartition("/")[2] == other.shard.rpartition("/")[2]
    else:
        alike = run.machine.cpu == other.machine.cpu and run.shard == other.shard
    return alike and (run.commit, run.machine.gpu) == (other.commit, other.machine.gpu)


def _complete_rerun(earlier: Night, night: Night) -> None:
    """Shards that were run again replace their first attempts, and make no night of their own."""
    if not (earlier.files and night.absent_shards and _same_job(earlier.run, night.run)):
        return
    if night.end - earlier.run.time > NIGHT:
        return
    again = {file.run.shard for file in night.files}
    kept = [file for file in earlier.files if file.run.shard not in again]
    earlier.files, night.files = [], kept + night.files
    for file in kept:
        for lane, figures in file.figures.items():
            night.figures[lane] = figures | night.figures.get(lane, {})
