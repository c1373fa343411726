"""What changed, as one item for each cause, in the order in which a reader should meet them."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kernelgauge.reports.render import words
from kernelgauge.reports.render.limits import by_room, where_of
from kernelgauge.reports.store.metrics import METRICS, plural
from kernelgauge.reports.verdicts.outcome import (
    RECENT,
    Limited,
    Onset,
    Outcome,
    Problem,
    Row,
    Verdict,
)
from kernelgauge.reports.verdicts.shapes import SHORTEST_LEVEL

T = TypeVar("T")

# Worst first. The first two set the exit code.
LABELS = (
    "failed",
    "regressed",
    "inconclusive",
    "advisory",
    "improved",
    "fixed",
    "accepted",
    "known",
)
_CAUSES_FIRST = {metric: at for at, metric in enumerate([*METRICS, "host_time"])}
_MOST_NAMED = 5  # of the times that the machine may have moved
_USUAL_TARGETS = ("", "sm_90")  # to speak for the others, where a team has named no card


@dataclass(frozen=True)
class Item:
    label: str
    op: str  # empty for what the machine did to many ops
    title: str
    details: tuple[str, ...] = ()
    where: str = ""
    onset: Onset | None = None
    age: int = 0  # the runs since it began, that one included
    is_new: bool = False
    commands: tuple[str, ...] = ()
    rows: Sequence[Row] = ()  # the first speaks for the others
    problems: Sequence[Problem] = ()

    @property
    def gates(self) -> bool:
        return self.label in LABELS[:2]

    @property
    def tag(self) -> str:
        return f"{self.label}, new" if self.is_new else self.label

    @property
    def rank(self) -> tuple[bool, bool, int, int]:
        return not self.gates, not self.is_new, LABELS.index(self.label), self.age


def grouped(things: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for one in things:
        groups[key(one)].append(one)
    return list(groups.values())


def items_of(outcome: Outcome) -> list[Item]:
    """What gates comes first, and of that what is new."""
    found = [
        _of_findings(outcome, problems)
        for problems in grouped(outcome.problems, lambda one: (one.op, one.hardware, one.state))
    ]
    shrunk = [limited for limited in by_room(outcome.limits) if limited.shrunk_from]
    found += [_of_limits(outcome, own) for own in grouped(shrunk, lambda each: each.limit.op)]
    moved = [row for row in outcome.rows if _is_news(outcome, row)]
    for rows in grouped((row for row in moved if not row.shared), lambda row: row.series.op):
        found += [_of_rows(outcome, cause) for cause in _causes(rows)]
    for rows in grouped((row for row in outcome.rows if row.shared), lambda row: row.hardware):
        ops = words.names([row.series.op for row in rows])
        where = f"{plural(len(rows), 'time')} of {ops}, on {rows[0].hardware}"
        largest = tuple(f"{row.series.op}: {words.move(row)}" for row in rows[:_MOST_NAMED])
        found.append(
            Item("inconclusive", "", rows[0].reason, largest, where, rows[0].onset, rows=rows)
        )
    return sorted(found, key=lambda item: item.rank)


def _age(outcome: Outcome, onset: Onset | None) -> int:
    return sum(time >= onset.by_time for time in outcome.times) if onset else len(outcome.times)


def _is_news(outcome: Outcome, row: Row) -> bool:
    if row.verdict is Verdict.INCONCLUSIVE:
        return row.onset is not None or (row.trend is None and abs(row.change or 0) >= 0.1)
    if row.verdict is Verdict.ADVISORY or (row.accepted and row.exact):
        return _age(outcome, row.onset) <= RECENT
    return row.verdict in (Verdict.REGRESSED, Verdict.IMPROVED)


def _causes(rows: Sequence[Row]) -> list[list[Row]]:
    """One edit moves many figures, some for the better. They are those that moved at one time."""
    causes: list[list[Row]] = []
    for row in sorted(rows, key=_prominence):
        same = (one for one in causes if _coincide(one[0].onset, row.onset))
        if cause := next(same, None):
            cause.append(row)
        else:
            causes.append([row])
    return causes


def _prominence(row: Row) -> tuple[object, ...]:
    """A time leads its costs, and a cause its effects."""
    series = row.series
    order = _CAUSES_FIRST.get(series.metric, -1)
    return LABELS.index(words.label(row)), order, series.target not in _USUAL_TARGETS, row.rank


def _coincide(first: Onset | None, second: Onset | None) -> bool:
    """Ranges that only touch count too, since a change of time may be placed one run off."""
    if first is None or second is None:
        return first is second
    # A pull request's base may be measured after it.
    starts, ends = zip(
        *(sorted((one.after_time, one.by_time)) for one in (first, second)), strict=True
    )
    return max(starts) <= min(ends)


def _clauses(row: Row, told: set[str]) -> Iterator[str]:
    """Those of its reason that say more than the ones before them, other than another figure."""
    for clause in filter(None, [*row.reason.split("; "), row.advice, row.accepted]):
        if (gist := re.sub(r"\s\(?[\d.,]+( \w{1,3}\b)?\)?", "", clause)) not in told:
            told.add(gist)
            yield clause


def _of_rows(outcome: Outcome, rows: list[Row]) -> Item:
    lead, told, details = rows[0], set[str](), []
    label = words.label(lead)
    for first, *_ in grouped(rows, lambda row: (row.series.metric, words.label(row))):
        why = "; ".join(_clauses(first, told))
        kind = "also" if words.label(first) == label else words.label(first)
        said = f"{kind}: {words.move(first)}" + f": {why}" * bool(why)
        details.append(why if first is lead else said)
    age = _age(outcome, lead.onset)
    # A change of time is established no sooner than its level has held.
    is_step = lead.onset is not None and not lead.onset.drift
    is_new = lead.stands and is_step and 0 < age <= (1 if lead.exact else SHORTEST_LEVEL)
    where = " · ".join(filter(None, [lead.series._replace(kernel="").variant, lead.hardware]))
    more = f", and {len(rows) - 1:,} more series" * (len(rows) > 1)
    commands = tuple(filter(None, [words.bisect_row(outcome, lead)]))
    title, details = words.move(lead), list(filter(None, details))
    where = (where + more).removeprefix(", and ")
    return Item(
        label, lead.series.op, title, tuple(details), where, lead.onset, age, is_new, commands, rows
    )


def _of_limits(outcome: Outcome, shrunk: list[Limited]) -> Item:
    lead, *others = shrunk
    assert lead.shrunk_from is not None
    return Item(
        label="advisory",
        op=lead.limit.op,
        title=f"a size limit shrank: {lead.limit.message}",
        details=(
            f"before: {lead.shrunk_from.message}",
            *(f"also: {other.limit.message}" for other in others[:_MOST_NAMED]),
        ),
        where=where_of(lead.limit),
        onset=lead.onset,
        age=_age(outcome, lead.onset),
    )


def _of_findings(outcome: Outcome, problems: list[Problem]) -> Item:
    lead, finding = problems[0], problems[0].finding
    kinds = [group[0].finding for group in grouped(problems, lambda one: one.finding.kind)]
    title, *others = (f"{one.kind}: {one.message.strip().partition(chr(10))[0]}" for one in kinds)
    dtypes = ", ".join(dict.fromkeys(filter(None, (one.finding.dtype for one in problems))))
    repro = finding.repro * (lead.state != "fixed")
    return Item(
        label="failed" if lead.state in ("new", "standing") else lead.state,
        op=lead.op,
        title=title,
        details=(*(f"also: {one}" for one in others), *filter(None, [finding.known])),
        where=" · ".join(filter(None, [finding.case, dtypes, lead.hardware])),
        onset=lead.onset,
        age=_age(outcome, lead.onset),
        is_new=lead.state == "new",
        commands=tuple(filter(None, [repro, words.bisect_problem(outcome, lead)])),
        problems=problems,
    )
