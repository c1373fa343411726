"""`kernelgauge mutate`."""

from __future__ import annotations

import json
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from kernelgauge.cli import check, common, outputs
from kernelgauge.cli.common import console
from kernelgauge.cli.options import Options, takes, with_defaults
from kernelgauge.exit_codes import ExitCode

if TYPE_CHECKING:
    from kernelgauge.model.op import OpRef
    from kernelgauge.tools.mutate.results import MutationResult

_DEFAULT_MUTANTS: Final = 100


def _share_done(result: MutationResult, most: int) -> float:
    if not result.problem:
        return 1.0
    total = max(result.mutants + result.untried, 1)
    return result.mutants / min(most or total, total)


@takes("targets", "json", "examples", "seed", "dtype", "gpu", "jobs", "shard")
def command(
    given: Options,
    most: Annotated[
        int, typer.Option("--mutants", min=0, metavar="N", help="The most for each op. 0: all.")
    ] = _DEFAULT_MUTANTS,
    fail_under: Annotated[
        float,
        typer.Option(min=0, max=100, metavar="PERCENT", help="Exit 1 if an op kills fewer."),
    ] = 0,
) -> None:
    """Plant small faults in each op's Triton kernels, and list those that `check` would miss."""
    from kernelgauge.reports.store.files import write_atomically
    from kernelgauge.tools.mutate.results import MutationResult, mutation_json
    from kernelgauge.tools.mutate.scheduler import mutate

    options = with_defaults(given | {"device": "cpu"})
    json_file = given.get("json")
    outputs.require_outputs((json_file, outputs.RESULTS))
    catalog, settings = check.prepare(options)
    started = time.monotonic()
    # Each op's result says that it was interrupted until its real result replaces it.
    stopped: dict[str, Any] = {"problem": "interrupted", "exit_code": ExitCode.INTERRUPTED}
    results = {ref.label: MutationResult(ref.name, ref.label, **stopped) for ref in catalog.refs}
    for module in catalog.broken:
        console.print(f"error: {module}", style="red")

    def on_progress(ref: OpRef, so_far: MutationResult | None) -> None:
        if so_far:
            results[ref.label] = replace(so_far, **stopped)
        bar.update(sum(_share_done(result, most) for result in results.values()), ref.label)

    with (
        check.until_interrupted() as interruption,
        common.progress_bar("mutating", len(results)) as bar,
    ):
        for result in mutate(catalog.ops, replace(settings, time_budget=None), most, on_progress):
            results[result.label] = result
            first, *rest = result.lines()
            console.print(first, style="bold")
            for line in rest:
                console.print(line)
    ordered = list(results.values())
    killed = sum(result.killed for result in ordered)
    mutants = sum(result.mutants for result in ordered)
    elapsed = f"{time.monotonic() - started:.0f} s"
    ending = f"interrupted after {elapsed}" if interruption.happened else f"in {elapsed}"
    console.print(f"\n{killed} of {mutants} mutants killed {ending} (seed {settings.seed})")
    if json_file:
        write_atomically(json_file, json.dumps(mutation_json(ordered), indent=2) + "\n")
    codes = [result.exit_code for result in ordered]
    if catalog.broken:
        codes.append(ExitCode.ERROR)
    if any(100 * result.killed < fail_under * result.mutants for result in ordered):
        codes.append(ExitCode.FAILED)
    raise typer.Exit(ExitCode.worst(codes))
