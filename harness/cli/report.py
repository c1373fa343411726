"""`kernelgauge report`, and what the other commands that read run files share with it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgauge.cli import common, outputs
from kernelgauge.cli.common import console
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.reports import ReportError

if TYPE_CHECKING:
    from kernelgauge.reports.render.invocation import Invocation
    from kernelgauge.reports.store.policy import Policy
    from kernelgauge.reports.store.schema import Run
    from kernelgauge.reports.verdicts.outcome import Outcome, Row

_TALLEST_ENDING = 40  # rows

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
    recorded: Run | None = None,
    recorded_code: ExitCode = ExitCode.OK,
) -> ExitCode:
    """Judge a history, write and print its report, and return the exit code.

    `run` passes the run that it has just recorded, and the exit code of its check and bench.
    """
    from kernelgauge.reports.verdicts.assess import assess_folder

    shards_pending = recorded is not None and bool(recorded.shard)
    invocation = invocation_of([history], threshold, branch)
    with as_usage_error():
        outcome = assess_folder(history, threshold, branch, out, shards_pending, policy())
        return show(
            outcome, out, replace(invocation, recorded=recorded, recorded_code=recorded_code)
        )


def invocation_of(
    inputs: Sequence[Path], threshold: float | None, branch: str | None = None
) -> Invocation:
    """The arguments that a suggested `accept` or `--waive` needs to reach the same verdicts."""
    from kernelgauge.reports.render.invocation import Invocation

    options = []
    if threshold is not None:
        options += ["--threshold", f"{100 * threshold:g}%"]
    if branch is not None:
        options += ["--branch", branch]
    return Invocation(inputs=tuple(map(common.typed_path, inputs)), options=tuple(options))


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

    rows = outcome.waivable
    for pattern in patterns:
        if not any(matches(pattern, row) for row in rows):
            ops = ", ".join(dict.fromkeys(row.series.op for row in rows)) or "none"
            raise UsageError(f"no standing regression matches {pattern}. Ops with one: {ops}")
    return [row for row in rows if any(matches(pattern, row) for pattern in patterns)]


def show(outcome: Outcome, out: Path | None, invocation: Invocation) -> ExitCode:
    """Print the verdict, and write the report's files if there is a folder for them."""
    from kernelgauge.reports.render import terminal

    screen = terminal.SMALLEST_SCREEN
    if console.is_terminal:
        screen = (console.width, min(console.height, _TALLEST_ENDING))
    page = None
    try:
        if out is not None:
            from kernelgauge.reports.render.pages import write_report

            page = Path(common.typed_path(write_report(outcome, out, invocation)))
    finally:  # A full disk must not hide the verdict.
        for text, style in terminal.lines(outcome, invocation, page, screen):
            say(text, style)
    return invocation.exit_code(outcome)


def say(text: str, style: str = "") -> None:
    """Print a line, escaping what the log's encoding cannot hold, such as an arrow in ASCII."""
    fitted = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(fitted, style=style)


def parse_threshold(text: str | None) -> float | None:
    """The threshold as a fraction. A bare 0.05 could mean 5% or 0.05%, so it is refused."""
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
