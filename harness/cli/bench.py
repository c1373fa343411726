"""`kernelgauge bench`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgauge.cli import common
from kernelgauge.model.errors import UsageError

if TYPE_CHECKING:
    from kernelgauge.model.op import OpRef
    from kernelgauge.reports.store.schema import Run
    from kernelgauge.runner.bench.plan import BenchSettings

_INTERRUPTED = 130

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
        help="Compile only for sm_80, sm_90, sm_100 or gfx942, or for none. May be repeated.",
    ),
]
Processes = Annotated[
    int | None, typer.Option(min=1, help="Processes in which each time is measured. Default: 5.")
]


def settings_from(
    device: str | None,
    dtypes: Sequence[str] | None = None,
    workloads: Sequence[str] | None = None,
    architectures: Sequence[str] | None = None,
    processes: int | None = None,
    jobs: int | None = None,
) -> BenchSettings:
    from kernelgauge.runner.bench.plan import BenchSettings

    defaults = BenchSettings()
    names = [name.strip() for given in architectures or () for name in given.split(",")]
    for name in names:
        if name not in (*defaults.targets, "none"):
            raise UsageError(f"--arch must be {', '.join(defaults.targets)} or none, not {name}")
    return BenchSettings(
        device=common.resolve_device(device),
        dtypes=common.parse_dtypes(dtypes),
        workloads=tuple(workloads or ()),
        targets=tuple(name for name in defaults.targets if name in names or not names),
        processes=processes or defaults.processes,
        jobs=jobs or common.default_jobs("cpu"),
    )


def measure(refs: Sequence[OpRef], settings: BenchSettings) -> tuple[Run, int]:
    """Benchmark with a progress bar and print the summary. Returns the run and the exit code."""
    from kernelgauge.cli.bench_summary import print_summary
    from kernelgauge.runner.bench.scheduler import INTERRUPTED, bench, exit_code

    with common.progress_bar("bench", 1.0) as bar:
        run = bench(refs, settings, bar.update)
    print_summary(run)
    interrupted = any(note.kind == INTERRUPTED for note in run.notes)
    return run, _INTERRUPTED if interrupted else exit_code(run)


def command(
    targets: common.Targets = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN.json", help="Write the run file, for `compare`.")
    ] = None,
    device: common.Device = None,
    dtype: common.Dtypes = None,
    workload: Workloads = None,
    arch: Architectures = None,
    processes: Processes = None,
    shard: common.Shard = None,
    jobs: common.Jobs = None,
) -> None:
    """Measure ops at their workloads: exact costs anywhere, and device time on a GPU."""
    from kernelgauge.cli.check import with_defaults
    from kernelgauge.runner.process import pool

    options = with_defaults(targets=targets, device=device, dtype=dtype, jobs=jobs)
    common.take_shard([], shard)  # refuse a bad one before the slow imports
    common.require_writable(out)
    pool.warm_up()

    from kernelgauge.reports.store.errors import ReportError
    from kernelgauge.reports.store.runfile import write_run
    from kernelgauge.runner.process.targets import discover

    settings = settings_from(
        options.get("device"), options.get("dtype"), workload, arch, processes, options.get("jobs")
    )
    run, code = measure(common.take_shard(discover(options.get("targets")), shard), settings)
    if out is not None:
        try:
            write_run(replace(run, shard=shard or ""), out)
        except ReportError as error:
            raise UsageError(str(error)) from None
        common.console.print(f"wrote {out}")
    raise typer.Exit(code)
