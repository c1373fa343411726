"""Read ops' declarations in a worker, so that the main process never imports the user's code."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from kernelgauge.bench.findings import note_findings
from kernelgauge.bench.plan import INFO, BenchSettings, Cell, Emit, cells_of
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op, OpRef
from kernelgauge.reports.store.schema import Note
from kernelgauge.workers import pool
from kernelgauge.workers.devices import hide_cards
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.modules import load

NOT_MEASURED: Final = "not_measured"
SKIPPED: Final = "skipped"


def plan_op(ref: OpRef, op: Op, settings: BenchSettings) -> tuple[list[Cell], Note | None]:
    """The cells to measure, or a note that says why there are none."""
    if op.devices is not None and settings.device not in op.devices:
        kind, message = SKIPPED, f"skipped: it is declared for {', '.join(op.devices)} only"
    elif settings.gpu and op.gpus and settings.gpu not in op.gpus:
        kind, message = SKIPPED, f"skipped: it is for {' or '.join(op.gpus)} only"
    elif not op.workloads:
        kind, message = NOT_MEASURED, "not measured: it declares no `workloads`"
    elif cells := cells_of(ref, op, settings):
        return cells, None
    else:
        kind, message = NOT_MEASURED, "not measured: the filters leave none of its workloads"
    return [], Note(level=INFO, message=message, kind=kind, op=ref.label)


def _plan(refs: Sequence[OpRef], settings: BenchSettings) -> tuple[list[Cell], list[Note]]:
    cells: list[Cell] = []
    notes: list[Note] = []
    for ref in refs:
        found, reason = plan_op(ref, load(ref), settings)
        cells += found
        if reason:
            notes.append(reason)
    return cells, notes


def _triaged(cell: Cell, finding: Finding) -> list[Note]:
    notes: list[Note] = []
    note_findings(load(cell.ref), cell, [finding], notes.append)
    return notes


def _serve(job: tuple[str, Callable[..., Any], tuple[Any, ...]], _: Emit) -> Any:
    device, function, arguments = job
    if device != "cuda":
        hide_cards()
    return function(*arguments)


def _in_a_worker(device: str, function: Callable[..., Any], *arguments: Any) -> Any:
    answer = pool.run_one(_serve, (device, function, arguments))
    if isinstance(answer, Lost):
        raise UsageError(answer.message)
    return answer


def plan(refs: Sequence[OpRef], settings: BenchSettings) -> tuple[list[Cell], list[Note]]:
    """The cells to measure, and a note for each op that has none."""
    return _in_a_worker(settings.device, _plan, refs, settings)


def notes_of_loss(cell: Cell, lost: Lost, settings: BenchSettings) -> list[Note]:
    """The notes for a worker that crashed or hung in a kernel. A `kg.known` may cover that."""
    return _in_a_worker(settings.device, _triaged, cell, lost.finding)
