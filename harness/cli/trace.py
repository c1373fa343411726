"""`kernelgauge trace`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer
from rich.text import Text
from typer.core import TyperCommand

from kernelgauge.cli import check, outputs
from kernelgauge.cli.common import console, errors
from kernelgauge.cli.options import Options, takes, with_defaults
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu

if TYPE_CHECKING:
    from kernelgauge.trace.journal import WrongCall
    from kernelgauge.trace.run import TraceResult

_WORDS: Final = "the words of the command line"
_MOST_OPS: Final = 8


class CommandAfterDashes(TyperCommand):
    """Click would take the words after `--` for more targets."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        dashes = args.index("--") if "--" in args else len(args)
        ctx.meta[_WORDS] = args[dashes + 1 :]
        return super().parse_args(ctx, args[:dashes])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


COMMAND_CLASS: Final = CommandAfterDashes


def _show_finding(wrong: WrongCall) -> None:
    from kernelgauge.check.wording import failure_lines, labelled

    heading = f"{wrong.op}: call {wrong.call}"
    if wrong.is_backward:
        heading += ", in the backward pass"
    if wrong.rank is not None:
        heading += f", on rank {wrong.rank}"
    lines = labelled("module", wrong.site.module) if wrong.site.module else []
    if wrong.site.stack:
        lines += labelled("called at", "\n".join(wrong.site.stack))
    lines += failure_lines(wrong.failure)
    console.print(Text("FAILED ", "bold red") + Text(heading, "not bold default"))
    for line in lines:
        console.print(f"  {line}")


def _show(result: TraceResult) -> None:
    from kernelgauge.check.wording import counted, shorten

    console.print()
    for wrong in result.findings:
        _show_finding(wrong)
    for sentence in result.unchecked:
        console.print(shorten(f"UNCHECKED {sentence}"), style="yellow")
    for sentence in result.notes:
        console.print(shorten(f"Note: {sentence}"))
    judged = [f"{op} {count}" for op, count in result.judged.items() if count]
    if len(judged) > _MOST_OPS:
        judged[_MOST_OPS:] = [f"and {len(judged) - _MOST_OPS} more"]
    total = counted(sum(result.calls.values()), "call")
    summary = f"Judged {sum(result.judged.values())} of {total}"
    if judged:
        summary += f" ({', '.join(judged)})"
    if result.findings:
        console.print(f"{summary}, and stopped the command at the first wrong one.")
    elif result.calls:
        ending = " before the interruption" if result.was_interrupted else ""
        console.print(f"{summary}{ending}{', and found none wrong' if judged else ''}.")
    if result.error:
        errors.print(shorten(f"error: {result.error}"), style="red")


def _option(metavar: str, meaning: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=meaning, show_default=False, **settings)


@takes("json", "device", "gpu", "memory_cap", "allow_unchecked")
def command(
    context: typer.Context,
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="Ops whose calls to judge, as for `check`. With none, and no --kernel, every "
            "launch is watched for NaN, infinity and faults of memory.",
            show_default=False,
        ),
    ] = None,
    kernel: Annotated[
        list[str] | None,
        _option("MODULE:NAME", "A function whose calls to judge. May be repeated."),
    ] = None,
    reference: Annotated[
        list[str] | None, _option("MODULE:NAME", "The reference of each --kernel, in that order.")
    ] = None,
    calls: Annotated[
        str | None, _option("RANGES", "Judge only these calls of each op, such as 81,100-120,500-.")
    ] = None,
    every: Annotated[int, _option("N", "Judge only every N-th call of each op.", min=1)] = 1,
    only: Annotated[
        list[str] | None, _option("PATTERN", "Judge only ops with such a name. May be repeated.")
    ] = None,
    skip: Annotated[
        list[str] | None, _option("PATTERN", "Judge no op with such a name. May be repeated.")
    ] = None,
    bundles: Annotated[
        Path | None, _option("DIR", "Where the wrong call goes. Default: .kernelgauge/private.")
    ] = None,
    *,
    given: Options,
) -> None:
    """Run a command, judge its kernels' real calls, and stop it at the first wrong one."""
    from kernelgauge.reports.store.files import write_atomically
    from kernelgauge.trace import run
    from kernelgauge.trace import targets as watched
    from kernelgauge.trace.plan import CallPicks, TracePlan, parse_spans
    from kernelgauge.workers.devices import require_device_name
    from kernelgauge.workers.modules import import_as_on

    if not (words := context.meta[_WORDS]):
        raise UsageError("give the command after --, as in: kernelgauge trace -- python train.py")
    options = with_defaults(given)
    require_device_name(options.get("device"))
    find_gpu(gpu := options.get("gpu", DEFAULT_GPU))
    import_as_on(gpu)
    outputs.require_outputs((given.get("json"), outputs.TRACE))
    picks = CallPicks(parse_spans(calls), every, tuple(only or ()), tuple(skip or ()))
    pairs = watched.of_pairs(kernel or (), reference or ())
    declared, unnamed = watched.of_targets(targets) if targets else ([], [])
    watched.require_distinct(ops := (*declared, *pairs))
    plan = TracePlan(ops, picks, options.get("device"), gpu, bundles, options.get("memory_cap"))
    result = run.TraceResult(was_interrupted=True)
    with check.until_interrupted():
        result = run.trace(words, plan, unnamed)
    _show(result)
    if "json" in given:
        write_atomically(given["json"], json.dumps(result.to_json(), indent=2) + "\n")
    allowed = options.get("allow_unchecked", False)
    raise typer.Exit(ExitCode.worst([result.exit_code], allow_unchecked=allowed))
