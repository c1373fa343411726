"""`kernelgauge bisect`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelgauge.cli import check, common, report
from kernelgauge.cli.common import console
from kernelgauge.cli.options import Options, takes, with_defaults
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.workers.git import Repository, try_git

if TYPE_CHECKING:
    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.tools.bisect.criteria import FailsBundle


def _settings(options: Options) -> CheckSettings:
    """The check's settings, found without importing the user's code, which may be at any commit."""
    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.model.declare import parse_dtypes
    from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu
    from kernelgauge.model.op import dtype_name
    from kernelgauge.workers.devices import arch_of, count_gpus, resolve_device
    from kernelgauge.workers.modules import import_as_on

    find_gpu(gpu := options.get("gpu", DEFAULT_GPU))
    import_as_on(gpu)
    device = resolve_device(options.get("device"))
    cards = count_gpus() if device == "cuda" else 0
    dtypes = tuple(map(dtype_name, parse_dtypes(options.get("dtype")) or ())) or None
    jobs = options.get("jobs") or max(cards, common.cores())
    resolved = {"device": device, "cards": cards, "arch": arch_of(device), "dtypes": dtypes}
    settings = CheckSettings.from_options(options, jobs=jobs, most_on_cards=cards, **resolved)
    return replace(settings, probes=False, goes_on=False)


def _of_bundle(path: Path, settings: CheckSettings) -> FailsBundle:
    from kernelgauge.model.op import OpRef
    from kernelgauge.repro.bundle import read_bundle
    from kernelgauge.repro.replay import find_source
    from kernelgauge.tools.bisect.criteria import FailsBundle
    from kernelgauge.workers.modules import import_as_on
    from kernelgauge.workers.targets import BUNDLED

    bundle = read_bundle(path)
    import_as_on(gpu := bundle.environment["gpu"])
    module = bundle.module if bundle.module.startswith(f"{BUNDLED}.") else None
    ref = OpRef(bundle.op, str(find_source(bundle, path)), module)
    if bundle.device == "cpu":  # A bundle replays on the engine that found it.
        settings = replace(settings, device="cpu")
    return FailsBundle(path.absolute(), ref, gpu, settings)


@takes("device", "examples", "seed", "dtype", "gpu", "workload", "jobs", "timeout")
def command(
    *,
    target: Annotated[
        str, typer.Argument(metavar="TARGET|BUNDLE", help="Ops, as for `check`, or a failing case.")
    ],
    good: Annotated[str, typer.Option(metavar="REV", help="A commit where it was right.")],
    bad: Annotated[str, typer.Option(metavar="REV", help="A later one, where it is not.")] = "HEAD",
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Bisect on this cost or time, such as bytes_read."),
    ] = None,
    threshold: report.Threshold = None,
    given: Options,
) -> None:
    """Find the commit where an op, a bundle or a cost went bad. Your tree is not touched."""
    from kernelgauge.reports.store.metrics import METRICS
    from kernelgauge.reports.store.series import TIME_METRICS
    from kernelgauge.tools.bisect.bisection import Bisection, NothingWentBad
    from kernelgauge.tools.bisect.criteria import CostsMore, FailsCheck
    from kernelgauge.workers.checkout import Checkout, worktree_at
    from kernelgauge.workers.scratch import scratch_folder

    options = with_defaults(given)
    place = Path(target.partition("::")[0])
    is_bundle = place.suffix == ".kgb" or (place.is_file() and place.suffix != ".py")
    metrics = [*TIME_METRICS.values(), *METRICS]
    if metric is not None and (is_bundle or metric not in metrics):
        raise UsageError(f"--metric goes with a TARGET, and is one of {', '.join(metrics)}")
    least_change, settings = report.parse_threshold(threshold), _settings(options)
    fails_bundle = _of_bundle(place, settings) if is_bundle else None
    place = Path(fails_bundle.ref.file) if fails_bundle else place
    repository = Repository.around(*([] if fails_bundle and fails_bundle.ref.module else [place]))
    first, last = repository.commit(good, "--good"), repository.commit(bad, "--bad")
    if (
        first == last
        or try_git(repository.root, "merge-base", "--is-ancestor", first, last).returncode
    ):
        raise UsageError(f"--good {good} must be an earlier commit of the history of --bad {bad}")
    bench_options = [f"--device={settings.device}", f"--jobs={settings.jobs}"]
    bench_options += [f"--dtype={dtype}" for dtype in settings.dtypes or ()]
    bench_options += [f"--workload={workload}" for workload in options.get("workload", ())]
    with (
        check.until_interrupted() as interruption,
        worktree_at(repository, first) as folder,
        scratch_folder() as scratch,
    ):
        checkout = Checkout(repository, folder)
        there = checkout.counterpart(place) if place.is_file() else checkout.folder_for(place)
        if place.exists() and not (there and there.exists()):
            console.print(f"--good has no {place}, so today's is used for commits without it.")
            checkout = replace(checkout, borrows=True)
        bisection = Bisection(checkout, first, last, console.print)
        costs = CostsMore(target, metric, least_change, bench_options, scratch)
        checks = FailsCheck(target, replace(settings, bundles=scratch))
        try:
            culprits = bisection.run(
                costs if metric else fails_bundle or checks, good_first=bool(metric)
            )
        except NothingWentBad:
            if metric or fails_bundle:
                raise
            console.print(f"The check passes at {bad}, so its costs are compared.")
            culprits = bisection.run(costs, good_first=True)
        named = [f"{commit} {bisection.title(commit).partition(' ')[2]}" for commit in culprits]
    if interruption.happened:
        raise typer.Exit(ExitCode.INTERRUPTED)
    if len(named) > 1:
        console.print(
            "Some commits cannot run, so the first bad commit is one of:", *named, sep="\n"
        )
        raise typer.Exit(ExitCode.UNCHECKED)
    console.print(f"The first bad commit is {named[0]}", style="bold")
