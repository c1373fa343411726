"""What was decided. The renderers read these records and decide nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from kernelgauge.exit_codes import ExitCode
from kernelgauge.reports.store.schema import CheckRecord, FindingRecord, LimitRecord, Run
from kernelgauge.reports.store.series import Series

# An improvement, an accepted regression or a missing series is reported for this many runs.
RECENT = 30


class Verdict(StrEnum):
    """The verdicts on a series, worst first."""

    REGRESSED = "regressed"
    ADVISORY = "advisory"  # worse, but it gates nothing
    INCONCLUSIVE = "inconclusive"
    IMPROVED = "improved"
    MISSING = "missing"
    NEW = "new"
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Onset:
    """When a change appeared: after one run, and no later than another."""

    after_commit: str
    by_commit: str
    after_time: datetime
    by_time: datetime
    environment: tuple[str, ...] = ()  # such as "triton 3.7.0 → 3.8.0"
    drift: bool = False

    @classmethod
    def between(cls, before: Run, after: Run, drift: bool = False) -> "Onset":
        changes = version_changes(before, after)
        return cls(before.commit, after.commit, before.time, after.time, changes, drift)


@dataclass(frozen=True)
class Trend:
    runs: Sequence[Run]
    values: Sequence[float]
    levels: tuple[tuple[int, int, float], ...] = ()  # first run, last run, value


@dataclass(frozen=True, kw_only=True)
class Row:
    series: Series
    hardware: str = ""
    exact: bool = False
    estimate: bool = False
    verdict: Verdict
    before: float | None = None
    after: float | None = None
    interval: tuple[float, float] | None = None  # 95%, of the relative change
    reason: str = ""
    onset: Onset | None = None
    accepted: str = ""  # the user's reason
    advice: str = ""  # why it is only advisory
    lost: bool = False  # missing, though the last run should have measured it
    shared: bool = False  # the machine may have moved it, with the other series
    slack: float = 0.0  # a difference of an exact figure up to this is no change
    trend: Trend | None = None

    @property
    def change(self) -> float | None:
        return self.after / self.before - 1 if self.before and self.after is not None else None

    @property
    def stands(self) -> bool:
        return self.verdict is Verdict.REGRESSED and not self.accepted

    @property
    def rank(self) -> tuple[int, bool, float]:
        from_nothing = float("inf") if self.after and self.before == 0 else 0.0
        size = from_nothing if self.change is None else abs(self.change)
        return list(Verdict).index(self.verdict), bool(self.accepted), -size


@dataclass(frozen=True)
class TrackedFinding:
    op: str
    hardware: str
    state: str  # "new", "standing", "known" or "fixed"
    finding: FindingRecord
    onset: Onset | None = None


@dataclass(frozen=True)
class Checked:
    check: CheckRecord
    hardware: str
    creep: float | None = None  # what the margin used to be, if it nears the allowance
    margins: Sequence[float] = ()  # of its passes, oldest first


@dataclass(frozen=True)
class Limited:
    limit: LimitRecord
    shrunk_from: LimitRecord | None = None
    onset: Onset | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    comparison: bool = False  # of two runs, as opposed to a history
    run_count: int
    threshold: float
    latest: tuple[Run, ...]  # the files of the last run on each hardware, in full
    base: Run | None = None
    times: Sequence[datetime] = ()  # of the runs of a history
    rows: tuple[Row, ...] = ()  # worst first
    problems: tuple[TrackedFinding, ...] = ()
    checks: tuple[Checked, ...] = ()
    limits: tuple[Limited, ...] = ()
    unchecked: tuple[str, ...] = ()  # these make the exit code 3
    unread: tuple[str, ...] = ()  # those of them about a file that may be the last run
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    @property
    def regressions(self) -> list[Row]:
        return [row for row in self.rows if row.stands]

    @property
    def waivable(self) -> list[Row]:
        """The regressions that stand, and the series that are lost."""
        return [row for row in self.rows if row.stands or (row.lost and not row.accepted)]

    @property
    def failures(self) -> list[TrackedFinding]:
        """The findings that fail the report. In a comparison of two runs, only new ones do."""
        states = ("new",) if self.comparison else ("new", "standing")
        return [problem for problem in self.problems if problem.state in states]

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(row.verdict for row in self.rows)
        return {verdict.value: counts[verdict] for verdict in Verdict}

    @property
    def exit_code(self) -> ExitCode:
        if self.regressions or self.failures:
            return ExitCode.FAILED
        return ExitCode.UNCHECKED if self.unchecked else ExitCode.OK


def version_changes(before: Run, after: Run) -> tuple[str, ...]:
    return tuple(
        f"{name} {before.versions[name]} → {version}"
        for name, version in after.versions.items()
        if before.versions.get(name, version) != version
    )
