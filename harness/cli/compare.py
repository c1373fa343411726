"""`kernelgauge compare`."""

from pathlib import Path
from typing import Annotated

import typer

from kernelgauge.cli.report import Threshold, as_usage_error, parse_threshold, show


def command(
    base: Annotated[Path, typer.Argument(metavar="BASE.json", help="The run before the change.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="The run after it.")],
    threshold: Threshold = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write index.html, report.md and report.json here."),
    ] = None,
) -> None:
    """Compare two run files, or two of pytest-benchmark's. Exits 1 on a regression."""
    from kernelgauge.reports.verdicts.assess import compare_runs

    with as_usage_error():
        code = show(compare_runs(base, new, parse_threshold(threshold)), out)
    raise typer.Exit(code)
