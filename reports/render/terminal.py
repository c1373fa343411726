"""An outcome as lines for a terminal. What matters most comes last, where it stays in view."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgauge.exit_codes import ExitCode
from kernelgauge.reports.render import words
from kernelgauge.reports.render.briefing import Entry, briefing, full_entry, rows_taken
from kernelgauge.reports.render.headline import headline
from kernelgauge.reports.render.invocation import UNKNOWN_INVOCATION, Invocation
from kernelgauge.reports.render.items import items_of
from kernelgauge.reports.render.warnings import warnings_of
from kernelgauge.reports.verdicts.outcome import Outcome

SMALLEST_SCREEN = (80, 24)  # columns and rows; a log is taken to be read on one of these
MOST_LINES = 20  # of each list that leaves the exit code alone; the others are shown whole
_ENTRY_STYLES = {"improved": "green", "inconclusive": "yellow", "not checked": "yellow"}
_HEADLINE_STYLES = {
    ExitCode.OK: "bold green",
    ExitCode.FAILED: "bold red",
    ExitCode.ERROR: "bold red",
}

Line = tuple[str, str]  # the text, and a rich style


def lines(
    outcome: Outcome,
    invocation: Invocation = UNKNOWN_INVOCATION,
    page: Path | None = None,
    screen: tuple[int, int] = SMALLEST_SCREEN,
) -> Iterator[Line]:
    for text, style in _lines(outcome, invocation, page, screen):
        yield words.printable(text), style


def _lines(
    outcome: Outcome, invocation: Invocation, page: Path | None, screen: tuple[int, int]
) -> Iterator[Line]:
    width, height = screen
    items = items_of(outcome)
    footer = [(f"Report: {page}", "")] if page else []
    style = _HEADLINE_STYLES.get(invocation.exit_code(outcome), "bold yellow")
    footer.append((headline(outcome, invocation), style))
    # The shell's next prompt takes a row too.
    rows = height - 1 - sum(rows_taken(text, width) for text, _ in footer)
    ending = briefing(outcome, invocation, items, width, rows)

    yield words.provenance(outcome), "dim"
    yield from _list("note", outcome.notes, "dim")
    yield from _list("tolerance", words.tolerances(outcome), "dim")
    yield from _list("margin", words.creeping(outcome), "")
    yield from _list("ignored", outcome.skipped, "yellow")
    yield from _list("missing series of", words.missing_ops(outcome), "yellow")
    warnings = [warning.brief for warning in warnings_of(outcome.checks)]
    yield from _list("warning", warnings, "yellow")
    minor = [item for item in items if not item.gates]
    for item in minor[:MOST_LINES]:
        yield from _entry(full_entry(item, outcome))
    if len(minor) > MOST_LINES:
        yield f"... and {len(minor) - MOST_LINES} more changes that do not block", "dim"
    if list(outcome.unchecked) != [e.text for e in ending.entries if e.label == "not checked"]:
        for sentence in outcome.unchecked:
            yield f"not checked  {sentence}", "yellow"
    if not ending.is_complete:
        for item in items:
            if item.gates:
                yield from _entry(full_entry(item, outcome))
    yield words.tally(outcome), ""
    if ending.entries:
        yield "", ""
    for entry in ending.entries:
        yield from _entry(entry)
    yield from footer


def _entry(entry: Entry) -> Iterator[Line]:
    first, *rest = entry.lines
    yield first, "red" if entry.gates else _ENTRY_STYLES.get(entry.label.partition(" (")[0], "")
    for line in rest:
        yield line, ""


def _list(label: str, sentences: Sequence[str], style: str) -> Iterator[Line]:
    for sentence in sentences[:MOST_LINES]:
        yield f"{label}  {sentence}", style
    if len(sentences) > MOST_LINES:
        yield f"{label}  ... and {len(sentences) - MOST_LINES} more", style
