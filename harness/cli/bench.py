"""`kernelgauge bench`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgauge.cli import common, outputs, report
from kernelgauge.cli.changed import Change
from kernelgauge.cli.machines import Machines, machines_for
from kernelgauge.cli.options import BENCH_OPTIONS, Options, takes, with_defaults
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import (
    DEFAULT_GPU,
    DEFAULT_TARGETS,
    GPUS,
    TARGETS,
    find_gpu,
    most_like,
    name_of,
)

if TYPE_CHECKING:
    from kernelgauge.reports.store.schema import Run
    from kernelgauge.workers.catalog import Catalog


def parse_architectures(given: Sequence[str] | None) -> tuple[str, ...]:
    """The targets that `--arch` names, or else those of the policy's cards."""
    lists = given or report.policy().targets
    names = [name.strip() for listed in lists for name in listed.split(",")]
    for name in names:
        if name not in (*TARGETS, "none"):
            raise UsageError(f"--arch must be {', '.join(TARGETS)} or none, not {name}")
    return tuple(name for name in TARGETS if name in names) if names else DEFAULT_TARGETS


def _implied_gpu(options: Options, arch: str = "") -> str:
    """The card in the options or in this machine, if it is AMD's: its ops may run on no other."""
    gpu = find_gpu(options.get("gpu") or most_like(arch))
    return name_of(gpu) if gpu.is_amd else ""


def measure(catalog: Catalog, options: Options, machines: Machines, gpu: str = "") -> Run:
    """Benchmark with a progress bar, and print the summary. The option `arch` is parsed already."""
    from kernelgauge.bench.plan import INFO, BenchSettings
    from kernelgauge.bench.scheduler import bench
    from kernelgauge.cli.bench_summary import print_summary
    from kernelgauge.model.declare import parse_dtypes
    from kernelgauge.reports.store.schema import UNREACHED, Note
    from kernelgauge.workers.targets import target_of

    settings = BenchSettings(
        device=catalog.device,
        dtypes=parse_dtypes(catalog.dtypes),
        workloads=tuple(options.get("workload", ())),
        targets=options["arch"],
        gpu=gpu or _implied_gpu(options, catalog.arch),
        processes=options.get("processes", BenchSettings.processes),
        jobs=options.get("jobs") or machines.cores,
        checkers=options.get("jobs") or machines.checkers(catalog),
        memory_cap=options.get("memory_cap"),
    )
    with common.progress_bar("bench", 1.0) as bar:
        run = bench(catalog.refs, settings, bar.update, catalog.broken, machines.run_jobs)
    run = machines.with_hardware(run)
    print_summary(run)
    skips = [
        Note(level=INFO, kind=UNREACHED, op=op.ref.label, message=f"skipped: {op.unreached}")
        for op in catalog.ops
        if op.unreached
    ]
    targets = {op.ref.label: target_of(op.ref) for op in catalog.ops}
    return replace(run, notes=(*run.notes, *skips), targets=targets)


@takes(*BENCH_OPTIONS)
def command(
    given: Options,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN.json", help="Write the run file, for `compare`.")
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(GPUS), help="Measure each op as if it were for this card alone."
        ),
    ] = None,
) -> None:
    """Measure ops at their workloads: exact costs anywhere, and device time on a GPU."""
    options = with_defaults(given)
    shard = options.get("shard")
    common.take_shard([], shard)  # refuse bad options before the slow imports
    options["arch"] = parse_architectures(options.get("arch"))
    only_gpu = "" if gpu is None else name_of(find_gpu(gpu))
    outputs.require_outputs((out, outputs.RESULTS))
    change = Change.since(options.get("changed"), options.get("targets"))

    from kernelgauge.bench.scheduler import exit_code
    from kernelgauge.reports.store.errors import ReportError
    from kernelgauge.reports.store.runfile import write_run
    from kernelgauge.workers.modules import import_as_on

    import_as_on(only_gpu or _implied_gpu(options) or DEFAULT_GPU)
    with machines_for(options) as machines:
        catalog = machines.catalog(options)
        catalog = replace(catalog, ops=common.take_shard(catalog.ops, shard))
        catalog = change.mark_unreached(catalog) if change else catalog
        run = measure(catalog, options, machines, only_gpu)
    if out is not None:
        try:
            write_run(replace(run, shard=shard or ""), out)
        except ReportError as error:
            raise UsageError(str(error)) from None
        common.console.print(f"wrote {out}")
    raise typer.Exit(exit_code(run))
