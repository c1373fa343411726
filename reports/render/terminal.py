"""An outcome as lines for a terminal."""

from collections.abc import Iterator, Sequence

from kernelgauge.reports.render import words
from kernelgauge.reports.verdicts.outcome import Outcome, Row, Verdict, group_alike

MOST_LINES = 20  # of each list, but for regressions and failures, which are all shown
_STYLES = {"regressed": "red", "improved": "green", "inconclusive": "yellow"}

Line = tuple[str, str]  # the text, and a rich style


def lines(outcome: Outcome) -> Iterator[Line]:
    for text, style in _lines(outcome):
        yield words.printable(text), style


def _lines(outcome: Outcome) -> Iterator[Line]:
    yield words.provenance(outcome), "dim"
    for problem in outcome.problems:
        finding = problem.finding
        message = finding.message.strip().partition("\n")[0]
        failing = problem.state in ("new", "standing")
        name = " ".join(filter(None, (problem.op, finding.dtype)))
        yield f"{problem.state} finding  {name}: {finding.kind}: {message}", "red" * failing
        if failing and finding.repro:
            yield f"    {finding.repro}", ""
        if command := words.bisect_problem(outcome, problem):
            yield f"    in {words.since(problem.onset)}", ""
            yield f"    {command}", ""
    groups = words.news(outcome)
    most = sum(group[0].stands for group in groups) + MOST_LINES
    for group in groups[:most]:
        yield from _group(group, outcome)
    if len(groups) > most:
        yield f"... and {len(groups) - most} more changes", "dim"
    absent = group_alike(row for row in outcome.rows if row.verdict is Verdict.MISSING)
    names = list(dict.fromkeys(group[0].series.op for group in absent))
    yield from _list("missing series of", names, "yellow")
    yield from _list("margin", [words.creep(c) for c in outcome.checks if c.creep is not None], "")
    yield from _list("tolerance", words.tolerances(outcome), "dim")
    yield from _list("note", outcome.notes, "dim")
    yield from _list("passed over", outcome.skipped, "yellow")
    yield from _list("not checked", outcome.unchecked, "yellow")
    yield words.tally(outcome), ""
    yield (
        words.headline(outcome),
        {"OK": "bold green", "FAILED": "bold red"}.get(outcome.exit_code.name, "bold yellow"),
    )


def _group(group: Sequence[Row], outcome: Outcome) -> Iterator[Line]:
    row = group[0]
    size = ", 95% interval ".join(filter(None, (words.change(row), words.interval(row))))
    title = f"{row.series.op}: {words.subject(row)} {words.figures(row)}"
    label = words.label(row)
    yield f"{label}  {title}{f' ({size})' if size else ''}", _STYLES.get(label, "")
    since = "" if outcome.comparison else words.since(row.onset)
    when = (since and f"in {since}", words.bisect_row(outcome, row))
    for detail in (row.reason, words.where(group), *when, row.accepted):
        if detail:
            yield f"    {detail}", ""


def _list(label: str, items: Sequence[str], style: str) -> Iterator[Line]:
    for item in items[:MOST_LINES]:
        yield f"{label}  {item}", style
    if len(items) > MOST_LINES:
        yield f"{label}  ... and {len(items) - MOST_LINES} more", style
