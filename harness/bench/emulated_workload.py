"""On a machine with a GPU, judge a workload in the emulator too, in a worker that sees no GPU.

A race, a stray access or a small error of logic may show only at a workload's sizes, and only to
the emulator. `bench` finds those on a machine with no card, so it must not time them on one with.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.bench.plan import Cell, Emit
from kernelgauge.bench.spot_check import at_workload
from kernelgauge.generate.build import build_sample
from kernelgauge.model import pauses
from kernelgauge.model.case import Case
from kernelgauge.model.findings import SHOWN_BY_ANY_GPU, Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.on_the_host import watched
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import device_lock, modules, pool
from kernelgauge.workers.isolation import Lost

# The card has just run this workload, and would have shown a real finding of these kinds.
_OVERRULED: Final = SHOWN_BY_ANY_GPU | {Kind.HANG}
_MOST_GIB: Final = 1.0  # the emulator's own cap, since the card's would take it hours


@dataclass(frozen=True)
class _Question:
    cell: Cell
    gpu: str
    cap_gib: float
    launches: bool
    products: int


def _judge(question: _Question, _: Emit) -> tuple[list[Finding], Case | None] | None:
    """The new findings and their case, with only those params that a slice has changed.

    None if the workload could not be judged.
    """
    modules.import_as_on(question.gpu)
    op, launches = modules.load(question.cell.ref), question.launches
    ledger = Ledger(op, allows_dry_run=launches, products=question.products)
    if launches:
        ledger.engines.add(bridge.EngineKind.EMULATOR)
    platform = Platform(torch.device("cpu"), question.gpu)
    spot = at_workload(op, ledger, question.cell, platform, question.cap_gib)
    if spot.failing is None:
        return None if spot.unchecked else ([], None)
    whole = question.cell.case(op).params
    changed: dict[str, Any] = {
        name: value for name, value in spot.failing.params.items() if value is not whole[name]
    }
    return spot.findings, replace(spot.failing, params=changed)


def emulators_findings(
    op: Op, on_card: Ledger, cell: Cell, platform: Platform, cap_gib: float | None
) -> list[Finding] | None:
    """Emulate a workload in which the card found nothing. Return None if that is not possible."""
    if op.devices is not None and "cpu" not in op.devices:
        return None
    cap = min(cap_gib or _MOST_GIB, _MOST_GIB)
    question = _Question(cell, platform.gpu, cap, bool(on_card.engines), on_card.products)
    with pauses.own_work(math.inf):  # The worker has a timeout of its own.
        answer = pool.run_one(_judge, question, cards_of=lambda question: 0)
    if answer is None or isinstance(answer, Lost):
        return None
    findings, case = answer
    if case is None:
        return []
    if any(finding.kind in _OVERRULED for finding in findings):
        return None
    # Native code may silently do nothing without a GPU, which would explain the findings.
    case = replace(case, params={**cell.case(op).params, **case.params})
    with device_lock.shared(platform.device):
        writers = watched(op, [build_sample(op, case, platform.device)], platform)
    return None if writers.met_native_code else findings
