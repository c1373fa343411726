"""What changed, as one item for each cause, in the order in which a reader should meet them."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kernelgauge.reports.render import commands, words
from kernelgauge.reports.render.limits import tightest_first, where_of
from kernelgauge.reports.store.metrics import METRICS, plural
from kernelgauge.reports.verdicts.outcome import (
    RECENT,
    Limited,
    Onset,
    Outcome,
    Row,
    TrackedFinding,
    Verdict,
)
from kernelgauge.reports.verdicts.shapes import SHORTEST_LEVEL

T = TypeVar("T")

GATING_LABELS = ("failed", "regressed")
# Worst first.
LABELS = (*GATING_LABELS, "inconclusive", "advisory", "improved", "fixed", "accepted", "known")
_CAUSES_FIRST = {metric: index for index, metric in enumerate([*METRICS, "host_time"])}
_MOST_DETAILS = 5  # of an item about the machine, or about size limits
_PREFERRED_TARGETS = ("", "sm_90")  # an item's title is about one of these, if one of them moved
_LEAST_INCONCLUSIVE_CHANGE = 0.1  # between two runs, a smaller one is not worth an item
_FIGURE = re.compile(r"\s\(?[\d.,]+( \w{1,3}\b)?\)?")  # such as " (1)" or " 16 KiB"


@dataclass(frozen=True, kw_only=True)
class Item:
    label: str
    op: str  # empty if the machine changed the times of many ops
    title: str
    details: tuple[str, ...] = ()
    where: str = ""
    onset: Onset | None = None
    age: int = 0  # the runs since it began, that one included
    is_new: bool = False
    commands: tuple[str, ...] = ()  # the most useful first
    rows: Sequence[Row] = ()  # the title is about the first
    problems: Sequence[TrackedFinding] = ()

    @property
    def gates(self) -> bool:
        return self.label in GATING_LABELS

    @property
    def tag(self) -> str:
        return f"{self.label}, new" if self.is_new else self.label

    @property
    def summary(self) -> str:
        """The title, with the cause if it is about a cost."""
        if self.rows and self.rows[0].exact and self.details:
            return f"{self.title}: {self.details[0]}"
        return self.title

    @property
    def rank(self) -> tuple[bool, bool, int, int]:
        return not self.gates, not self.is_new, LABELS.index(self.label), self.age


def grouped(things: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return list(groups.values())


def items_of(outcome: Outcome) -> list[Item]:
    """Failures and regressions come first, and among those the new ones."""
    items = []
    for problems in grouped(outcome.problems, lambda p: (p.op, p.hardware, p.state)):
        items.append(_findings_item(outcome, problems))
    shrunk = [limited for limited in tightest_first(outcome.limits) if limited.shrunk_from]
    for limits in grouped(shrunk, lambda limited: limited.limit.op):
        items.append(_limits_item(outcome, limits))
    changed = [row for row in outcome.rows if not row.shared and _deserves_item(outcome, row)]
    for rows in grouped(changed, lambda row: row.series.op):
        items += [_change_item(outcome, together) for together in _group_by_onset(rows)]
    for rows in grouped((row for row in outcome.rows if row.shared), lambda row: row.hardware):
        items.append(_machine_item(rows))
    return sorted(items, key=lambda item: item.rank)


def _age(outcome: Outcome, onset: Onset | None) -> int:
    if onset is None:
        return len(outcome.times)
    return sum(time >= onset.by_time for time in outcome.times)


def _deserves_item(outcome: Outcome, row: Row) -> bool:
    if row.verdict is Verdict.INCONCLUSIVE:
        is_large = abs(row.change or 0) >= _LEAST_INCONCLUSIVE_CHANGE
        return row.onset is not None or (row.trend is None and is_large)
    if row.verdict is Verdict.ADVISORY or (row.accepted and row.exact):
        return _age(outcome, row.onset) <= RECENT
    return row.verdict in (Verdict.REGRESSED, Verdict.IMPROVED)


def _group_by_onset(rows: Sequence[Row]) -> list[list[Row]]:
    """One edit moves many figures, some for the better, so figures that moved together group."""
    groups: list[list[Row]] = []
    for row in sorted(rows, key=_prominence):
        for group in groups:
            if _overlap(group[0].onset, row.onset):
                group.append(row)
                break
        else:
            groups.append([row])
    return groups


def _prominence(row: Row) -> tuple[object, ...]:
    """A time comes before the costs, and a cause before its effects."""
    order = _CAUSES_FIRST.get(row.series.metric, -1)
    is_other_target = row.series.target not in _PREFERRED_TARGETS
    return LABELS.index(words.label(row)), order, is_other_target, row.rank


def _overlap(first: Onset | None, second: Onset | None) -> bool:
    """Ranges that only touch count too, since a change of time may be placed one run off."""
    if first is None or second is None:
        return first is second
    # The ends are sorted because a pull request's base may be measured after it.
    first_start, first_end = sorted((first.after_time, first.by_time))
    second_start, second_end = sorted((second.after_time, second.by_time))
    return max(first_start, second_start) <= min(first_end, second_end)


def _new_reasons(row: Row, said: set[str]) -> str:
    """The row's reasons, less those that were said already with another figure. Updates `said`."""
    clauses = []
    for clause in filter(None, [*row.reason.split("; "), row.advice, row.accepted]):
        without_figures = _FIGURE.sub("", clause)
        if without_figures not in said:
            said.add(without_figures)
            clauses.append(clause)
    return "; ".join(clauses)


def _change_details(rows: Sequence[Row]) -> tuple[str, ...]:
    """The first row's reasons, then a line for each other metric that moved with it."""
    said: set[str] = set()
    details = []
    for row, *_ in grouped(rows, lambda row: (row.series.metric, words.label(row))):
        reasons = _new_reasons(row, said)
        if row is rows[0]:
            details.append(reasons)
        else:
            prefix = "also" if words.label(row) == words.label(rows[0]) else words.label(row)
            details.append(": ".join(filter(None, [prefix, words.move(row), reasons])))
    return tuple(filter(None, details))


def _change_item(outcome: Outcome, rows: list[Row]) -> Item:
    first, series = rows[0], rows[0].series
    age = _age(outcome, first.onset)
    is_step = first.onset is not None and not first.onset.drift
    # A change of time is first reported once its new level has held for some runs.
    age_when_first_reported = 1 if first.exact else SHORTEST_LEVEL
    where = " · ".join(filter(None, [series._replace(kernel="").variant, first.hardware]))
    if len(rows) > 1:
        more = f"{len(rows) - 1:,} more series"
        where = f"{where}, and {more}" if where else more
    command = ""
    if first.verdict is Verdict.REGRESSED:
        command = commands.bisect(outcome, series.op, first.onset, series.metric)
    if first.stands and not command:
        command = commands.rerun("bench", outcome.latest, series.op)
    return Item(
        label=words.label(first),
        op=series.op,
        title=words.move(first),
        details=_change_details(rows),
        where=where,
        onset=first.onset,
        age=age,
        is_new=first.stands and is_step and 0 < age <= age_when_first_reported,
        commands=(command,) if command else (),
        rows=rows,
    )


def _machine_item(rows: list[Row]) -> Item:
    ops = words.names([row.series.op for row in rows])
    return Item(
        label="inconclusive",
        op="",
        title=rows[0].reason,
        details=tuple(f"{row.series.op}: {words.move(row)}" for row in rows[:_MOST_DETAILS]),
        where=f"{plural(len(rows), 'time')} of {ops}, on {rows[0].hardware}",
        onset=rows[0].onset,
        rows=rows,
    )


def _limits_item(outcome: Outcome, shrunk: list[Limited]) -> Item:
    first, *others = shrunk
    assert first.shrunk_from is not None
    return Item(
        label="advisory",
        op=first.limit.op,
        title=f"a size limit shrank: {first.limit.message}",
        details=(
            f"before: {first.shrunk_from.message}",
            *(f"also: {other.limit.message}" for other in others[:_MOST_DETAILS]),
        ),
        where=where_of(first.limit),
        onset=first.onset,
        age=_age(outcome, first.onset),
    )


def _findings_item(outcome: Outcome, problems: list[TrackedFinding]) -> Item:
    first, finding = problems[0], problems[0].finding
    kinds = grouped(problems, lambda problem: problem.finding.kind)
    title, *other_titles = (words.first_line(same[0].finding) for same in kinds)
    details = [f"also: {other}" for other in other_titles]
    if finding.known:
        details.append(finding.known)
    dtypes = dict.fromkeys(problem.finding.dtype for problem in problems if problem.finding.dtype)
    return Item(
        label="failed" if first.state in ("new", "standing") else first.state,
        op=first.op,
        title=title,
        details=tuple(details),
        where=" · ".join(filter(None, [finding.case, ", ".join(dtypes), first.hardware])),
        onset=first.onset,
        age=_age(outcome, first.onset),
        is_new=first.state == "new",
        commands=tuple(filter(None, _finding_commands(outcome, first))),
        problems=problems,
    )


def _finding_commands(outcome: Outcome, problem: TrackedFinding) -> list[str]:
    if problem.state == "fixed":
        return []
    if problem.state == "known":
        return [problem.finding.repro]
    failed_check = any(
        checked.check.op == problem.op and checked.check.status == "failed"
        for checked in outcome.checks
    )
    rerun = commands.rerun("check" if failed_check else "bench", outcome.latest, problem.op)
    bisect = commands.bisect(outcome, problem.op, problem.onset) if problem.onset else ""
    return [problem.finding.repro or rerun, bisect]
