"""`kernelgauge report`, and what the other commands that read run files share with it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgauge.cli import outputs
from kernelgauge.cli.common import console
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.reports import ReportError

if TYPE_CHECKING:
    from kernelgauge.reports.store.policy import Policy
    from kernelgauge.reports.verdicts.outcome import Outcome, Row

History = Annotated[
    Path,
    typer.Argument(metavar="HISTORY_DIR", help="A folder of run files or pytest-benchmark JSON."),
]
Threshold = Annotated[
    str | None,
    typer.Option(
        metavar="PERCENT",
        help="The least change of time that counts, such as 5%. Default: 3% over a history, "
        "5% between two runs.",
    ),
]
Branch = Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs of this branch.")]


def command(
    history: History,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where index.html, report.md and report.json go.")
    ] = Path("kernelgauge-report"),
    threshold: Threshold = None,
    branch: Branch = None,
) -> None:
    """Judge a history and write its report. Exits 1 while a regression or a finding stands."""
    outputs.require_outputs(*outputs.of_report(out))
    raise typer.Exit(publish(history, out, parse_threshold(threshold), branch))


def publish(
    history: Path,
    out: Path,
    threshold: float | None = None,
    branch: str | None = None,
    shards_pending: bool = False,
) -> ExitCode:
    """Print the verdict, write the report and return the exit code."""
    from kernelgauge.reports.verdicts.assess import assess_folder

    with as_usage_error():
        outcome = assess_folder(history, threshold, branch, out, shards_pending, policy())
        return show(outcome, out)


def policy() -> Policy:
    from kernelgauge.reports.store.policy import read_policy

    with as_usage_error():
        return read_policy(Path.cwd())


def standing(patterns: Sequence[str], reason: str | None, outcome: Outcome) -> list[Row]:
    """The regressions that a user wants to accept or waive. Each pattern must name one."""
    from kernelgauge.reports.store.policy import names_op

    if not (reason or "").strip():
        raise UsageError("--reason must say why the regression is accepted")

    def matches(pattern: str, row: Row) -> bool:
        return names_op(pattern, row.series.op) or names_op(pattern, row.series.name)

    rows = outcome.regressions
    for pattern in patterns:
        if not any(matches(pattern, row) for row in rows):
            ops = ", ".join(dict.fromkeys(row.series.op for row in rows)) or "none"
            raise UsageError(f"no standing regression matches {pattern}. Ops with one: {ops}")
    return [row for row in rows if any(matches(pattern, row) for pattern in patterns)]


def show(outcome: Outcome, out: Path | None) -> ExitCode:
    from kernelgauge.reports.render.terminal import lines

    for text, style in lines(outcome):
        say(text, style)
    if out is not None:
        from kernelgauge.reports.render.pages import write_report

        say(f"Report: {write_report(outcome, out)}")
    return outcome.exit_code


def say(text: str, style: str = "") -> None:
    """A log that cannot hold an arrow must not turn a verdict into a crash."""
    fitted = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(fitted, style=style)


def parse_threshold(text: str | None) -> float | None:
    """As a fraction. A bare 0.05 could mean 5% or 0.05%, so it is refused."""
    if text is None:
        return None
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < float("inf"):
        raise UsageError(f"--threshold must be a percentage, such as 5%, not {text}")
    if 0 < percent < 1 and "%" not in text:
        raise UsageError(f"--threshold {text} is ambiguous: write {percent * 100:g}% or {text}%")
    return percent / 100


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except ReportError as error:
        raise UsageError(str(error)) from None
