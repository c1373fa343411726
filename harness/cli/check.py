"""`kernelgauge check`."""

from __future__ import annotations

import contextlib
import json
import signal
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from kernelgauge.cli import common, outputs
from kernelgauge.cli.changed import Change, Changed
from kernelgauge.cli.common import console
from kernelgauge.cli.machines import Machines, Ray, machines_for
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import DEFAULT_GPU, GPUS, find_gpu

if TYPE_CHECKING:
    from kernelgauge.check.results import OpResult
    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.workers.catalog import Catalog

_MOST_SKIPS_SHOWN = 12
_STYLES = {"passed": "green", "failed": "red", "error": "red", "skipped": "dim"}

Examples = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Cases for each op and dtype. Default: 54 to 200, by cost."
    ),
]
Seed = Annotated[
    int | None, typer.Option(metavar="N", help="The same seed gives the same cases. Default: 0.")
]
TimeBudget = Annotated[
    float | None,
    typer.Option(min=0, metavar="SECONDS", help="Stop searching after about this long, in all."),
]
AllowUnchecked = Annotated[
    bool | None,
    typer.Option("--allow-unchecked", help="Exit 0, not 3, if something could not be checked."),
]
Sanitize = Annotated[
    bool | None,
    typer.Option("--sanitize", help="Also run a few cases under compute-sanitizer."),
]
Strict = Annotated[bool | None, typer.Option("--strict", help="Make each warning a finding.")]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")
]
Bundles = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where failing cases go. Default: .kernelgauge/bundles."),
]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results as JUnit XML.")]
Gpu = Annotated[
    str | None,
    typer.Option(
        metavar="|".join(GPUS), help=f"The GPU that a CPU passes for. Default: {DEFAULT_GPU}."
    ),
]


def prepare(
    options: dict[str, Any], machines: Machines | None = None
) -> tuple[Catalog, CheckSettings]:
    """Find the ops of this shard, and settle the options."""
    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.workers.modules import import_as_on

    common.take_shard([], options.get("shard"))  # refuse bad options before the slow imports
    find_gpu(gpu := options.get("gpu", DEFAULT_GPU))
    change = Change.since(options.get("changed"), options.get("targets"))
    import_as_on(gpu)
    machines = machines or Machines()
    catalog = machines.catalog(options)
    declared = {dtype for op in catalog.ops for dtype in op.dtypes}
    if catalog.dtypes and not catalog.broken and declared.isdisjoint(catalog.dtypes):
        raise UsageError(f"--dtype: no op is declared for {' or '.join(catalog.dtypes)}")
    settings = CheckSettings.from_options(
        options,
        device=catalog.device,
        cards=catalog.cards,
        arch=catalog.arch,
        dtypes=catalog.dtypes,
        most_on_cards=catalog.most_workers,
        jobs=options.get("jobs") or max(machines.cores, catalog.cards),
    )
    catalog = replace(catalog, ops=common.take_shard(catalog.ops, options.get("shard")))
    return change.marking(catalog) if change else catalog, settings


@contextlib.contextmanager
def until_interrupted(interrupted: list[bool]) -> Iterator[None]:
    """A CI job that is cancelled gets SIGTERM, which counts as Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        interrupted.append(True)
    finally:
        signal.signal(signal.SIGTERM, before)


def _show(result: OpResult) -> None:
    from kernelgauge.check.wording import report

    status = Text(f"{result.status.upper()} ", f"bold {_STYLES.get(result.status, 'yellow')}")
    console.print(status + Text(report(result), "not bold default"))


def run_checks(
    catalog: Catalog, settings: CheckSettings, machines: Machines | None = None
) -> tuple[list[OpResult], ExitCode]:
    """Check with a progress bar, printing each op."""
    from kernelgauge.check.results import exit_code
    from kernelgauge.check.scheduler import CheckRun, result_of_broken

    check, started = CheckRun(catalog.ops, settings), time.monotonic()
    broken = list(map(result_of_broken, catalog.broken))
    shown: list[OpResult] = []
    interrupted: list[bool] = []
    unreached = {op.ref.label for op in catalog.ops if op.unreached}

    def show(result: OpResult) -> None:
        shown.append(result)
        if len(unreached) <= _MOST_SKIPS_SHOWN or result.label not in unreached:
            _show(result)

    for result in broken:
        show(result)
    with until_interrupted(interrupted), common.progress_bar("checking", len(check.parts)) as bar:
        check.run(bar.update, show, run_jobs=machines.run_jobs if machines else None)
    results = [*broken, *check.results]
    for result in results[len(shown) :]:
        show(result)
    counts = Counter(result.status for result in results)
    summary = ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "no ops"
    ending = "interrupted after" if interrupted else "in"
    console.print(f"\n{summary} {ending} {time.monotonic() - started:.0f} s (seed {settings.seed})")
    return results, ExitCode.INTERRUPTED if interrupted else exit_code(results)


def write_results(results: Sequence[OpResult], options: dict[str, Any]) -> None:
    from kernelgauge.check.junit import to_junit
    from kernelgauge.check.results import to_json
    from kernelgauge.reports.store.files import write_atomically

    if "json" in options:
        write_atomically(options["json"], json.dumps(to_json(results), indent=2) + "\n")
    if "junit" in options:
        allowed = options.get("allow_unchecked", False)
        write_atomically(options["junit"], to_junit(results, allow_unchecked=allowed))


def _declare_kernelbench(problem: Path, solution: Path, bundles: Path | None) -> Path:
    """In a file beside the bundles, so that `repro` finds it."""
    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.reports.store.files import write_atomically

    for file in (problem, solution):
        if not file.is_file():
            raise UsageError(f"--kernelbench: no such file: {file}")
    paths = f"{str(problem.resolve())!a}, {str(solution.resolve())!a}"
    file = (bundles or CheckSettings.bundles) / f"kernelbench_{zlib.crc32(paths.encode()):08x}.py"
    write_atomically(file, f"import kernelgauge as kg\n\nkg.kernelbench({paths})\n")
    return file


def command(
    targets: common.Targets = None,
    device: common.Device = None,
    examples: Examples = None,
    seed: Seed = None,
    dtype: common.Dtypes = None,
    time_budget: TimeBudget = None,
    jobs: common.Jobs = None,
    shard: common.Shard = None,
    json_file: Json = None,
    junit: Junit = None,
    allow_unchecked: AllowUnchecked = None,
    gpu: Gpu = None,
    timeout: common.Timeout = None,
    bundles: Bundles = None,
    changed: Changed = None,
    memory_cap: common.MemoryCap = None,
    sanitize: Sanitize = None,
    strict: Strict = None,
    ray: Ray = None,
    kernelbench: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="PROBLEM.py SOLUTION.py", help="Check a ModelNew against its Model."),
    ] = None,
) -> None:
    """Search each op for a case where its kernel is wrong."""
    options = common.with_defaults(
        targets=targets,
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
    outputs.require_outputs(
        (options.get("json"), outputs.RESULTS), (options.get("junit"), outputs.JUNIT)
    )
    if kernelbench:
        if targets or changed:
            raise UsageError("--kernelbench takes two files, and no TARGET or --changed")
        options["targets"] = [str(_declare_kernelbench(*kernelbench, options.get("bundles")))]
    with machines_for(options) as machines:
        results, code = run_checks(*prepare(options, machines), machines)
        write_results(results, options)
    raise typer.Exit(ExitCode.worst([code], allow_unchecked=options.get("allow_unchecked", False)))
