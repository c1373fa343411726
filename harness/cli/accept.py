"""`kernelgauge accept`."""

from fnmatch import fnmatchcase
from typing import Annotated

import typer

from kernelgauge.cli.report import Branch, History, Threshold, as_usage_error, parse_threshold, say
from kernelgauge.model.errors import UsageError


def command(
    history: History,
    patterns: Annotated[
        list[str],
        typer.Argument(
            metavar="OP...",
            help="An op's name, or a pattern over series' names such as 'rms_norm*registers*'.",
        ),
    ],
    reason: Annotated[str, typer.Option(help="Why. It is kept, and shown in the reports.")],
    threshold: Threshold = None,
    branch: Branch = None,
) -> None:
    """Accept standing regressions, so that later runs are held to the new level."""
    from kernelgauge.reports.render import words
    from kernelgauge.reports.verdicts.acceptance import accept
    from kernelgauge.reports.verdicts.assess import assess_folder

    if not reason.strip():
        raise UsageError("--reason must say why the regression is accepted")
    if history.is_file():
        raise UsageError(f"{history} is a file: give the history's folder")
    with as_usage_error():
        standing = assess_folder(history, parse_threshold(threshold), branch).regressions
        chosen = set()
        for pattern in patterns:
            matches = {
                index
                for index, row in enumerate(standing)
                if _matches(pattern, row.series.op, row.series.name)
            }
            if not matches:
                ops = ", ".join(dict.fromkeys(row.series.op for row in standing)) or "none"
                raise UsageError(f"no standing regression matches {pattern}. Ops with one: {ops}")
            chosen |= matches
        rows = [standing[index] for index in sorted(chosen)]
        path = accept(history, rows, words.printable(reason.strip()))
    for row in rows:
        say(words.printable(f"accepted  {row.series.name}: {words.figures(row)}"))
    say(f"Wrote {path}. Delete it to undo this.")


def _matches(pattern: str, op: str, name: str) -> bool:
    """Brackets are literal: pytest puts them in the names of its tests."""
    pattern = pattern.replace("[", "[[]")
    return any(fnmatchcase(text, pattern) for text in (op, op.rpartition("::")[2], name))
