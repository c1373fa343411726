"""`kernelgauge check`."""

from __future__ import annotations

import contextlib
import json
import signal
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from kernelgauge.cli import common, outputs
from kernelgauge.cli.changed import Change
from kernelgauge.cli.common import console
from kernelgauge.cli.machines import Machines, machines_for
from kernelgauge.cli.options import CHECK_OPTIONS, Options, takes, with_defaults
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu
from kernelgauge.workers.devices import visible_cards_restored

if TYPE_CHECKING:
    from kernelgauge.check.results import OpResult
    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.workers.catalog import Catalog

_MOST_SKIPS_SHOWN = 12
_STYLES = {"passed": "green", "failed": "red", "error": "red", "skipped": "dim"}


def prepare(options: Options, machines: Machines | None = None) -> tuple[Catalog, CheckSettings]:
    """Find the ops of this shard, and turn the options into settings."""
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
    return change.mark_unreached(catalog) if change else catalog, settings


@dataclass
class Interruption:
    happened: bool = False


@contextlib.contextmanager
def until_interrupted() -> Iterator[Interruption]:
    """End the block early on Ctrl-C, or on the SIGTERM that a cancelled CI job gets."""
    interruption = Interruption()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield interruption
    except KeyboardInterrupt:
        interruption.happened = True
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
    unreached = {op.ref.label for op in catalog.ops if op.unreached}

    def show(result: OpResult) -> None:
        shown.append(result)
        if len(unreached) <= _MOST_SKIPS_SHOWN or result.label not in unreached:
            _show(result)

    for result in broken:
        show(result)
    with (
        until_interrupted() as interruption,
        common.progress_bar("checking", len(check.parts)) as bar,
    ):
        check.run(bar.update, show, run_jobs=machines.run_jobs if machines else None)
    results = [*broken, *check.results]
    for result in results[len(shown) :]:
        show(result)
    counts = Counter(result.status for result in results)
    summary = ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "no ops"
    ending = "interrupted after" if interruption.happened else "in"
    console.print(f"\n{summary} {ending} {time.monotonic() - started:.0f} s (seed {settings.seed})")
    return results, ExitCode.INTERRUPTED if interruption.happened else exit_code(results)


def write_results(results: Sequence[OpResult], options: Options) -> None:
    from kernelgauge.check.junit import to_junit
    from kernelgauge.check.results import to_json
    from kernelgauge.reports.store.files import write_atomically

    if "json" in options:
        write_atomically(options["json"], json.dumps(to_json(results), indent=2) + "\n")
    if "junit" in options:
        allowed = options.get("allow_unchecked", False)
        write_atomically(options["junit"], to_junit(results, allow_unchecked=allowed))


def _declare_kernelbench(problem: Path, solution: Path, bundles: Path | None) -> Path:
    """Declare the op in a file beside the bundles, where `repro` will find it."""
    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.reports.store.files import write_atomically

    for file in (problem, solution):
        if not file.is_file():
            raise UsageError(f"--kernelbench: no such file: {file}")
    paths = f"{str(problem.resolve())!a}, {str(solution.resolve())!a}"
    file = (bundles or CheckSettings.bundles) / f"kernelbench_{zlib.crc32(paths.encode()):08x}.py"
    write_atomically(file, f"import kernelgauge as kg\n\nkg.kernelbench({paths})\n")
    return file


@takes(*CHECK_OPTIONS)
def command(
    given: Options,
    kernelbench: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="PROBLEM.py SOLUTION.py", help="Check a ModelNew against its Model."),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep running, and check again what each save reaches.")
    ] = False,
) -> None:
    """Search each op for a case where its kernel is wrong."""
    # Under --watch each round reads pyproject.toml again, so its `device` must not stay in effect.
    with visible_cards_restored() if watch else contextlib.nullcontext():
        options = with_defaults(given)
    outputs.require_outputs(
        (options.get("json"), outputs.RESULTS), (options.get("junit"), outputs.JUNIT)
    )
    if kernelbench:
        if "targets" in given or "changed" in given:
            raise UsageError("--kernelbench takes two files, and no TARGET or --changed")
        declaration = _declare_kernelbench(*kernelbench, options.get("bundles"))
        given["targets"] = options["targets"] = [str(declaration)]
    if watch:
        from kernelgauge.cli.watch import keep_checking

        raise typer.Exit(keep_checking(given, prepare, _show, write_results))
    with machines_for(options) as machines:
        results, code = run_checks(*prepare(options, machines), machines)
        write_results(results, options)
    raise typer.Exit(ExitCode.worst([code], allow_unchecked=options.get("allow_unchecked", False)))
