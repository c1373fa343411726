"""Run the command, and gather what its processes have written down."""

import contextlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.trace.journal import OpCounts, Remark, Watching, WrongCall, is_stopped
from kernelgauge.trace.plan import CallPicks, TracedOp, TracePlan
from kernelgauge.trace.startup import start
from kernelgauge.workers.command import WHERE_IT_RUNS
from kernelgauge.workers.command.records import kept_in
from kernelgauge.workers.command.running import failure_sentence, run_hooked
from kernelgauge.workers.scratch import scratch_folder

FORMAT: Final = "kernelgauge-trace"
VERSION: Final = 1


@dataclass
class TraceResult:
    calls: dict[str, int] = field(default_factory=dict)  # by op, over all processes
    judged: dict[str, int] = field(default_factory=dict)
    findings: list[WrongCall] = field(default_factory=list)  # the earliest first
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str = ""  # a mistake in the options, or the command's own failure
    was_interrupted: bool = False

    @property
    def exit_code(self) -> ExitCode:
        if self.was_interrupted:
            return ExitCode.INTERRUPTED
        if self.error:
            return ExitCode.ERROR
        if self.findings:
            return ExitCode.FAILED
        return ExitCode.UNCHECKED if self.unchecked else ExitCode.OK

    def to_json(self) -> dict[str, Any]:
        """It has paths and no tensor's values, so it may go into a report."""
        return {
            "format": FORMAT,
            "version": VERSION,
            "calls": sum(self.judged.values()),
            "findings": [_finding_json(wrong) for wrong in self.findings],
            "ops": [
                {"name": op, "calls": calls, "judged": self.judged[op]}
                for op, calls in self.calls.items()
            ],
            "unchecked": self.unchecked,
            "notes": self.notes,
            "error": self.error or None,
            "interrupted": self.was_interrupted,
        }


def _finding_json(wrong: WrongCall) -> dict[str, Any]:
    finding = wrong.failure.finding
    return {
        "op": wrong.op,
        "call": wrong.call,
        "kind": str(finding.kind),
        "message": finding.message,
        "source": str(finding.source) if finding.source else None,
        "bundle": wrong.failure.bundle,
        "backward": wrong.is_backward,
        "module": wrong.site.module or None,
        "stack": list(wrong.site.stack),
        "rank": wrong.rank,
    }


def trace(command: Sequence[str], plan: TracePlan, unnamed: Sequence[str] = ()) -> TraceResult:
    """`unnamed` are the ops that were asked for and cannot be watched."""
    result, code, watched = TraceResult(), 0, set[str]()
    if unnamed and not plan.ops:
        raise UsageError(_cannot_be_watched(unnamed[0]))
    with scratch_folder() as folder:
        try:
            code = run_hooked(command, folder, start, [plan], lambda: is_stopped(folder))
        except KeyboardInterrupt:
            result.was_interrupted = True
        for record in kept_in(folder):
            if isinstance(record, Watching):
                watched.add(record.op)
            else:
                _add(result, record)
    result.findings.sort(key=lambda wrong: wrong.found_at)
    if result.findings or result.error or result.was_interrupted:
        return result
    if code and result.unchecked:  # What could not be emulated has probably ended it.
        result.unchecked.append(failure_sentence(command, code))
    elif code:
        result.error = failure_sentence(command, code)
    else:
        _add_what_was_missed(result, plan, watched)
    result.unchecked += map(_cannot_be_watched, unnamed)
    return result


def _cannot_be_watched(op: str) -> str:
    return (
        f"{op} cannot be watched: its `kernel` is no function that the command could call by a "
        "name. Declare it with the function that your program calls"
    )


def _add(result: TraceResult, record: object) -> None:
    if isinstance(record, OpCounts):
        calls, judged = record.read()
        result.calls[record.op] = result.calls.get(record.op, 0) + calls
        result.judged[record.op] = result.judged.get(record.op, 0) + judged
    elif isinstance(record, WrongCall):
        result.findings.append(record)
    elif isinstance(record, Remark):
        sentences = result.unchecked if record.is_unchecked else result.notes
        if record.sentence not in sentences:
            sentences.append(record.sentence)
    else:
        result.error = str(record)


def _exists(module: str) -> bool:
    """Whether the module may be found from here. This imports nothing."""
    package = module.partition(".")[0]
    with contextlib.suppress(ValueError):
        if importlib.util.find_spec(package):
            return True
    return package == "__main__" or Path(package).is_dir() or Path(f"{package}.py").is_file()


def _why_never_called(op: TracedOp, watched: set[str]) -> str:
    if op.name in watched:
        return f"the command made no call of {op.kernel}"
    if op.declaration is not None:
        return (
            f"the command never loaded {op.kernel}, the `kernel` of {op.name}. Declare it with the "
            "function that your program calls"
        )
    return f"the command loaded no {op.kernel}. Check that name. {WHERE_IT_RUNS}"


def _add_what_was_missed(result: TraceResult, plan: TracePlan, watched: set[str]) -> None:
    """A target may declare more ops than a run uses, but a pair was asked for by name."""
    is_any_judged = any(result.judged.values())
    for op in plan.ops:
        if op.name in result.calls or not plan.picks.includes_op(op.name):
            continue
        if op.declaration is None and op.name not in watched and not _exists(op.kernel.module):
            result.error = f"--kernel: there is no module named {op.kernel.module}"
        elif not any(sentence.startswith(f"{op.name} ") for sentence in result.unchecked):
            is_spare = op.declaration is not None and is_any_judged
            (result.notes if is_spare else result.unchecked).append(_why_never_called(op, watched))
    if is_any_judged or result.unchecked or result.error:
        return
    if (result.calls or plan.ops) and plan.picks != CallPicks():
        result.unchecked.append("--calls, --every, --only and --skip left no call to judge")
    elif result.calls:
        result.unchecked.append("every call raised, so none was judged")
    else:
        result.unchecked.append(f"the command launched no kernel. {WHERE_IT_RUNS}")
