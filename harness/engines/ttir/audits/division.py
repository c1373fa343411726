"""An integer division or remainder by zero, whose result PTX leaves unspecified.

The division itself is no fault: a masked load leaves a divisor of zero in every lane of padding.
Its results are marked, and are a fault once they are used.
"""

import numpy as np

from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import DIVISION_MARK, Effect, Frame
from kernelgauge.engines.ttir.ops.integers import DIVISIONS
from kernelgauge.engines.ttir.ops.reductions import WITH_COMBINER
from kernelgauge.engines.ttir.planner import Planner
from kernelgauge.engines.ttir.values import unmark, with_mark


def may_divide_by_zero(op: Operation) -> bool:
    if op.name not in DIVISIONS:
        return False
    divisor = op.operands[1].op
    if divisor is None or divisor.name != "arith.constant":
        return True
    literal = divisor.attributes["value"]
    return not isinstance(literal, int) or literal == 0


def audit(op: Operation, planner: Planner) -> Effect:
    flow = planner.flow
    if any(op in flow.inside(outer) for outer in flow.operations if outer.name in WITH_COMBINER):
        return lambda frame: None  # a combiner's results carry no marks
    source, result = planner.slots_of([op.operands[1], op.results[0]])

    def check(frame: Frame) -> None:
        divisor, _ = unmark(frame.slots[source])
        if np.count_nonzero(divisor) == divisor.size or not frame.machine.options.audits:
            return
        value, mark = unmark(frame.slots[result])
        code = (divisor == 0) * frame.machine.mark_code(op, DIVISION_MARK)
        frame.slots[result] = with_mark(
            value, code if mark is None else np.where(mark != 0, mark, code)
        )

    return check
