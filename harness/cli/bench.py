"""`kernelgauge bench`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelgauge.cli import common, outputs, report
from kernelgauge.cli.changed import Change, Changed
from kernelgauge.cli.machines import Machines, Ray, machines_for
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

Workloads = Annotated[
    list[str] | None,
    typer.Option(
        "--workload",
        metavar="PARAMS",
        help="Only workloads with these params, such as rows=16384. May be repeated.",
    ),
]
Architectures = Annotated[
    list[str] | None,
    typer.Option(
        "--arch",
        metavar="NAME",
        help=f"Compile only for {', '.join(TARGETS)} or none. May be repeated.",
    ),
]
OnlyGpu = Annotated[
    str | None,
    typer.Option(
        "--gpu", metavar="|".join(GPUS), help="Measure each op as if it were for this card alone."
    ),
]
Processes = Annotated[
    int | None, typer.Option(min=1, help="Processes in which each time is measured. Default: 5.")
]


def parse_architectures(given: Sequence[str] | None) -> tuple[str, ...]:
    """With none given, those of the policy's cards."""
    names = [name.strip() for one in given or report.policy().targets for name in one.split(",")]
    for name in names:
        if name not in (*TARGETS, "none"):
            raise UsageError(f"--arch must be {', '.join(TARGETS)} or none, not {name}")
    return tuple(name for name in TARGETS if name in names) if names else DEFAULT_TARGETS


def _implied_gpu(options: Mapping[str, Any], arch: str = "") -> str:
    """An AMD card that is checked on or at hand, whose ops need not launch on NVIDIA's at all."""
    gpu = find_gpu(options.get("gpu") or most_like(arch))
    return name_of(gpu) if gpu.is_amd else ""


def measure(
    catalog: Catalog,
    workloads: Sequence[str] | None,
    architectures: tuple[str, ...],
    processes: int | None,
    options: Mapping[str, Any],
    machines: Machines,
    gpu: str = "",
) -> Run:
    """Benchmark with a progress bar, and print the summary."""
    from kernelgauge.bench.plan import INFO, BenchSettings
    from kernelgauge.bench.scheduler import bench
    from kernelgauge.cli.bench_summary import print_summary
    from kernelgauge.model.declare import parse_dtypes
    from kernelgauge.reports.store.schema import UNREACHED, Note
    from kernelgauge.workers.targets import target_of

    settings = BenchSettings(
        device=catalog.device,
        dtypes=parse_dtypes(catalog.dtypes),
        workloads=tuple(workloads or ()),
        targets=architectures,
        gpu=gpu or _implied_gpu(options, catalog.arch),
        processes=processes or BenchSettings.processes,
        jobs=options.get("jobs") or machines.cores,
        checkers=options.get("jobs") or machines.checkers(catalog),
        memory_cap=options.get("memory_cap"),
    )
    with common.progress_bar("bench", 1.0) as bar:
        run = bench(catalog.refs, settings, bar.update, catalog.broken, machines.run_jobs)
    run = machines.signing(run)
    print_summary(run)
    skips = [
        Note(level=INFO, kind=UNREACHED, op=op.ref.label, message=f"skipped: {op.unreached}")
        for op in catalog.ops
        if op.unreached
    ]
    targets = {op.ref.label: target_of(op.ref) for op in catalog.ops}
    return replace(run, notes=(*run.notes, *skips), targets=targets)


def command(
    targets: common.Targets = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN.json", help="Write the run file, for `compare`.")
    ] = None,
    device: common.Device = None,
    gpu: OnlyGpu = None,
    dtype: common.Dtypes = None,
    workload: Workloads = None,
    arch: Architectures = None,
    processes: Processes = None,
    shard: common.Shard = None,
    jobs: common.Jobs = None,
    changed: Changed = None,
    memory_cap: common.MemoryCap = None,
    ray: Ray = None,
) -> None:
    """Measure ops at their workloads: exact costs anywhere, and device time on a GPU."""
    options = common.with_defaults(
        targets=targets, device=device, dtype=dtype, jobs=jobs, memory_cap=memory_cap, ray=ray
    )
    common.take_shard([], shard)  # refuse bad options before the slow imports
    architectures = parse_architectures(arch)
    only_gpu = "" if gpu is None else name_of(find_gpu(gpu))
    outputs.require_outputs((out, outputs.RESULTS))
    change = Change.since(changed, options.get("targets"))

    from kernelgauge.bench.scheduler import exit_code
    from kernelgauge.reports.store.errors import ReportError
    from kernelgauge.reports.store.runfile import write_run
    from kernelgauge.workers.modules import import_as_on

    import_as_on(only_gpu or _implied_gpu(options) or DEFAULT_GPU)
    with machines_for(options) as machines:
        catalog = machines.catalog(options)
        catalog = replace(catalog, ops=common.take_shard(catalog.ops, shard))
        catalog = change.marking(catalog) if change else catalog
        run = measure(catalog, workload, architectures, processes, options, machines, only_gpu)
    if out is not None:
        try:
            write_run(replace(run, shard=shard or ""), out)
        except ReportError as error:
            raise UsageError(str(error)) from None
        common.console.print(f"wrote {out}")
    raise typer.Exit(exit_code(run))
