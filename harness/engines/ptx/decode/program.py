"""A decoded kernel, in the form that the native machine takes."""

import bisect
from dataclasses import dataclass
from typing import Final

import numpy as np

from kernelgauge.engines.ptx.decode.flow import RegisterFlow, deciding_steps, mark_signals
from kernelgauge.engines.ptx.decode.functions import decode_kernel
from kernelgauge.engines.ptx.decode.origins import follow_origins
from kernelgauge.engines.ptx.decode.scope import parameter_offsets
from kernelgauge.engines.ptx.decode.steps import ArrayFacts, DecodedStep, KernelDraft
from kernelgauge.engines.ptx.library import handler_numbers
from kernelgauge.engines.ptx.records import (
    CONSTANT,
    INSTRUCTION,
    MOST_OPERANDS,
    NO_SHADOW,
    InstructionFlag,
)
from kernelgauge.engines.ptx.syntax import ParsedModule, PtxFunction, Statement
from kernelgauge.engines.ptx.variables import ModuleVariables
from kernelgauge.model.findings import SourceLine

# Of the machine's own handlers, these have no effect beyond their results.
_PURE_HANDLERS: Final = frozenset(
    f"machine.{name}"
    for name in (
        *("move", "address", "pack", "unpack", "extend", "sign_of", "negate", "special"),
        *("add_origins", "select_origin", "find_origin", "mark_zero_divisors"),
    )
)
_ONLY_SETS_RESULTS: Final = int(InstructionFlag.ONLY_SETS_RESULTS)
_STARTS_STATEMENT: Final = int(InstructionFlag.STARTS_STATEMENT)
_WHOLE_WARP: Final = int(InstructionFlag.WHOLE_WARP)


@dataclass(frozen=True, eq=False)
class PtxProgram:
    steps: tuple[DecodedStep, ...]  # the body, and then the prologue
    instructions: np.ndarray  # one for each step
    prologue_start: int
    word_count: int
    constants: np.ndarray
    float_constants: tuple[tuple[int, int, int], ...]  # as in `KernelDraft`
    arrays: tuple[ArrayFacts, ...]
    comparisons: np.ndarray  # a row for each pair of registers that a branch compares
    call_lines: frozenset[SourceLine]
    written_parameters: frozenset[int]  # their positions

    @property
    def sources(self) -> list[SourceLine | None]:
        return [step.source for step in self.steps]

    @property
    def statements(self) -> list[Statement | None]:
        return [step.statement for step in self.steps]


def _record_of(step: DecodedStep, handlers: dict[str, int]) -> tuple[object, ...]:
    operands, wide, predicates = [0] * MOST_OPERANDS, 0, 0
    for at, (word, bits) in enumerate((*step.results, *step.sources)):
        operands[at] = word
        if bits == 64:
            wide |= 1 << at
        elif bits == 1:
            predicates |= 1 << at
    flags, immediate = step.flags, step.immediate
    is_pure = step.handler in _PURE_HANDLERS or not step.handler.startswith("machine.")
    if is_pure and not flags & _WHOLE_WARP:
        flags |= _ONLY_SETS_RESULTS
    if step.target is not None:
        assert step.target.step is not None
        immediate = step.target.step.index
    immediate = (immediate + (1 << 63)) % (1 << 64) - (1 << 63)
    head = (handlers[step.handler], step.index, step.guard, flags, step.mode, wide, predicates)
    return (*head, len(step.results), len(step.sources), immediate, operands)


def _constants_of(draft: KernelDraft) -> np.ndarray:
    constants = np.zeros(len(draft.constants), CONSTANT)
    constants["word"], constants["bits"] = np.array(draft.constants, np.uint32).T
    constants["shadows"] = np.array(NO_SHADOW, np.uint64).view(np.float64)
    return constants


def _comparisons_of(deciding: set[DecodedStep]) -> np.ndarray:
    pairs = set()
    for step in deciding:
        if step.statement is not None and step.statement.opcode == "setp" and step.sources[1:]:
            left, right = step.sources[:2]
            pairs.add((left.word, right.word, left.bits == 64))
    return np.array(sorted(pairs), np.uint32)


def program_of(
    function: PtxFunction, module: ParsedModule, variables: ModuleVariables
) -> PtxProgram:
    draft = decode_kernel(function, module, variables)
    flow = RegisterFlow([*draft.prologue, *draft.steps])
    constants = dict(draft.constants)
    deciding = deciding_steps(flow, constants)
    mark_signals(flow, deciding, constants)
    written = follow_origins(draft, flow)
    *offsets, _ = parameter_offsets(function.parameters)
    stored_through = offsets if written is None else written
    positions = {bisect.bisect_right(offsets, offset) - 1 for offset in stored_through}
    steps, handlers = (*draft.steps, *draft.prologue), handler_numbers()
    for index, step in enumerate(steps):
        step.index = index
        if index == 0 or step.statement is not steps[index - 1].statement:
            step.flags |= _STARTS_STATEMENT
    return PtxProgram(
        steps=steps,
        instructions=np.array([_record_of(step, handlers) for step in steps], INSTRUCTION),
        prologue_start=len(draft.steps),
        word_count=draft.word_count,
        constants=_constants_of(draft),
        float_constants=tuple(draft.float_constants),
        arrays=tuple(draft.arrays),
        comparisons=_comparisons_of(deciding),
        call_lines=frozenset(draft.call_lines),
        written_parameters=frozenset(positions),
    )
