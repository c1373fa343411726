"""`kernelgauge run`."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kernelgauge.cli import bench, check, common, outputs, report
from kernelgauge.cli.changed import Change, versions_changed
from kernelgauge.cli.common import console
from kernelgauge.cli.machines import machines_for
from kernelgauge.cli.options import BENCH_OPTIONS, CHECK_OPTIONS, Options, takes, with_defaults
from kernelgauge.exit_codes import ExitCode

_HISTORY = Path(".kernelgauge/history")
_OUT = Path(".kernelgauge/report")
_SEEDS = 1_000_000_000


def _selection(given: Options) -> str:
    """What the command line narrows the run to. An edit of pyproject.toml is no such choice."""
    targets = {Path(target) for target in given.get("targets", ())}
    if len(targets) > 1:  # As from `ops/*.py`, whose files come and go.
        targets = {target.parent if target.is_file() else target for target in targets}
    words = sorted(map(str, targets))
    for name in ("dtype", "workload", "arch"):
        words += sorted(f"--{name}={value}" for value in given.get(name, ()))
    if "gpu" in given:
        words.append(f"--gpu={given['gpu']}")
    return " ".join(words)


@takes(*CHECK_OPTIONS, *BENCH_OPTIONS)
def command(
    *,
    history: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"The run files. Default: {_HISTORY}.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"The report and bundles. Default: {_OUT}.")
    ] = None,
    given: Options,
    threshold: report.Threshold = None,
) -> None:
    """Check, benchmark, add the run to a history, and report on that."""
    from kernelgauge.check.records import open_findings, with_checks
    from kernelgauge.reports.store.runfile import record

    options, selection = with_defaults(given), _selection(given)
    folder = history or options.get("history", _HISTORY)
    report_folder = out or options.get("out", _OUT)
    options.setdefault("bundles", report_folder / "bundles")
    least_change = report.parse_threshold(threshold)
    common.require_writable(folder / "run.json")
    outputs.require_outputs(
        *outputs.of_report(report_folder),
        (options.get("json"), outputs.RESULTS),
        (options.get("junit"), outputs.JUNIT),
    )
    options["arch"] = bench.parse_architectures(options.get("arch"))
    change = Change.since(options.get("changed"), options.get("targets"))
    if change and (versions := ", ".join(versions_changed(folder))):
        console.print(f"Every op runs, since the history's last run differs in {versions}.")
        del options["changed"]
    options.setdefault("seed", secrets.randbelow(_SEEDS))
    console.print(f"Seed {options['seed']}: `--seed {options['seed']}` draws these cases again.")
    with machines_for(options) as machines:
        catalog, settings = check.prepare(options, machines)
        labels = {ref.label for ref in catalog.refs}
        settings = replace(settings, open_findings=open_findings(folder, labels))
        results, check_code = check.run_checks(catalog, settings, machines)
        check.write_results(results, options)
        console.print()

        from kernelgauge.bench.record import empty_run
        from kernelgauge.bench.scheduler import exit_code

        if check_code is ExitCode.INTERRUPTED:
            run = machines.with_hardware(empty_run(None))
        else:  # the modules that cannot be imported are among the checks already
            catalog = replace(catalog, broken=())
            run = bench.measure(catalog, options, machines)
    bench_code = exit_code(run, needs_figures=False)
    run = replace(with_checks(run, results), shard=options.get("shard", ""), seed=settings.seed)
    run = replace(run, selection=selection)
    with report.as_usage_error():
        console.print(f"\nRecorded {record(run, folder)}\n")
    recorded_code = ExitCode.worst([check_code, bench_code])
    code = report.publish(folder, report_folder, least_change, None, run, recorded_code)
    raise typer.Exit(ExitCode.worst([code], allow_unchecked=options.get("allow_unchecked", False)))
