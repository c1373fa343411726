"""`kernelgauge repro`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from kernelgauge.cli import errormap, outputs
from kernelgauge.cli.common import console
from kernelgauge.cli.options import Options, takes
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.op import dtype_name, format_params
from kernelgauge.model.status import Status

if TYPE_CHECKING:
    from kernelgauge.model.status import Failure
    from kernelgauge.repro.bundle import Bundle
    from kernelgauge.repro.replay import Replay

_PICTURES = (".png", ".svg", ".pdf")
_PICTURE_CELLS = (512, 1024)


def _recorded_failure(bundle: Bundle) -> Failure:
    from kernelgauge.judge.diagnosis import explain
    from kernelgauge.model.status import Failure
    from kernelgauge.trial.failures import circumstances

    case, seen = bundle.sample.case, bundle.seen
    configs = {
        kernel: config
        for kernel, config in bundle.configs.items()
        if kernel not in bundle.any_config
    }
    return Failure(
        bundle.finding,
        dtype_name(case.dtype),
        format_params(case.params),
        (
            *(bundle.call.section["context"] if bundle.call else ()),
            *circumstances(bundle.sample, configs),
            *bundle.borrowed,
        ),
        tuple(explain.worst_elements(seen)) if seen else (),
        explain.error_map(seen) if seen else (),
    )


def _show(failure: Failure) -> None:
    from kernelgauge.check.wording import failure_lines

    for line in failure_lines(failure):
        console.print(f"  {line}")
    if sum(map(len, failure.error_map)) > 1:
        for index, row in enumerate(errormap.text_rows(failure.error_map)):
            console.print(Text(f"    {'' if index else 'map':<8} ") + row)
        console.print(f"{'':<12} {errormap.LEGEND}", style="dim")


def _origin(bundle: Bundle) -> str:
    about = bundle.environment
    place = about.get("card") or f"a CPU that emulated an {about.get('gpu', '').upper()}"
    versions = ", ".join(f"{name} {about.get(name)}" for name in ("torch", "triton"))
    return f"Op {bundle.op} failed on {place} ({versions}):"


def _imports_of(bundle: Bundle) -> list[str]:
    from kernelgauge.repro.calls.loading import code_named_by

    return code_named_by(bundle) if bundle.call else [bundle.relative_file]


def _draw(bundle: Bundle, file: Path) -> None:
    from kernelgauge.judge.diagnosis.explain import error_map
    from kernelgauge.reports.store.files import write_atomically

    if (seen := bundle.seen) is None:
        raise UsageError(f"--map: a finding of kind {bundle.finding.kind} has no wrong values")
    title = f"{bundle.op}: {seen.name} {list(seen.ratio.shape)}"
    grid = error_map(seen, _PICTURE_CELLS)
    write_atomically(file, errormap.picture(grid, seen.ratio.shape, title, file.suffix))
    console.print(f"Error map: {file}")


def _show_verdict(result: Replay, recorded: Failure, where: str) -> None:
    if result.failures:
        first = result.failures[0]
        same = (first.finding.message, first.worst) == (recorded.finding.message, recorded.worst)
        ending = ", in the same way." if same else ":"
        console.print(f"It still fails {where}{ending}", style="bold red")
        for failure in result.failures[1:] if same else result.failures:
            _show(failure)
        for verdict, labels in result.nearby.items():
            if labels:
                console.print(f"  nearby, it {verdict} with: {'; '.join(labels)}")
    elif result.unchecked:
        console.print(f"It could not be checked {where}: {result.unchecked}", style="bold yellow")
    elif result.known:
        console.print(f"Only a known fault shows {where}:", style="bold yellow")
    else:
        console.print(f"It passes now {where}.", style="bold green")
    for sentence in result.remarks:
        console.print(sentence)
    for failure in result.known:
        console.print(f"  known {failure.finding.kind}: {failure.known}")


@takes("device", "timeout")
def command(
    path: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A file that `check` wrote.")],
    given: Options,
    target: Annotated[
        str | None,
        typer.Option(metavar="FILE[::op]", help="Where the op is declared now, if it has moved."),
    ] = None,
    show: Annotated[
        bool, typer.Option("--show", help="Only show what is stored. Nothing is imported.")
    ] = False,
    picture: Annotated[
        Path | None, typer.Option("--map", metavar="FILE.png", help="Draw the stored error map.")
    ] = None,
    script: Annotated[
        Path | None,
        typer.Option("--export", metavar="FILE.py", help="Write a script that holds the case."),
    ] = None,
    line: Annotated[
        str | None,
        typer.Option("--print", metavar="FILE:LINE", help="Print the floats that a line computes."),
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open a debugger on the case.")] = False,
) -> None:
    """Replay a failing case against today's code. Exits 1 if it still fails."""
    from kernelgauge.repro.bundle_header import read_manifest

    if picture and picture.suffix not in _PICTURES:
        raise UsageError(f"--map: the file's name must end in {', '.join(_PICTURES)}")
    file, _, number = (line or "").rpartition(":")
    if line is not None and not (file and number.isdecimal()):
        raise UsageError(f"--print must be FILE:LINE, such as kernel.py:24, not {line}")
    outputs.require_outputs((picture, outputs.PICTURE), (script, outputs.SCRIPT))
    read_manifest(path)  # refuse a wrong file before the slow imports

    from kernelgauge.check.settings import CheckSettings
    from kernelgauge.reports.store.files import write_atomically
    from kernelgauge.repro import replay
    from kernelgauge.repro.bundle import read_bundle
    from kernelgauge.repro.script import to_script
    from kernelgauge.workers import modules, targets
    from kernelgauge.workers.devices import hide_cards

    bundle = read_bundle(path)
    platforms = replay.platforms_for(bundle, given.get("device"))
    if not platforms[-1].is_hardware:
        hide_cards()
    recorded = _recorded_failure(bundle)
    console.print(_origin(bundle), style="bold")
    _show(recorded)
    if picture:
        _draw(bundle, picture)
    if show:
        console.print(f"\nA replay would import {', '.join(_imports_of(bundle))}")
        return

    modules.import_as_on(bundle.environment["gpu"])
    ref = None
    if bundle.call and bundle.call.section["form"] != "op" and not target:
        console.print(f"\nImporting {', '.join(_imports_of(bundle))}")
        if script:
            raise UsageError("--export needs a declared op: name it with --target FILE::op")
    else:
        place, _, name = (target or "").partition("::")
        source = place or str(replay.find_source(bundle, path))
        console.print(f"\nImporting {source}")
        bundled = not place and bundle.module.startswith(f"{targets.BUNDLED}.")
        [ref, *_] = targets.discover(
            [f"{bundle.module if bundled else source}::{name or bundle.op}"]
        )
        op = modules.load(ref)
        if script:
            if script.resolve() == op.file.resolve():
                raise UsageError(f"--export would overwrite {script}, which declares the op")
            write_atomically(script, to_script(op, bundle))
            console.print(f"Script: {script}")
        platforms = [each for each in platforms if not op.devices or each.device.type in op.devices]
        if not platforms:
            devices = " or ".join(op.devices or ())
            console.print(f"It could not be checked: the op runs on {devices} only")
            raise typer.Exit(ExitCode.UNCHECKED)

    codes: list[ExitCode] = []
    for platform in platforms:
        job = replay.ReplayJob(path, ref, platform, SourceLine(file, int(number)) if line else None)
        result = replay.replay(job, given.get("timeout", CheckSettings.timeout))
        if ExitCode.FAILED in codes and result.status is Status.PASSED:
            console.print("The GPU does not show it.")
        else:
            _show_verdict(result, recorded, "on the GPU" if platform.is_hardware else "on this CPU")
        codes.append(result.status.exit_code)
    if pdb and ref:
        replay.debug(path, ref, platforms[-1])
    raise typer.Exit(ExitCode.worst(codes))
