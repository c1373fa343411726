"""The state of a survey, and how it follows overflow and unknown values through a kernel.

Both are tracked as marks on a value's elements (see `Marked`). A value is unknown if it was loaded
from memory that has no data, and zero is used in its place. An int32 that wrapped is a fault only
once it reaches an address, a mask or a branch, and so is the result of a division by zero.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Final, cast

import numpy as np

from kernelgauge.engines.core.memory import Memory
from kernelgauge.engines.core.records import Grid
from kernelgauge.engines.core.traffic import is_huge
from kernelgauge.engines.ttir.dry.flops import count_flops, operand_bits
from kernelgauge.engines.ttir.dry.ledger import TrafficLedger
from kernelgauge.engines.ttir.flow import ACCESSES
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.kernel import Kernel
from kernelgauge.engines.ttir.machine import Frame, Machine, Routine, first_marked, place_of_use
from kernelgauge.engines.ttir.ops.integers import DIVISIONS, FIRST_UNSIGNED_PREDICATE
from kernelgauge.engines.ttir.steps import Step
from kernelgauge.engines.ttir.values import unmark, with_mark
from kernelgauge.model.findings import Kind, SourceLine

UNKNOWN: Final = 1
UNKNOWN_PRODUCT: Final = 2  # unknown and multiplied in int32, so it may have wrapped
WRAPPED: Final = 3  # WRAPPED + i means that the i-th op in `SurveyMachine.wraps` overflowed
BY_ZERO: Final = 1 << 32  # BY_ZERO + i means that the i-th in `SurveyMachine.divisions` met a zero

_WIDE: Final = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.shli": np.left_shift,
    "arith.trunci": np.positive,
}
# The operations that hashes and random number generators apply to a wrapped value. They read their
# operands as bits or as unsigned, so the wrap was intended and its mark is dropped.
_MODULAR: Final = frozenset(
    f"arith.{name}"
    for name in ("xori", "andi", "shrui", "remui", "divui", "extui", "uitofp", "sitofp")
) | {"tt.mulhiui", "tt.bitcast"}


def _is_modular(op: Operation) -> bool:
    if op.name == "arith.cmpi":
        return op.attributes["predicate"] >= FIRST_UNSIGNED_PREDICATE
    return op.name in _MODULAR and op.operands[0].type.element not in ("i1", "ptr")


class SurveyMachine(Machine):
    def __init__(
        self,
        kernel: Kernel,
        grid: Grid,
        memory: Memory,
        ids: np.ndarray,
        weights: np.ndarray,
        *,
        follows_data: bool,
        ends_only: bool = False,
    ) -> None:
        """`follows_data` says that some address, mask or branch depends on a load.

        With `ends_only`, a loop runs its first and last trip, and no traffic is counted.
        """
        super().__init__(kernel.name, grid, memory)
        self._flow = kernel.flow
        self.marking = True
        self.ids = ids
        # For each sampled program, how many real executions its current one represents.
        self.weights = weights.copy()
        self.loads, self.stores = TrafficLedger(ids), TrafficLedger(ids)
        self.passes: dict[Routine, float] = {}
        self.wraps: dict[Operation, int] = {}  # for each op, a result that overflowed
        self.divisions: list[Operation] = []  # that had a divisor of zero
        self._follows_data = follows_data
        self.guessed = False  # whether control flow or a mask was guessed
        self.trips_guessed = False  # whether it is unknown how often some loop runs
        self.estimated = False
        self.unchecked: dict[str, None] = {}
        self.ends_only = ends_only
        # These two are kept only with `ends_only`. `Reach` says what they are.
        self.largest_int32 = 0
        self.uniform_branches: set[tuple[SourceLine | None, bool]] = set()

    def weights_of(self, frame: Frame) -> np.ndarray:
        return self.weights[self.ids.searchsorted(frame.ids)]

    def enter(self, routine: Routine, frame: Frame) -> None:
        self.work += sum(len(segment.steps) + 1 for segment in routine.segments)
        self.passes[routine] = self.passes.get(routine, 0) + float(self.weights_of(frame).sum())

    def flops(self) -> tuple[int, int]:
        counts = [
            np.multiply(count_flops(routine), passes) for routine, passes in self.passes.items()
        ]
        total, products = np.sum(counts, axis=0)
        return round(total), round(products)

    def dot_bits(self) -> int | None:
        ran = (op for routine, passes in self.passes.items() if passes for op in routine.operations)
        return min(filter(None, map(operand_bits, ran)), default=None)

    def executions(self) -> dict[SourceLine, float]:
        """How often each line ran. A line that is inlined in several places gets their mean."""
        copies: dict[SourceLine, dict[tuple[SourceLine, ...], float]] = defaultdict(dict)
        for routine, passes in self.passes.items():
            for op in routine.operations:
                if op.source is not None:
                    own = copies[op.source]
                    own[op.callers] = max(passes, own.get(op.callers, 0))
        return {line: fmean(own.values()) for line, own in copies.items()}

    def apply(self, step: Step, slots: list[Any]) -> None:
        op, operands = step.op, [slots[at] for at in step.reads]
        super().apply(step, slots)
        value, mark = unmark(slots[step.writes[0]])
        if op.name in _WIDE and op.results[0].type.element == "i32":
            if mark is not None and op.name in ("arith.muli", "arith.shli"):
                mark = np.where(mark == UNKNOWN, UNKNOWN_PRODUCT, mark)
            wide = _WIDE[op.name](*(unmark(x)[0] for x in operands), dtype=np.int64)
            slots[step.writes[0]] = self.narrowed(op, wide, value, mark)
        elif mark is not None and _is_modular(op):
            doubts = [
                np.minimum(m, UNKNOWN) * (m < WRAPPED)
                for _, m in map(unmark, operands)
                if m is not None
            ]
            doubt = np.where(mark >= BY_ZERO, mark, np.maximum(doubts[0], doubts[-1]))
            slots[step.writes[0]] = with_mark(value, doubt)
        if op.name in DIVISIONS:
            slots[step.writes[0]] = self._divided(op, slots[step.writes[0]], unmark(operands[1])[0])

    def _divided(self, op: Operation, result: Any, divisor: np.ndarray) -> Any:
        """`result`, marked where the divisor is zero.

        A loaded zero may be out of date, since the launches that would have written it did not run.
        So in a kernel that follows data, such a result is merely unknown.
        """
        if divisor.all():
            return result
        if op not in self.divisions:
            self.divisions.append(op)
        code = UNKNOWN if self._follows_data else BY_ZERO + self.divisions.index(op)
        value, mark = unmark(result)
        marks = np.where(divisor == 0, code, 0)
        return with_mark(value, marks if mark is None else np.where(mark != 0, mark, marks))

    def narrowed(
        self, op: Operation, wide: np.ndarray, value: np.ndarray, mark: np.ndarray | None
    ) -> Any:
        """`value`, marked where it is not the `wide` one that it should be."""
        wrapped = wide != value
        if mark is not None:
            wrapped = wrapped & (mark == 0)
        if np.count_nonzero(wrapped):
            self.wraps.setdefault(op, int(np.broadcast_to(wide, wrapped.shape)[wrapped][0]))
            code = WRAPPED + list(self.wraps).index(op)
            mark = np.where(wrapped, code, 0 if mark is None else mark)
        elif self.ends_only:
            self.largest_int32 = max(self.largest_int32, int(value.max()))
        return with_mark(value, mark)

    @property
    def has_huge_tensor(self) -> bool:
        return any(map(is_huge, self.memory.regions))

    def give_up_on(self, op: Operation, what: str) -> None:
        """Record that part of the kernel was not followed.

        It is reported as unchecked only if some tensor is large enough for an int32 offset to
        overflow.
        """
        self.estimated = True
        if self.has_huge_tensor:
            sentence = f"{op.source}: int32 overflow in {self.name} is not ruled out, since {what}"
            self.unchecked[sentence] = None

    def require_no_wrap(
        self, mark: np.ndarray, frame: Frame, op: Operation, use: str, argument: str = ""
    ) -> None:
        # After a guessed branch or mask, the real launch may never get here. If all tensors are
        # small, a correct kernel cannot, so the wrap is not reported.
        if mark.max() < WRAPPED or (self.guessed and not self.has_huge_tensor):
            return
        place, code = first_marked(mark * (mark >= WRAPPED), frame)
        if code >= BY_ZERO:
            division = self.divisions[code - BY_ZERO]
            raise self.division_fault(division, place, use + place_of_use(op, division))
        origin, example = list(self.wraps.items())[code - WRAPPED]
        where = place_of_use(op, origin)
        what = (
            f"overflows int32 (with results such as {example:,}), and the wrapped value reaches "
            f"{use}{where}. Convert to tl.int64 before this arithmetic"
        )
        raise self.fault(Kind.OVERFLOW, origin, place, what, argument, example)

    def distrust(self, mark: np.ndarray, frame: Frame, op: Operation, use: str) -> None:
        self.require_no_wrap(mark, frame, op, use)
        self.guessed = self.estimated = True

    def partition(self, condition: Any, frame: Frame, op: Operation) -> bool | Sequence[np.ndarray]:
        """Guess an unknown condition: leave a loop, or take the branch with more accesses."""
        value, mark = unmark(condition)
        if mark is not None:
            self.distrust(mark, frame, op, "a branch")
            holding, failing = (self._accesses(way) for way in self._flow.ways(op))
            guess = op.name != "scf.while" and holding >= failing
            self.trips_guessed |= op.name == "scf.while"
            if failing if guess else holding:
                self.give_up_on(op, "the way taken here depends on data")
            value = np.where(mark != 0, guess, value)
        elif self.ends_only and value.size == 1:
            self.uniform_branches.add((op.source, bool(value.item())))
        return super().partition(value, frame, op)

    def _accesses(self, ops: list[Operation]) -> int:
        nested = (inner for op in ops for inner in self._flow.inside(op))
        return sum(op.name in ACCESSES or op.name == "tt.call" for op in (*ops, *nested))


def machine_of(frame: Frame) -> SurveyMachine:
    return cast(SurveyMachine, frame.machine)
