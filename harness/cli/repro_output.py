"""What `kernelgauge repro` prints and draws."""

from pathlib import Path

import torch
from rich.text import Text

from kernelgauge.check.wording import REAL_DATA, failure_lines, shorten
from kernelgauge.cli import errormap
from kernelgauge.cli.common import console
from kernelgauge.judge.diagnosis import explain
from kernelgauge.model.op import dtype_name, format_params
from kernelgauge.model.status import Failure
from kernelgauge.model.tree import leaves
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.repro.bundle import Bundle
from kernelgauge.repro.dumps import read_dump
from kernelgauge.repro.replay import Replay
from kernelgauge.trial.failures import circumstances
from kernelgauge.trial.obligations import listed


def recorded_failure(bundle: Bundle) -> Failure:
    case, seen = bundle.sample.case, bundle.seen
    configs = {name: each for name, each in bundle.configs.items() if name not in bundle.any_config}
    context = map(str, bundle.call.section["context"]) if bundle.call else ()
    return Failure(
        bundle.finding,
        dtype_name(case.dtype),
        format_params(case.params),
        (*context, *circumstances(bundle.sample, configs), *bundle.borrowed),
        tuple(explain.worst_elements(seen)) if seen else (),
    )


def _show(failure: Failure, ratio: torch.Tensor | None) -> None:
    for line in failure_lines(failure):
        console.print(f"  {line}")
    if ratio is not None and ratio.numel() > 1:
        for index, row in enumerate(errormap.text_map(ratio)):
            console.print(Text(f"    {'' if index else 'map':<8} ") + row)
        console.print(f"{'':<12} {errormap.LEGEND}", style="dim")


def show_recorded(bundle: Bundle, *, with_map: bool) -> None:
    about = bundle.environment
    place = about.get("card") or f"a CPU that emulated an {about.get('gpu', '').upper()}"
    versions = ", ".join(f"{name} {about.get(name)}" for name in ("torch", "triton"))
    subject = "A real call of" if bundle.call else "Op"
    console.print(f"{subject} {bundle.op} failed on {place} ({versions}):", style="bold")
    _show(recorded_failure(bundle), bundle.seen.ratio if bundle.seen and with_map else None)
    if bundle.call:
        console.print(f"    {'data':<8} {REAL_DATA}")


def show_dump(path: Path) -> None:
    """List what the file holds. Reading it here refuses a damaged one before anything is run."""
    found = leaves(read_dump(path, torch.device("cpu")).content)
    entries = [f"{name or 'a'} {_described(value)}" for name, value in found.items()]
    console.print(f"{path} holds {listed(entries) or 'nothing'}", style="bold")


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"= {value!r:.40}"


def draw(op: str, name: str, ratio: torch.Tensor, file: Path) -> None:
    title = f"{op}: {name} {list(ratio.shape)}"
    write_atomically(file, errormap.picture(ratio, title, file.suffix))
    console.print(f"Error map: {file}")


def _is_the_same(now: Failure, then: Failure) -> bool:
    return (now.finding.message, now.worst) == (then.finding.message, then.worst)


def show_verdict(result: Replay, recorded: Failure | None, where: str) -> None:
    """A dump has no `recorded` failure."""
    if result.failures:
        first = result.failures[0]
        same = recorded is not None and _is_the_same(first, recorded)
        verb, ending = "still fails" if recorded else "fails", ", in the same way." if same else ":"
        console.print(f"It {verb} {where}{ending}", style="bold red")
        for failure in result.failures[1:] if same else result.failures:
            ratio = None if result.inside else result.ratios.get(failure.finding.subject)
            _show(failure, None if ratio is None else torch.from_numpy(ratio))
        for verdict, labels in result.nearby.items():
            if labels:
                console.print(f"  nearby, it {verdict} with: {'; '.join(labels)}")
    elif result.unchecked:
        console.print(f"It could not be checked {where}: {result.unchecked}", style="bold yellow")
    elif result.known:
        console.print(f"Only a known fault shows {where}:", style="bold yellow")
    else:
        console.print(f"It passes {'now ' if recorded else ''}{where}.", style="bold green")
    for sentence in result.remarks:
        console.print(sentence)
    for failure in result.known:
        console.print(f"  known {failure.finding.kind}: {failure.known}")
    if result.inside:
        console.print(shorten("\n".join(["", *result.inside])))
