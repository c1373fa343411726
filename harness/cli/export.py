"""`kernelgauge export`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from kernelgauge.cli import outputs
from kernelgauge.cli.common import console, errors
from kernelgauge.cli.report import Branch, History, as_usage_error


def command(
    history: History,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The file to write.")],
    branch: Branch = None,
) -> None:
    """Write every time, cost and check of a history as CSV."""
    outputs.require_outputs((out, outputs.CSV))

    from kernelgauge.reports import history_frame, write_csv
    from kernelgauge.reports.render.words import printable

    with as_usage_error(), warnings.catch_warnings(record=True, action="always") as caught:
        frame = history_frame(history, branch=branch)
        write_csv(frame, out)
    for warning in caught:
        errors.print(printable(str(warning.message)), style="yellow")
    console.print(f"Wrote {len(frame):,} rows to {out}")
