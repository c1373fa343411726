"""`kernelgauge check`."""

from __future__ import annotations

import contextlib
import json
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from kernelgauge.cli import common
from kernelgauge.cli.common import console
from kernelgauge.model.errors import UsageError

if TYPE_CHECKING:
    from kernelgauge.model.op import OpRef
    from kernelgauge.runner.check.results import OpResult
    from kernelgauge.runner.check.settings import CheckSettings

INTERRUPTED = 130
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
    typer.Option(metavar="h100|a100", help="The GPU that a CPU passes for. Default: h100."),
]


def with_defaults(**given: Any) -> dict[str, Any]:
    """The options that were given, over those in pyproject.toml."""
    from kernelgauge.runner.check.settings import project_defaults

    stated = {name: value for name, value in given.items() if value not in (None, [])}
    return project_defaults(Path.cwd()) | stated


def prepare(options: dict[str, Any]) -> tuple[list[OpRef], CheckSettings]:
    from kernelgauge.runner.process import pool

    common.take_shard([], options.get("shard"))  # refuse a bad one before the slow imports
    pool.warm_up()

    from kernelgauge import bridge
    from kernelgauge.model.op import dtype_name
    from kernelgauge.runner.check.settings import CheckSettings
    from kernelgauge.runner.process import targets

    device = common.resolve_device(options.get("device"))
    dtypes = common.parse_dtypes(options.get("dtype"))
    plain = ("gpu", "examples", "seed", "time_budget", "timeout", "bundles")
    settings = CheckSettings(
        device=device,
        dtypes=tuple(map(dtype_name, dtypes)) if dtypes else None,
        jobs=options.get("jobs") or common.default_jobs(device),
        **{name: options[name] for name in plain if name in options},
    )
    bridge.find_gpu(settings.gpu)
    targets.import_as_on(settings.gpu)
    refs = targets.discover(options.get("targets"))
    if dtypes and not any(set(dtypes) & set(targets.load(ref).dtypes) for ref in refs):
        raise UsageError(f"--dtype: no op is declared for {' or '.join(map(dtype_name, dtypes))}")
    return common.take_shard(refs, options.get("shard")), settings


@contextlib.contextmanager
def _until_interrupted(interrupted: list[bool]) -> Iterator[None]:
    """A CI job that is cancelled gets SIGTERM, which counts as Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        interrupted.append(True)
    finally:
        signal.signal(signal.SIGTERM, before)


def _show(result: OpResult) -> None:
    from kernelgauge.runner.check.wording import report

    status = Text(f"{result.status.upper()} ", f"bold {_STYLES.get(result.status, 'yellow')}")
    console.print(status + Text(report(result), "not bold default"))


def run_checks(refs: Sequence[OpRef], settings: CheckSettings) -> tuple[list[OpResult], bool]:
    """Check with a progress bar, printing each op. Also tells whether Ctrl-C cut it short."""
    from kernelgauge.runner.check.scheduler import Check

    check, started = Check(refs, settings), time.monotonic()
    shown: list[OpResult] = []
    interrupted: list[bool] = []

    def show(result: OpResult) -> None:
        shown.append(result)
        _show(result)

    with _until_interrupted(interrupted), common.progress_bar("checking", len(check.jobs)) as bar:
        check.run(bar.update, show)
    results = check.results
    for result in results[len(shown) :]:
        _show(result)
    counts = Counter(result.status for result in results)
    summary = ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "no ops"
    ending = "interrupted after" if interrupted else "in"
    console.print(f"\n{summary} {ending} {time.monotonic() - started:.0f} s (seed {settings.seed})")
    return results, bool(interrupted)


def write_results(results: Sequence[OpResult], options: dict[str, Any]) -> None:
    from kernelgauge.reports.store.files import write_atomically
    from kernelgauge.runner.check.junit import to_junit
    from kernelgauge.runner.check.results import to_json

    if "json" in options:
        write_atomically(options["json"], json.dumps(to_json(results), indent=2) + "\n")
    if "junit" in options:
        allowed = options.get("allow_unchecked", False)
        write_atomically(options["junit"], to_junit(results, allow_unchecked=allowed))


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
) -> None:
    """Search each op for a case where its kernel is wrong."""
    from kernelgauge.runner.check.results import exit_code

    options = with_defaults(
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
    )
    common.require_writable(options.get("json"), options.get("junit"))
    results, interrupted = run_checks(*prepare(options))
    write_results(results, options)
    code = exit_code(results, allow_unchecked=options.get("allow_unchecked", False))
    raise typer.Exit(INTERRUPTED if interrupted else code)
