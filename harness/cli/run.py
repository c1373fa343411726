"""`kernelgauge run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kernelgauge.cli import bench, check, common, report
from kernelgauge.cli.common import console

_HISTORY = Path(".kernelgauge/history")
_OUT = Path(".kernelgauge/report")


def command(
    targets: common.Targets = None,
    history: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"The run files. Default: {_HISTORY}.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"The report and bundles. Default: {_OUT}.")
    ] = None,
    device: common.Device = None,
    examples: check.Examples = None,
    seed: check.Seed = None,
    dtype: common.Dtypes = None,
    time_budget: check.TimeBudget = None,
    jobs: common.Jobs = None,
    shard: common.Shard = None,
    json_file: check.Json = None,
    junit: check.Junit = None,
    allow_unchecked: check.AllowUnchecked = None,
    gpu: check.Gpu = None,
    timeout: common.Timeout = None,
    workload: bench.Workloads = None,
    arch: bench.Architectures = None,
    processes: bench.Processes = None,
    threshold: report.Threshold = None,
) -> None:
    """Check, benchmark, add the run to a history, and report on that."""
    from kernelgauge.reports.store.runfile import record
    from kernelgauge.runner.check.results import exit_code

    options = check.with_defaults(
        targets=targets,
        history=history,
        out=out,
        device=device,
        examples=examples,
        seed=seed,
        dtype=dtype,
        time_budget=time_budget,
        jobs=jobs,
        shard=shard,
        json=json_file,
        junit=junit,
        allow_unchecked=allow_unchecked,
        gpu=gpu,
        timeout=timeout,
    )
    folder, report_folder = options.get("history", _HISTORY), options.get("out", _OUT)
    options.setdefault("bundles", report_folder / "bundles")
    least_change = report.parse_threshold(threshold)
    files = (folder / "run.json", report_folder / "index.html")
    common.require_writable(*files, options.get("json"), options.get("junit"))
    refs, settings = check.prepare(options)
    measuring = bench.settings_from(
        settings.device, options.get("dtype"), workload, arch, processes, options.get("jobs")
    )

    from kernelgauge.runner.bench.record import empty_run
    from kernelgauge.runner.check.records import with_checks
    from kernelgauge.runner.process.targets import series_names

    results, interrupted = check.run_checks(refs, settings)
    check.write_results(results, options)
    console.print()
    run, measured = (
        (empty_run(None), check.INTERRUPTED) if interrupted else bench.measure(refs, measuring)
    )
    if measured == 3 and not any(note.level == "unchecked" for note in run.notes):
        measured = 0  # no op declares workloads: the check was all that there was to do
    run = replace(with_checks(run, series_names(refs), results), shard=shard or "")
    with report.as_usage_error():
        console.print(f"\nRecorded {record(run, folder)}\n")
    codes = {
        exit_code(results),
        measured,
        report.publish(folder, report_folder, least_change, shards_pending=shard is not None),
    }
    codes -= {3} if options.get("allow_unchecked") else set()
    raise typer.Exit(next((code for code in (check.INTERRUPTED, 2, 1, 3) if code in codes), 0))
