"""An outcome as lines for a terminal."""

from collections.abc import Iterator, Sequence

from kernelgauge.reports.render import words
from kernelgauge.reports.render.items import Item, items_of
from kernelgauge.reports.verdicts.outcome import Outcome

MOST_LINES = 20  # of each list, but for regressions and failures, which are all shown
_STYLES = {"failed": "red", "regressed": "red", "improved": "green", "inconclusive": "yellow"}

Line = tuple[str, str]  # the text, and a rich style


def lines(outcome: Outcome) -> Iterator[Line]:
    for text, style in _lines(outcome):
        yield words.printable(text), style


def _lines(outcome: Outcome) -> Iterator[Line]:
    yield words.provenance(outcome), "dim"
    items = items_of(outcome)
    most = sum(item.gates for item in items) + MOST_LINES
    for item in items[:most]:
        yield from _item(item, outcome)
    if len(items) > most:
        yield f"... and {len(items) - most} more changes", "dim"
    yield from _list("missing series of", words.missing_ops(outcome), "yellow")
    yield from _list("margin", words.creeping(outcome), "")
    yield from _list("tolerance", words.tolerances(outcome), "dim")
    yield from _list("note", outcome.notes, "dim")
    yield from _list("passed over", outcome.skipped, "yellow")
    yield from _list("not checked", outcome.unchecked, "yellow")
    if outcome.comparison and outcome.regressions:
        yield 'If that is meant, run this again with --waive OP --reason "...".', "dim"
    yield words.tally(outcome), ""
    yield (
        words.headline(outcome),
        {"OK": "bold green", "FAILED": "bold red"}.get(outcome.exit_code.name, "bold yellow"),
    )


def _item(item: Item, outcome: Outcome) -> Iterator[Line]:
    title = ": ".join(filter(None, [item.op, item.title]))
    yield f"{item.tag}  {title}", _STYLES.get(item.label, "")
    since = "" if outcome.comparison else words.since(item.onset)
    for detail in filter(
        None, [*item.details, item.where, since and f"in {since}", *item.commands]
    ):
        yield f"    {detail}", ""


def _list(label: str, items: Sequence[str], style: str) -> Iterator[Line]:
    for item in items[:MOST_LINES]:
        yield f"{label}  {item}", style
    if len(items) > MOST_LINES:
        yield f"{label}  ... and {len(items) - MOST_LINES} more", style
