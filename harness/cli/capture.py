"""`kernelgauge capture`."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from kernelgauge.cli import check, common
from kernelgauge.cli.common import console
from kernelgauge.cli.options import Options, takes, with_defaults
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu
from kernelgauge.workers.command import WHERE_IT_RUNS

if TYPE_CHECKING:
    from kernelgauge.tools.capture.draft import Draft
    from kernelgauge.tools.capture.jobs import CaptureJob
    from kernelgauge.tools.capture.seen import SeenLaunch

_TRIAL_CASES: Final = 20  # cases of each dtype


def _list_launchers(launches: Sequence[SeenLaunch]) -> None:
    kernels: dict[str, dict[str, None]] = defaultdict(dict)
    for launch in launches:
        for caller in reversed(launch.callers):
            kernels[caller][launch.kernel] = None
    if not kernels:
        raise UsageError(f"no function of the command launched a kernel. {WHERE_IT_RUNS}")
    console.print("\nThese functions launched kernels, each before those that it calls:")
    width = max(map(len, kernels))
    for caller, names in kernels.items():
        console.print(f"  {caller:<{width}}  {', '.join(names)}")
    console.print("Name one with --kernel, and give --reference and --out.")


def _make_draft(job: CaptureJob) -> Draft:
    from kernelgauge.tools.capture.draft import Draft
    from kernelgauge.tools.capture.jobs import write_draft
    from kernelgauge.workers import pool
    from kernelgauge.workers.isolation import Lost

    sent: list[Any] = []
    outcome = pool.run_one(write_draft, job, on_progress=lambda _, message: sent.append(message))
    if not isinstance(outcome, Lost):
        return outcome
    if not (untried := [message for message in sent if isinstance(message, Draft)]):
        raise UsageError(outcome.message)
    untried[0].edits.append(f"it could not be fitted to the op: {outcome.message}")
    return untried[0]


def _show_and_check(draft: Draft, out: Path, options: Options) -> ExitCode:
    from kernelgauge.check.wording import shorten
    from kernelgauge.reports.store.files import is_stream

    marked = {name.rstrip("="): " ".join(said) for name, said in draft.remarks.items()}
    marked |= {param.name: param.remark for param in draft.params.values() if param.remark}
    heading = f"Wrote {out}. These are marked in it:" if marked else f"Wrote {out}."
    console.print(f"\n{heading}", style="bold")
    for about, sentence in marked.items():
        console.print(shorten(f"  {about}: {sentence}"))
    for edit in draft.edits:
        console.print(shorten(f"To edit: {edit}"), style="yellow")
    if draft.edits or is_stream(out):
        return ExitCode.UNCHECKED
    console.print(f"\nTrying it on {_TRIAL_CASES} cases of each dtype:")
    trial = {"targets": [str(out.absolute())], "examples": _TRIAL_CASES, "dtype": None}
    _, code = check.run_checks(*check.prepare(options | trial))
    advice = {
        ExitCode.OK: "Read it, then run the whole search",
        ExitCode.FAILED: "Either the kernel is wrong there, or it need not take that case: then "
        "narrow the param, the range or the layout that allows it. To check again",
    }
    advice_here = advice.get(code, "Edit it as the message says, then run")
    console.print(f"{advice_here}: kernelgauge check {shlex.quote(str(out))}")
    # capture has done its job even if the kernel fails, and has not if the draft is faulty.
    by_code = {ExitCode.FAILED: ExitCode.OK, ExitCode.ERROR: ExitCode.UNCHECKED}
    return by_code.get(code, code)


@takes("device", "gpu")
def command(
    words: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Tests, a script, or any command.")
    ],
    kernel: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="The function to record. None: list the choices."),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Its reference, in plain PyTorch.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Where to write the declaration.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE.py if it exists.")] = False,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Use the calls even if the command fails.")
    ] = False,
    *,
    given: Options,
) -> None:
    """Run a command, record its calls of a kernel's function, and write a declaration."""
    from kernelgauge.reports.store.files import is_stream, write_atomically
    from kernelgauge.tools.capture.command import record
    from kernelgauge.tools.capture.destination import Destination
    from kernelgauge.tools.capture.jobs import CaptureJob, resolve
    from kernelgauge.tools.capture.sources import named_in
    from kernelgauge.workers import pool
    from kernelgauge.workers.command.functions import Named
    from kernelgauge.workers.isolation import Lost
    from kernelgauge.workers.modules import import_as_on

    if len({kernel is None, reference is None, out is None}) > 1:
        raise UsageError("give --kernel, --reference and --out together, or none to list functions")
    texts = {"--kernel": kernel, "--reference": reference}
    named = [None if text is None else Named.parse(text, option) for option, text in texts.items()]
    common.require_writable(out)
    if out and not is_stream(out):
        if out.suffix != ".py":
            raise UsageError(f"--out must end in .py, not {out}")
        imported = [function.module.partition(".")[0] for function in named if function]
        if out.stem in imported and not out.with_name("__init__.py").exists():
            advice = f"name it {out.stem}_ops.py, say"
            raise UsageError(f"{out} would hide the module {out.stem}, which it imports: {advice}")
    destination = Destination(out, force=force) if out else None
    options = with_defaults(given)
    find_gpu(card := options.get("gpu", DEFAULT_GPU))
    import_as_on(card)
    job = CaptureJob(named[0], named[1], options.get("device"), card, command=shlex.join(words))
    if isinstance(resolved := pool.run_one(resolve, job), Lost):
        raise UsageError(resolved.message)
    aliases, where, sources = resolved
    if destination:
        destination.refuse_if_among(sources | named_in(words))
    recorded, sources = record(words, aliases, card if where == "cpu" else None, keep_going)
    if destination is None:
        return _list_launchers(recorded)
    # A call that could not be recorded is a string, which says why.
    if not (calls := [call for call in recorded if not isinstance(call, str)]):
        if recorded:
            raise UsageError(f"the calls of {kernel} could not be recorded: {recorded[0]}")
        hint = "Without --kernel, capture lists the functions that it does call."
        raise UsageError(f"the command made no call of {kernel}. {WHERE_IT_RUNS} {hint}")
    draft = _make_draft(replace(job, calls=calls, device=where))
    out = destination.path
    if obstacle := destination.obstacle(sources):
        out = destination.beside()
        said = f"{destination.path} {obstacle}, and is left as it is."
        console.print(f"\n{said} The declaration goes to {out}.", style="yellow")
    write_atomically(out, draft.text())
    raise typer.Exit(_show_and_check(draft, out, options))
