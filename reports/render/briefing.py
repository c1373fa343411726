"""One screen for whoever is on call: what broke, and the command to run next.

The terminal ends with it, and the Markdown begins with it. Where it does not fit, texts are cut
and ops are only named. A command is never cut.
"""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len, set_cell_size

from kernelgauge.exit_codes import ExitCode
from kernelgauge.reports.render import commands, words
from kernelgauge.reports.render.invocation import Invocation
from kernelgauge.reports.render.items import Item
from kernelgauge.reports.render.warnings import warnings_of
from kernelgauge.reports.store.metrics import plural
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.verdicts.outcome import Outcome

INDENT = "    "
# The status of a check, and the level of a benchmark's note, that go with each exit code.
_CAUSES = {
    ExitCode.ERROR: ("error", "error"),
    ExitCode.FAILED: ("failed", "finding"),
    ExitCode.UNCHECKED: ("unchecked", "unchecked"),
}


@dataclass(frozen=True)
class Entry:
    label: str  # kernelgauge's own words; the other fields may hold users' text
    text: str
    details: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    gates: bool = False

    @property
    def lines(self) -> list[str]:
        indented = [INDENT + line for line in (*self.details, *self.commands)]
        return [f"{self.label}  {self.text}" if self.text else f"{self.label}:", *indented]


@dataclass(frozen=True)
class Briefing:
    entries: list[Entry]
    is_complete: bool  # it has every failure and regression, with all of their details


def rows_taken(line: str, width: int) -> int:
    """The rows of a terminal that a line fills once it has wrapped."""
    return max(1, -(-cell_len(words.printable(line)) // width))


def full_entry(item: Item, outcome: Outcome) -> Entry:
    details = [*item.details, item.where]
    if item.onset and not outcome.comparison:
        details.append(f"in {words.since(item.onset)}")
    text = f"{item.op}: {item.title}" if item.op else item.title
    return Entry(item.tag, text, tuple(filter(None, details)), item.commands, item.gates)


def briefing(
    outcome: Outcome, invocation: Invocation, items: Sequence[Item], width: int, rows: int
) -> Briefing:
    """The fullest briefing that fits, or else the shortest that there is."""
    broken = [item for item in items if item.gates]
    opening = list(_recorded_run_entries(outcome, invocation))
    closing = [*_next_steps(outcome, invocation, broken), *_the_rest(outcome, items)]

    def cut(entries: Sequence[Entry], text_rows: int) -> list[Entry]:
        return [_cut(entry, text_rows * width) for entry in entries]

    def fits(entries: Sequence[Entry]) -> bool:
        return sum(rows_taken(line, width) for entry in entries for line in entry.lines) <= rows

    in_full = [full_entry(item, outcome) for item in broken]
    entries = [*cut(opening, 2), *in_full, *cut(closing, 2)]
    if fits(entries):
        return Briefing(entries, is_complete=True)
    for count, text_rows in _sizes_to_try(broken, rows):
        shown = _most_urgent(broken, count)
        entries = [*opening, *map(_brief_entry, shown), *_other_ops(broken, shown), *closing]
        entries = cut(entries, text_rows)
        if fits(entries):
            break
    return Briefing(entries, is_complete=not broken)


def _sizes_to_try(broken: Sequence[Item], rows: int) -> Iterator[tuple[int, int]]:
    """How many items to spell out, and the rows for each text.

    Texts are cut to one row before the only example of a failure or of a regression is dropped.
    """
    kinds = len({item.label for item in broken})
    for text_rows in (2, 1):
        for count in range(min(len(broken), rows), kinds - 1, -1):
            yield count, text_rows
    yield 1, 1


def _most_urgent(broken: Sequence[Item], count: int) -> list[Item]:
    """The first failure and the first regression, then the others in their order."""
    firsts: dict[str, int] = {}
    for index, item in enumerate(broken):
        firsts.setdefault(item.label, index)
    chosen = list(dict.fromkeys([*firsts.values(), *range(len(broken))]))[:count]
    return [broken[index] for index in sorted(chosen)]


def _brief_entry(item: Item) -> Entry:
    return Entry(item.tag, f"{item.op}: {item.summary}", commands=item.commands[:1], gates=True)


def _other_ops(broken: Sequence[Item], shown: Sequence[Item]) -> Iterator[Entry]:
    for label in ("failed", "regressed"):
        named = {item.op for item in shown if item.label == label}
        others = dict.fromkeys(
            item.op for item in broken if item.label == label and item.op not in named
        )
        if others:
            count = f"{len(others):,} more" if named else f"{len(others):,}"
            yield Entry(f"{count} {label}", ", ".join(others), gates=True)


def _cut(entry: Entry, cells: int) -> Entry:
    """The entry with its first line cut to that many cells, at the end of a word if possible."""
    text = words.printable(" ".join(entry.text.split()))
    room = max(cells - len(entry.label) - 2, 20)
    if cell_len(text) > room:
        start = textwrap.wrap(text[: 2 * room], room - 3, break_on_hyphens=False)[0]
        if 2 * len(start) < room:  # a long name or path follows
            start = text
        text = set_cell_size(start, room - 3).rstrip() + "..."
    return replace(entry, text=text)


def _recorded_run_entries(outcome: Outcome, invocation: Invocation) -> Iterator[Entry]:
    """Why `run` exits with a worse code than the history alone would give."""
    if not invocation.is_worse_than(outcome):
        return
    if invocation.recorded_code is ExitCode.INTERRUPTED:
        yield Entry("interrupted", "The results so far were recorded. Run it again.", gates=True)
        return
    status, level = _CAUSES[invocation.recorded_code]
    label = "not checked" if status == "unchecked" else status
    causes = list(_causes_in(invocation.recorded, status, level)) if invocation.recorded else []
    if not causes:
        yield Entry(label, "See the output of the check and of the benchmarks.", gates=True)
        return
    op, message, command = causes[0]
    yield Entry(label, f"{op}: {message}", commands=(command,) if command else (), gates=True)
    if others := dict.fromkeys(other for other, _, _ in causes if other != op):
        yield Entry(f"{len(others):,} more", ", ".join(others), gates=True)


def _causes_in(run: Run, status: str, level: str) -> Iterator[tuple[str, str, str]]:
    """The op, the message and the next command of each such check and note."""
    for check in run.checks:
        if check.status == status:
            findings = [finding for finding in check.findings if not finding.known]
            command = commands.rerun("check", [run], check.op)
            if status == "failed" and findings:
                yield check.op, findings[0].message, findings[0].repro or command
            else:
                yield check.op, "; ".join(check.unchecked), command
    for note in run.notes:
        if note.level == level and note.op:
            yield note.op, note.message, commands.rerun("bench", [run], note.op)


def _next_steps(
    outcome: Outcome, invocation: Invocation, broken: Sequence[Item]
) -> Iterator[Entry]:
    if regressed := [item.op for item in broken if item.label == "regressed"]:
        verb = "waive" if outcome.comparison else "accept"
        command = commands.accept(outcome, invocation, regressed[0])
        yield Entry(f"if a regression is intended, {verb} it", "", commands=(command,))
    if outcome.unchecked:
        yield from _unchecked_entries(outcome, invocation)


def _unchecked_entries(outcome: Outcome, invocation: Invocation) -> Iterator[Entry]:
    """The first thing that was not checked, and what to do about it."""
    first, count = outcome.unchecked[0], len(outcome.unchecked)
    label = "not checked" if count == 1 else f"not checked (1 of {count:,})"
    rerun = _rerun_for(outcome, first)
    yield Entry(label, first, commands=(rerun,) if rerun else ())
    lost = [row.series.op for row in outcome.rows if words.is_lost(row)]
    if outcome.unread:
        yield Entry("next", "Repair the unreadable run file, or remove it and measure again.")
    elif lost:
        command = commands.accept(outcome, invocation, lost[0])
        yield Entry("if a series was dropped on purpose", "", commands=(command,))
    elif invocation.recorded and invocation.exit_code(outcome) is ExitCode.UNCHECKED:
        yield Entry("hint", "With --allow-unchecked, this does not fail the run.")
    elif not rerun:
        yield Entry("next", "Measure what is missing, on the same hardware, and repeat this.")


def _rerun_for(outcome: Outcome, sentence: str) -> str:
    """The check or the benchmark of the op that an unchecked sentence begins with, if any."""
    suspects = [
        ("check", checked.check.op)
        for checked in outcome.checks
        if checked.check.status in ("unchecked", "error")
    ]
    for run in outcome.latest:
        suspects += [("bench", note.op) for note in run.notes if words.is_unmeasured(note)]
    for command, op in suspects:
        if sentence.startswith((f"{op}:", f"{op} ·")):
            return commands.rerun(command, outcome.latest, op)
    return ""


def _the_rest(outcome: Outcome, items: Sequence[Item]) -> Iterator[Entry]:
    """A count of all that leaves the exit code alone."""
    labels = Counter(item.label for item in items if not item.gates)
    counts = []
    if warnings := warnings_of(outcome.checks):
        counts.append(plural(len(warnings), "warning"))
    counts += [f"{count:,} {label}" for label, count in labels.items()]
    if outcome.skipped:
        counts.append(f"{plural(len(outcome.skipped), 'file')} ignored")
    if outcome.notes:
        counts.append(plural(len(outcome.notes), "note"))
    if counts:
        yield Entry("not blocking", ", ".join(counts))
