"""`kernelgauge repro`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from kernelgauge.cli import outputs
from kernelgauge.cli.common import console
from kernelgauge.cli.options import Options, takes
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.status import Status
from kernelgauge.repro.inside.request import Look, parse_line, parse_program

if TYPE_CHECKING:
    from kernelgauge.model.op import OpRef
    from kernelgauge.repro.bundle import Bundle
    from kernelgauge.repro.replay import Replay, ReplayJob

_PICTURES = (".png", ".svg", ".pdf")
_WITH_A_LINE = ("--print", "--at")


class _ReproCommand(TyperCommand):
    """Typer has no option whose value may be left out, as the line of `--print` may."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = []
        for argument, following in zip(args, [*args[1:], "--"], strict=False):
            is_bare = argument in _WITH_A_LINE and following.startswith("--")
            filled.append(f"{argument}=" if is_bare else argument)
        return super().parse_args(ctx, filled)


COMMAND_CLASS = _ReproCommand


def _settings_of(texts: list[str]) -> dict[str, str]:
    settings = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (equals and name.isidentifier()):
            raise UsageError(f"--set must be NAME=VALUE, such as eps=1e-5, not {text}")
        settings[name] = value
    return settings


def _op_named(target: str, recorded: str | None) -> OpRef:
    """With no `::op`, that is the op of the `recorded` name, or the only one."""
    from kernelgauge.workers import targets

    refs = targets.discover([target])
    named = [ref for ref in refs if ref.name == recorded] or refs
    if len(named) > 1 and named[0].name != recorded:
        names = ", ".join(ref.name for ref in refs)
        lack = f"no op named {recorded}" if recorded else "several ops"
        raise UsageError(f"{target} has {lack}; it has {names}. Name one as {target}::op")
    return named[0]


def _ref_for(bundle: Bundle, path: Path, target: str | None) -> OpRef | None:
    """None for a real call that names its own code."""
    from kernelgauge.repro.calls.loading import imports_of
    from kernelgauge.repro.replay import find_source
    from kernelgauge.workers.targets import BUNDLED

    if target:
        console.print(f"\nImporting {target.partition('::')[0]}")
        return _op_named(target, bundle.op)
    if not bundle.is_of_an_op:
        console.print(f"\nImporting {', '.join(imports_of(bundle)) or 'nothing'}")
        return None
    source = str(find_source(bundle, path))
    console.print(f"\nImporting {source}")
    place = bundle.module if bundle.module.startswith(f"{BUNDLED}.") else source
    return _op_named(f"{place}::{bundle.op}", bundle.op)


def _export(bundle: Bundle, ref: OpRef | None, script: Path) -> None:
    from kernelgauge.reports.store.files import write_atomically
    from kernelgauge.repro.script import to_script
    from kernelgauge.workers import modules

    if ref is None:
        raise UsageError("--export needs a declared op: name it with --target FILE::op")
    op = modules.load(ref)
    if script.resolve() == op.file.resolve():
        raise UsageError(f"--export would overwrite {script}, which declares the op")
    write_atomically(script, to_script(op, bundle))
    console.print(f"Script: {script}" + (". It holds your real data" if bundle.call else ""))


def _replayed(jobs: list[ReplayJob], bundle: Bundle | None, timeout: float) -> list[Replay]:
    from kernelgauge.cli.repro_output import recorded_failure, show_verdict
    from kernelgauge.repro.replay import replay

    results: list[Replay] = []
    for job in jobs:
        result = replay(job, timeout)
        if any(earlier.failures for earlier in results) and result.status is Status.PASSED:
            console.print("The GPU does not show it.")
        else:
            where = "on the GPU" if job.platform.is_hardware else "on this CPU"
            show_verdict(result, recorded_failure(bundle) if bundle else None, where)
        results.append(result)
    return results


def _on_its_devices(jobs: list[ReplayJob]) -> list[ReplayJob]:
    from kernelgauge.workers import modules

    devices = jobs[0].ref and modules.load(jobs[0].ref).devices
    jobs = [job for job in jobs if not devices or job.platform.device.type in devices]
    if not jobs:
        console.print(f"It could not be checked: the op runs on {' or '.join(devices or ())} only")
        raise typer.Exit(ExitCode.UNCHECKED)
    return jobs


def _jobs_for_dump(
    path: Path, target: str, given: Options, settings: dict[str, str], timeout: float
) -> list[ReplayJob]:
    import torch

    from kernelgauge.repro.dump_replay import DumpOptions
    from kernelgauge.repro.replay import ReplayJob
    from kernelgauge.trial.platform import Platform
    from kernelgauge.workers import devices, modules

    if (device := devices.resolve_device(given.get("device"))) == "cpu":
        devices.hide_cards()
    if "gpu" in given:
        modules.import_as_on(given["gpu"].lower())
    console.print(f"Importing {target.partition('::')[0]}")
    ref = _op_named(target, None)
    gpu = given.get("gpu", modules.load(ref).default_gpu).lower()
    options = DumpOptions(settings, given.get("memory_cap"), timeout)
    return [ReplayJob(path, ref, Platform(torch.device(device), gpu), dump=options)]


def _outputs_of_dump(
    result: Replay, ref: OpRef | None, picture: Path | None, script: Path | None
) -> None:
    """A dump has an error map and a script only once it has failed, as its bundle has."""
    from kernelgauge.repro.bundle import read_bundle

    if not (picture or script):
        return
    if not result.failures or not result.failures[0].bundle:
        console.print("There is no stored failure, so --map and --export write nothing.")
        return
    bundle = read_bundle(Path(result.failures[0].bundle))
    if picture and not bundle.seen:
        console.print(f"A finding of kind {bundle.finding.kind} has no wrong values to draw.")
    elif picture:
        _draw(bundle, picture)
    if script:
        _export(bundle, ref, script)


def _draw(bundle: Bundle, file: Path) -> None:
    from kernelgauge.cli.repro_output import draw

    if bundle.seen is None:
        raise UsageError(f"--map: a finding of kind {bundle.finding.kind} has no wrong values")
    draw(bundle.op, bundle.seen.name, bundle.seen.ratio, file)


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


@takes("device", "gpu", "timeout", "memory_cap")
def command(
    path: Annotated[
        Path,
        typer.Argument(metavar="BUNDLE|DUMP", help="A bundle, or a file of an op's inputs."),
    ],
    given: Options,
    target: Annotated[
        str | None, _option("--target", "FILE[::op]", "The op: for a dump, or if it has moved.")
    ] = None,
    settings: Annotated[
        list[str] | None, _option("--set", "NAME=VALUE", "An input that the dump lacks.")
    ] = None,
    show: Annotated[
        bool, typer.Option("--show", help="Only show what is stored. Nothing is imported.")
    ] = False,
    picture: Annotated[Path | None, _option("--map", "FILE.png", "Draw the error map.")] = None,
    script: Annotated[
        Path | None, _option("--export", "FILE.py", "Write a script that holds the case.")
    ] = None,
    printed: Annotated[
        str | None,
        _option("--print", "[FILE:LINE]", "Print the failing program's variables at a line."),
    ] = None,
    tiles: Annotated[
        Path | None, _option("--tiles", "FILE.npz", "Save the arrays that --print sums up.")
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open a debugger on the case.")] = False,
    stop: Annotated[
        str | None, _option("--at", "[FILE:LINE]", "Open the debugger at a line of the kernel.")
    ] = None,
    program: Annotated[
        str | None, _option("--program", "X[,Y,Z]", "Look at this program, not the failing one.")
    ] = None,
    visit: Annotated[
        int | None, _option("--visit", "N", "Look at the Nth time that the line runs.")
    ] = None,
) -> None:
    """Replay a failing case, or judge a dump of inputs, with today's code. Exits 1 if it fails."""
    from kernelgauge.repro.bundle_header import FileKind, kind_of, read_manifest

    if picture and picture.suffix not in _PICTURES:
        raise UsageError(f"--map: the file's name must end in {', '.join(_PICTURES)}")
    line = parse_line(printed or "", "--print")
    look = Look(line, parse_program(program) if program else None, visit, tiles)
    prints = printed is not None or bool(tiles or ((program or visit) and not (pdb or stop)))
    stops = stop is not None or (pdb and bool(prints or program or visit))
    at = Look(parse_line(stop or "", "--at") or line, look.program, visit)
    outputs.require_outputs(
        (picture, outputs.PICTURE), (script, outputs.SCRIPT), (tiles, outputs.TILES)
    )
    # A wrong file is refused before the slow imports.
    is_dump, inputs = kind_of(path) is not FileKind.BUNDLE, _settings_of(settings or [])
    if not is_dump:
        read_manifest(path)
        if inputs or given.keys() & {"gpu", "memory_cap"}:
            raise UsageError("--set, --gpu and --memory-cap are for a dump, and this is a bundle")
    elif not (target or show):
        raise UsageError(f"{path} is a dump of inputs, so name their op: --target FILE::op")
    if prints or stops:  # Only the emulator shows a kernel's variables.
        given = {"device": "cpu", **given}

    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.cli.repro_output import show_dump, show_recorded
    from kernelgauge.repro import replay
    from kernelgauge.repro.bundle import read_bundle
    from kernelgauge.repro.calls.loading import imports_of
    from kernelgauge.repro.debugging import debug
    from kernelgauge.workers import modules
    from kernelgauge.workers.devices import hide_cards

    timeout = given.get("timeout", CheckSettings.timeout)
    bundle = None if is_dump else read_bundle(path)
    if bundle is None:
        show_dump(path)
        if show or not target:
            return
        jobs = _jobs_for_dump(path, target, given, inputs, timeout)
    else:
        platforms = replay.platforms_for(bundle, given.get("device"))
        if not platforms[-1].is_hardware:
            hide_cards()
        show_recorded(bundle, with_map=not (prints or stops))
        if picture:
            _draw(bundle, picture)
        if show:
            console.print(f"\nA replay would import {', '.join(imports_of(bundle)) or 'nothing'}")
            return
        modules.import_as_on(bundle.environment["gpu"])
        ref = _ref_for(bundle, path, target)
        if script:
            _export(bundle, ref, script)
        jobs = [replay.ReplayJob(path, ref, platform) for platform in platforms]

    jobs = _on_its_devices(jobs)
    first = jobs[0]._replace(look=look if prints else None, nearby=not stops)
    results = _replayed([first, *jobs[1:]], bundle, timeout)
    if is_dump:
        _outputs_of_dump(results[0], first.ref, picture, script)
    if stops or pdb:
        debug(jobs[0]._replace(look=at) if stops else jobs[-1])
    raise typer.Exit(ExitCode.worst(result.status.exit_code for result in results))
