"""Find a kernel's sums in its IR: their terms, and the narrow roundings that build up in them."""

from collections.abc import Callable
from typing import Final

from kernelgauge.engines.ttir.flow import Flow
from kernelgauge.engines.ttir.ir import Operation, Value

# A running sum may pass through these between its load and its store.
_CARRYING: Final = frozenset(
    {"arith.extf", "arith.truncf", "tt.fp_to_fp", "arith.select", "scf.if", "tt.reshape"}
)
_ADDING: Final = frozenset({"arith.addf", "arith.subf", "math.fma", "tt.dot"})


def terms_of_sums(flow: Flow) -> set[Value]:
    """The values that `tl.sum` adds up, as they were before any widening or reshaping."""
    reductions = (op for op in flow.operations if op.name == "tt.reduce")
    sums = (op for op in reductions if any(inner.name == "arith.addf" for inner in op.walk()))
    return flow.upstream(
        (term for op in sums for term in op.operands),
        lambda value: value.op is not None and value.op.name in ("tt.reshape", "arith.extf"),
    )


def accumulating(flow: Flow, is_narrow: Callable[[Operation], bool]) -> set[Operation]:
    """The operations whose error builds up: in a sum, round a loop, or in a sum kept in memory.

    A value that comes round only as the operand of a matrix product is narrow for that product.
    """
    found: set[Operation] = set()
    for op in flow.operations:
        if op.name in ("tt.reduce", "tt.scan"):
            found.update(flow.inside(op))
        elif op.name in ("scf.for", "scf.while"):
            narrow = (inner for inner in flow.inside(op) if inner not in found and is_narrow(inner))
            found.update([inner for inner in narrow if _feeds_itself(inner, flow)])
        elif op.name == "tt.dot":
            found.add(op)
        elif op.name == "tt.store" and op.operands[1].type.element in ("f16", "bf16"):
            found.update(_sum_in_memory(op, flow))
    return found


def _feeds_itself(op: Operation, flow: Flow) -> bool:
    seen, waiting = set[Value](), list(op.operands)
    while waiting and op.results[0] not in seen:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            is_product = value.op is not None and value.op.name.startswith("tt.dot")
            waiting += value.op.operands[2:3] if value.op and is_product else flow.sources(value)
    return op.results[0] in seen


def _sum_in_memory(store: Operation, flow: Flow) -> set[Operation]:
    """The operations that add to a value which was loaded from the tensor that `store` writes."""
    target = flow.pointed_to([store])

    def carried_from(value: Value) -> list[Value]:
        if value.op is None or value.op.name not in _CARRYING | _ADDING:
            return []
        is_product = value.op.name in ("tt.dot", "math.fma")
        return value.op.operands[2:3] if is_product else flow.sources(value)

    holds_sum: dict[Value, bool] = {}

    def follow(value: Value) -> bool:
        if value not in holds_sum:
            op = value.op
            holds_sum[value] = bool(op and op.name == "tt.load" and flow.pointed_to([op]) == target)
            for source in carried_from(value):
                holds_sum[value] |= follow(source)
        return holds_sum[value]

    follow(store.operands[1])
    path = {value.op for value, holds in holds_sum.items() if holds and value.op is not None}
    return path if any(op.name in _ADDING for op in path) else set()
