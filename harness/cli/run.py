"""`kernelgauge run`."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kernelgauge.cli import bench, check, common, outputs, report
from kernelgauge.cli.changed import Change, Changed, versions_changed
from kernelgauge.cli.common import console
from kernelgauge.cli.machines import Ray, machines_for
from kernelgauge.exit_codes import ExitCode

_HISTORY = Path(".kernelgauge/history")
_OUT = Path(".kernelgauge/report")
_SEEDS = 1_000_000_000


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
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="The same seed gives the same cases. Default: a new one."),
    ] = None,
    dtype: common.Dtypes = None,
    time_budget: check.TimeBudget = None,
    jobs: common.Jobs = None,
    shard: common.Shard = None,
    json_file: check.Json = None,
    junit: check.Junit = None,
    allow_unchecked: check.AllowUnchecked = None,
    gpu: check.Gpu = None,
    timeout: common.Timeout = None,
    bundles: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where failing cases go. Default: OUT/bundles."),
    ] = None,
    workload: bench.Workloads = None,
    arch: bench.Architectures = None,
    processes: bench.Processes = None,
    threshold: report.Threshold = None,
    changed: Changed = None,
    memory_cap: common.MemoryCap = None,
    sanitize: check.Sanitize = None,
    strict: check.Strict = None,
    ray: Ray = None,
) -> None:
    """Check, benchmark, add the run to a history, and report on that."""
    from kernelgauge.check.records import open_findings, with_checks
    from kernelgauge.reports.store.runfile import record

    options = common.with_defaults(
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
        bundles=bundles,
        changed=changed,
        memory_cap=memory_cap,
        sanitize=sanitize,
        strict=strict,
        ray=ray,
    )
    folder, report_folder = options.get("history", _HISTORY), options.get("out", _OUT)
    options.setdefault("bundles", report_folder / "bundles")
    least_change = report.parse_threshold(threshold)
    common.require_writable(folder / "run.json")
    outputs.require_outputs(
        *outputs.of_report(report_folder),
        (options.get("json"), outputs.RESULTS),
        (options.get("junit"), outputs.JUNIT),
    )
    architectures = bench.parse_architectures(arch)
    if Change.since(changed, options.get("targets")) and (news := versions_changed(folder)):
        console.print(f"Every op runs, since the history's last run differs in {', '.join(news)}.")
        del options["changed"]
    options.setdefault("seed", secrets.randbelow(_SEEDS))
    console.print(f"Seed {options['seed']}: `--seed {options['seed']}` draws these cases again.")
    with machines_for(options) as machines:
        catalog, settings = check.prepare(options, machines)
        labels = {ref.label for ref in catalog.refs}
        settings = replace(settings, open_findings=open_findings(folder, labels))
        results, checked = check.run_checks(catalog, settings, machines)
        check.write_results(results, options)
        console.print()

        from kernelgauge.bench.record import empty_run
        from kernelgauge.bench.scheduler import exit_code

        if checked is ExitCode.INTERRUPTED:
            run = machines.signing(empty_run(None))
        else:  # the modules that cannot be imported are among the checks already
            catalog = replace(catalog, broken=())
            run = bench.measure(catalog, workload, architectures, processes, options, machines)
    measured = exit_code(run, needs_figures=False)
    run = replace(with_checks(run, results), shard=shard or "", seed=settings.seed)
    with report.as_usage_error():
        console.print(f"\nRecorded {record(run, folder)}\n")
    recorded_code = ExitCode.worst([checked, measured])
    code = report.publish(folder, report_folder, least_change, None, run, recorded_code)
    raise typer.Exit(ExitCode.worst([code], allow_unchecked=options.get("allow_unchecked", False)))
