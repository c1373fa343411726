"""`kernelgauge compare`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgauge.cli import outputs
from kernelgauge.cli.report import (
    Threshold,
    as_usage_error,
    invocation_of,
    parse_threshold,
    policy,
    say,
    show,
    standing,
)
from kernelgauge.model.errors import UsageError

if TYPE_CHECKING:
    from kernelgauge.reports.store.series import Series
    from kernelgauge.reports.verdicts.outcome import Row


def _write_waivers(rows: Sequence[Row], reason: str) -> None:
    from kernelgauge.reports.render.words import printable
    from kernelgauge.reports.store.waivers import write_committed

    by_op: dict[tuple[str, str], dict[Series, float | None]] = defaultdict(dict)
    for row in rows:
        by_op[row.series.op, "" if row.exact else row.hardware][row.series] = row.after
    for (_, hardware), levels in by_op.items():
        path = write_committed(policy().folder, printable(reason.strip()), hardware, levels)
        say(f"Wrote {path}. Commit it with the change.")


def command(
    base: Annotated[Path, typer.Argument(metavar="BASE.json", help="The run before the change.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="The run after it.")],
    threshold: Threshold = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write index.html, report.md and report.json here."),
    ] = None,
    waive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OP", help="Write a waiver for this op's regressions and lost series."
        ),
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Why. The waiver keeps it.")] = None,
) -> None:
    """Compare two run files, or two of pytest-benchmark's. Exits 1 on a regression."""
    from kernelgauge.reports.verdicts.assess import compare_runs

    if reason is not None and not waive:
        raise UsageError("--reason goes with --waive")
    outputs.require_outputs(*outputs.of_report(out))
    least_change = parse_threshold(threshold)
    invocation = invocation_of([base, new], least_change)
    with as_usage_error():
        if waive:
            outcome = compare_runs(base, new, least_change, policy())
            _write_waivers(standing(waive, reason, outcome), reason or "")
        code = show(compare_runs(base, new, least_change, policy()), out, invocation)
    raise typer.Exit(code)
