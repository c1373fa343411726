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
from kernelgauge.exit_codes import ExitCode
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
    """Accept standing regressions and lost series. Later runs are held to the new level."""
    from kernelgauge.reports.render import words
    from kernelgauge.reports.store.history import ACCEPTED_FOLDER
    from kernelgauge.reports.store.waivers import write_accepted
    from kernelgauge.reports.verdicts.assess import assess_folder

    if history.is_file():
        raise UsageError(f"{history} is a file: give the history's folder")
    with as_usage_error():
        outcome = assess_folder(history, parse_threshold(threshold), branch, policy=policy())
        if outcome.unread:
            for sentence in outcome.unread:
                say(words.printable(sentence), "yellow")
            say("Nothing was accepted, since the present level is not known.", "bold yellow")
            raise typer.Exit(ExitCode.UNCHECKED)
        rows = standing(patterns, reason, outcome)
        latest = max(run.time for run in outcome.latest)
        runs = [
            (row.series, row.hardware, row.trend.runs[-1].time if row.trend else latest)
            for row in rows
        ]
        path = write_accepted(history / ACCEPTED_FOLDER, words.printable(reason.strip()), runs)
    for row in rows:
        say(words.printable(f"accepted  {row.series.name}: {words.figures(row)}"))
    say(f"Wrote {path}. Delete it to undo this.")
