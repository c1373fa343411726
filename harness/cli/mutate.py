"""`kernelgauge mutate`."""

from __future__ import annotations

import json
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from kernelgauge.cli import check, common, outputs
from kernelgauge.cli.common import console
from kernelgauge.exit_codes import ExitCode

if TYPE_CHECKING:
    from kernelgauge.model.op import OpRef

_MOST: Final = 100


def command(
    targets: common.Targets = None,
    json_file: check.Json = None,
    most: Annotated[
        int, typer.Option("--mutants", min=0, metavar="N", help="The most for each op. 0: all.")
    ] = _MOST,
    fail_under: Annotated[
        float,
        typer.Option(min=0, max=100, metavar="PERCENT", help="Exit 1 if an op kills fewer."),
    ] = 0,
    examples: check.Examples = None,
    seed: check.Seed = None,
    dtype: common.Dtypes = None,
    gpu: check.Gpu = None,
    jobs: common.Jobs = None,
    shard: common.Shard = None,
) -> None:
    """Plant small faults in each op's Triton kernels, and list those that `check` would miss."""
    from kernelgauge.reports.store.files import write_atomically
    from kernelgauge.tools.mutate.results import MutationResult, mutation_json
    from kernelgauge.tools.mutate.scheduler import mutate

    options = common.with_defaults(
        targets=targets,
        examples=examples,
        seed=seed,
        dtype=dtype,
        gpu=gpu,
        jobs=jobs,
        shard=shard,
        device="cpu",
    )
    outputs.require_outputs((json_file, outputs.RESULTS))
    catalog, settings = check.prepare(options)
    started, interrupted = time.monotonic(), list[bool]()
    stopped: dict[str, Any] = {"problem": "interrupted", "exit_code": ExitCode.INTERRUPTED}
    results = {ref.label: MutationResult(ref.name, ref.label, **stopped) for ref in catalog.refs}
    for module in catalog.broken:
        console.print(f"error: {module}", style="red")

    def hear(ref: OpRef, so_far: MutationResult | None) -> None:
        if so_far:
            results[ref.label] = replace(so_far, **stopped)
        done = (
            one.mutants / min(most or 10**6, one.mutants + one.untried or 1) if one.problem else 1
            for one in results.values()
        )
        bar.update(sum(done), ref.label)

    with check.until_interrupted(interrupted), common.progress_bar("mutating", len(results)) as bar:
        for result in mutate(catalog.ops, replace(settings, time_budget=None), most, hear):
            results[result.label] = result
            first, *rest = result.lines()
            console.print(first, style="bold")
            console.print("\n".join(rest), end="\n" * bool(rest))
    ordered = list(results.values())
    killed, mutants = sum(one.killed for one in ordered), sum(one.mutants for one in ordered)
    ending = f"{'interrupted after' if interrupted else 'in'} {time.monotonic() - started:.0f} s"
    console.print(f"\n{killed} of {mutants} mutants killed {ending} (seed {settings.seed})")
    if json_file:
        write_atomically(json_file, json.dumps(mutation_json(ordered), indent=2) + "\n")
    codes = [one.exit_code for one in ordered] + [ExitCode.ERROR] * bool(catalog.broken)
    codes += [ExitCode.FAILED for one in ordered if 100 * one.killed < fail_under * one.mutants]
    raise typer.Exit(ExitCode.worst(codes))
