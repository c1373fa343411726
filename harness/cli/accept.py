"""`kernelgauge accept`."""

from typing import Annotated

import typer

from kernelgauge.cli.report import (
    Branch,
    History,
    Threshold,
    as_usage_error,
    parse_threshold,
    policy,
    say,
    standing,
)
from kernelgauge.model.errors import UsageError


def command(
    history: History,
    patterns: Annotated[
        list[str],
        typer.Argument(
            metavar="OP...",
            help="An op's name, or a pattern over series' names such as 'rms_norm*bytes*'.",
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

    if history.is_file():
        raise UsageError(f"{history} is a file: give the history's folder")
    with as_usage_error():
        outcome = assess_folder(history, parse_threshold(threshold), branch, policy=policy())
        rows = standing(patterns, reason, outcome)
        path = accept(history, rows, words.printable(reason.strip()))
    for row in rows:
        say(words.printable(f"accepted  {row.series.name}: {words.figures(row)}"))
    say(f"Wrote {path}. Delete it to undo this.")
