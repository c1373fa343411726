"""Follow NaN and infinity through a launch, from the operation that makes one to its store.

Each element that is not finite carries a mark (see `Marked`), and loses it once it is finite again.
So a sigmoid whose `exp` overflows is never blamed, and neither is a lane that a mask discards.
"""

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from kernelgauge.engines.core.memory import Memory
from kernelgauge.engines.core.records import Argument, Grid, LaunchOptions, Resolver
from kernelgauge.engines.ttir.dtypes import FLOATS
from kernelgauge.engines.ttir.flow import WRITES
from kernelgauge.engines.ttir.ir import Operation, Value
from kernelgauge.engines.ttir.kernel import Kernel
from kernelgauge.engines.ttir.launcher import BATCH_ELEMENTS, take_turns
from kernelgauge.engines.ttir.machine import Frame, Machine, Waiting, finish, first_marked
from kernelgauge.engines.ttir.marks import apply_marked
from kernelgauge.engines.ttir.steps import Step
from kernelgauge.engines.ttir.values import unmark, with_mark
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind

# Where marks meet, the largest stays. Those of the operations lie between these two, and the
# operation that came first has the largest.
_MASK: Final = 1  # a constant or a loaded -inf
_GIVEN: Final = 1 << 32  # a constant or a loaded NaN or +inf
_MOST_WORK: Final = 5_000_000  # steps: about a minute
_SUMS: Final = ("arith.addf", "arith.subf", "math.fma")
_FLOAT_TYPES: Final = frozenset(FLOATS.values())


def _is_float(value: Value) -> bool:
    return value.type.element in FLOATS and not value.type.pointee


def _left_to_masks(
    total: np.ndarray, mark: np.ndarray, term_marks: Sequence[np.ndarray | None]
) -> np.ndarray:
    """A sum with a mask is infinite whatever its other terms are, as in `-inf + log(0)`."""
    for term in term_marks:
        if term is not None:
            mark = np.where((term == _MASK) & np.isinf(total), _MASK, mark)
    return mark


class _NonFiniteMachine(Machine):
    def __init__(self, name: str, grid: Grid, memory: Memory, options: LaunchOptions) -> None:
        super().__init__(name, grid, memory, options)
        self.marking = True
        self.origins: dict[tuple[Operation, str, bool], int] = {}  # the key is that of `_code`
        self.met_given = False  # a NaN or +inf that the launch did not make was an operand
        self.passes_on = False  # a value that is not finite, and that it did not make, was stored
        self.from_mask: KernelFault | None = None  # the first NaN that came of a -inf

    def _code(self, op: Operation, made: str, is_from_mask: bool = False) -> int:
        return self.origins.setdefault((op, made, is_from_mask), _GIVEN - 1 - len(self.origins))

    def apply(self, step: Step, slots: list[Any]) -> None:
        op = step.op
        for at in step.reads:
            slots[at] = self._with_given_marks(slots[at])
        operand_marks = [unmark(slots[at])[1] for at in step.reads]
        apply_marked(step, slots)
        moves_bits = op.name.endswith(".bitcast")
        for result, at in zip(op.results, step.writes, strict=True):
            value, mark = unmark(slots[at])
            if op.name in _SUMS and mark is not None:
                mark = _left_to_masks(value, mark, operand_marks)
            if _is_float(result):
                slots[at] = self._result(op, value, mark, may_make=not moves_bits)
            elif not moves_bits and any(map(_is_float, op.operands)):  # such as a comparison
                slots[at] = value

    def _with_given_marks(self, operand: Any) -> Any:
        value, mark = unmark(operand)
        if getattr(value, "dtype", None) not in _FLOAT_TYPES:
            return operand
        given = ~np.isfinite(value) if mark is None else ~np.isfinite(value) & (mark == 0)
        if not given.any():
            return operand
        codes = np.where(given, np.where(value < 0, _MASK, _GIVEN), 0 if mark is None else mark)
        self.met_given |= bool((codes == _GIVEN).any())
        return with_mark(value, codes)

    def _result(
        self, op: Operation, value: np.ndarray, mark: np.ndarray | None, *, may_make: bool
    ) -> Any:
        lost = ~np.isfinite(value)
        if not lost.any():
            return value
        mark = np.where(lost, 0 if mark is None else mark, 0)
        if may_make:
            is_nan = np.isnan(value)
            mark = np.where(is_nan & (mark == _MASK), self._code(op, "NaN", True), mark)
            mark = np.where(is_nan & (mark == 0), self._code(op, "NaN"), mark)
            mark = np.where(lost & (mark == 0), self._code(op, "infinity"), mark)
        return with_mark(value, mark)

    def trusted(
        self, value: Any, frame: Frame, op: Operation, use: str, mask: np.ndarray | None = None
    ) -> Any:
        """Every value that is written to memory comes through here."""
        value, mark = unmark(self._with_given_marks(value))
        if mark is not None and op.name in WRITES and getattr(value, "dtype", 0) in _FLOAT_TYPES:
            self._stored(mark if mask is None else mark * mask, frame, op)
        return value

    def _stored(self, mark: np.ndarray, frame: Frame, store: Operation) -> None:
        self.passes_on |= bool(((mark == _MASK) | (mark == _GIVEN)).any())
        for (origin, made, is_from_mask), code in self.origins.items():
            if not (found := mark == code).any():
                continue
            cause = "-inf, as in -inf - (-inf) or 0 * -inf" if is_from_mask else "finite values"
            type_name = FLOATS[next(filter(_is_float, origin.results)).type.element].name
            what = (
                f"makes {made} out of {cause}, in {type_name}, and that "
                f"reaches the store at {store.source}"
            )
            fault = self.fault(Kind.NON_FINITE, origin, first_marked(found, frame)[0], what)
            if not is_from_mask:
                raise fault
            self.from_mask = self.from_mask or fault


def follow_non_finite(
    kernel: Kernel,
    grid: Grid,
    args: Sequence[Argument],
    resolve: Resolver,
    options: LaunchOptions,
    near: float,
) -> bool:
    """See `Engine.follow_non_finite`."""
    machine = _NonFiniteMachine(kernel.name, kernel.check_grid(grid), Memory(resolve), options)
    programs, is_complete = math.prod(machine.grid), True
    try:
        with np.errstate(all="ignore"):
            arguments = kernel.bind(args, machine.memory, shared=False)
            plan = kernel.plan(machine.memory)

            def start(ids: np.ndarray) -> Waiting:
                return plan.body(Frame(machine, plan.slots.copy(), ids), arguments)

            if kernel.flow.signals:
                take_turns(machine, start, programs)
            else:
                size = max(1, BATCH_ELEMENTS // plan.widest)
                for first in sorted(range(0, programs, size), key=lambda at: abs(at - near)):
                    if machine.work > _MOST_WORK:
                        is_complete = False
                        break
                    finish(start(np.arange(first, min(first + size, programs))))
    finally:
        machine.memory.release()
    # Beside a NaN or a +inf, a -inf is no mask: it is left from the same earlier overflow.
    if machine.from_mask and not machine.met_given:
        raise machine.from_mask
    if not is_complete:
        raise Unsupported("the launch is too large to emulate to its end")
    return machine.passes_on
