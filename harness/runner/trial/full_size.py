"""A trial with real values at a workload's size, where the judge's runs fit a cap on memory."""

import contextlib
from dataclasses import dataclass, replace
from typing import Final

from kernelgauge.analyze.plan import DryRunPlan
from kernelgauge.analyze.size import WorkloadSize, size_of_inputs, with_reference
from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case
from kernelgauge.model.errors import (
    DeclarationError,
    Unsupported,
    is_out_of_memory,
    tells_of_no_memory,
)
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.runner.process import isolation, memory
from kernelgauge.runner.process.devices import card_bytes
from kernelgauge.runner.trial.judgement import Effort
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.run import run_trial
from kernelgauge.runner.trial.triage import triage

GIB: Final = 1 << 30
_CAP_ON_A_CPU: Final = 8 * GIB
_CAP_IN_THE_EMULATOR: Final = GIB  # here time runs out before memory does
_SHARE_OF_A_CARD: Final = 0.75  # the rest is for the other workers' small cases
# The judge's peak, in float64 copies of each element of the outputs, of the inputs, and of all
# that the reference holds at once.
_COPIES: Final = (24, 4, 3)
# A CPU's time is bounded along with its memory.
_FLOPS_PER_BYTE_OF_CAP: Final = 16
_MOST_OPERATORS: Final = 20_000
_PATIENCE_S: Final = 600.0
_LEAST_LIMIT: Final = GIB  # libraries that a first call loads need memory too


@dataclass(frozen=True)
class NotJudged:
    reason: str  # a clause


def _default_cap(platform: Platform, launches: bool) -> int:
    if platform.is_hardware:
        return int(_SHARE_OF_A_CARD * card_bytes())
    return _CAP_IN_THE_EMULATOR if launches else _CAP_ON_A_CPU


def _bytes_needed(size: WorkloadSize, case: Case) -> int:
    width = case.dtype.itemsize
    outputs = size.output_bytes // width or size.input_elements // 4
    counts = (outputs, size.input_elements, size.peak_bytes // width)
    return 8 * sum(copies * count for copies, count in zip(_COPIES, counts, strict=True))


def _need(op: Op, case: Case, platform: Platform, cap: int) -> int | NotJudged:
    plan = DryRunPlan(op, case.params, case.dtype, platform.gpu)
    if (size := size_of_inputs(plan)) is None:
        return cap  # it is tried, and stopped at the cap
    if _bytes_needed(size, case) <= cap:
        size = with_reference(plan, size, _MOST_OPERATORS)
    if (need := _bytes_needed(size, case)) > cap:
        return NotJudged(f"it takes more than the memory cap of {cap / GIB:.3g} GiB")
    too_slow = size.operators > _MOST_OPERATORS or size.flops > _FLOPS_PER_BYTE_OF_CAP * cap
    if too_slow and not platform.is_hardware:
        return NotJudged("its reference would take a CPU too long in float64")
    return need


def full_size_trial(
    op: Op, case: Case, platform: Platform, cap_gib: float | None, *, launches: bool
) -> Trial | NotJudged:
    """Call this inside `platform.host(op)`. Only an op's first step is run.

    `launches` says that the op launches Triton kernels.
    """
    cap = _default_cap(platform, launches) if cap_gib is None else int(cap_gib * GIB)
    op = replace(op, steps=1)
    if not cap:
        return NotJudged("the memory cap is 0")
    if isinstance(need := _need(op, case, platform, cap), NotJudged):
        return need
    is_large = need > _LEAST_LIMIT
    with memory.one_at_a_time(platform.device) if is_large else contextlib.nullcontext():
        if not platform.is_hardware and is_large and need > (free := memory.memory_budget()):
            return NotJudged(f"it takes more than the {free / GIB:.3g} GiB that the machine spares")
        with isolation.patience(_PATIENCE_S), memory.capped(cap + _LEAST_LIMIT, platform.device):
            trial = _attempt(op, case, platform, Effort.SURE)
            if isinstance(trial, NotJudged) or not trial.mismatches or not triage(op, trial).new:
                return trial
            # Tracing it to a line takes more memory, and must not lose the finding.
            traced = _attempt(op, case, platform, Effort.DIAGNOSED) if 2 * need <= cap else trial
            return traced if isinstance(traced, Trial) and triage(op, traced).new else trial


def _attempt(op: Op, case: Case, platform: Platform, effort: Effort) -> Trial | NotJudged:
    no_memory = NotJudged("the memory ran out")
    try:
        trial = run_trial(op, build_sample(op, case, platform.device), platform, effort=effort)
    except Exception as error:
        if is_out_of_memory(error):
            return no_memory
        if isinstance(error, DeclarationError | Unsupported):
            return NotJudged(str(error))
        raise
    if any(map(tells_of_no_memory, [trial.unchecked or "", *(f.message for f in trial.findings)])):
        return no_memory
    if trial.fatal and trial.findings[0].kind is Kind.HANG and not platform.is_hardware:
        return NotJudged(f"one call takes this CPU over {_PATIENCE_S:g} s")
    return NotJudged(trial.unchecked) if trial.unchecked else trial
