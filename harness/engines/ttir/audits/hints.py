"""False `tl.assume`, `multiple_of`, `max_contiguous` and `max_constancy`.

The compiler takes them on trust: it drops tests, and widens accesses. A hint on a parameter or on
a loop's counter never reaches the IR, and so is not checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.arrays import Shape, along, spread
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.flow import mask_of
from kernelgauge.engines.ttir.ir import Operation, Value, markers
from kernelgauge.engines.ttir.machine import Effect, Frame, first_marked
from kernelgauge.engines.ttir.planner import Planner
from kernelgauge.engines.ttir.values import unmark
from kernelgauge.model.findings import Kind

_ATTRIBUTES: Final = ("tt.divisibility", "tt.contiguity", "tt.constancy")
_WIDEST_ACCESS: Final = 16  # bytes, and so elements
# `rows % M` with a hint is how Triton's own products keep a last tile in bounds. The hint is then
# false for a ragged M, and harmless unless the compiler uses it.
_WRAPPING: Final = frozenset({"arith.remsi", "arith.remui", "arith.minsi", "arith.minui"})


def assumption(op: Operation, planner: Planner) -> Effect:
    source = planner.slot(op.operands[0])

    def check(frame: Frame) -> None:
        holds, mark = unmark(frame.slots[source])
        if mark is None and frame.machine.options.audits and not holds.all():
            place, _ = first_marked(~holds, frame)
            what = "breaks a tl.assume. The compiler relies on it, and may drop a test or a mask"
            frame.machine.report(frame.machine.fault(Kind.FALSE_HINT, op, place, what))

    return check


def has_hints(op: Operation) -> bool:
    hinted = len(op.results) == 1 and not op.attributes.keys().isdisjoint(_ATTRIBUTES)
    return hinted and op.results[0].type.element.startswith(("i", "ptr"))


def _per_axis(op: Operation, name: str, limits: Sequence[int]) -> list[int]:
    """A hint's value on each axis, cut to its power of two, which is all the compiler uses."""
    given = np.broadcast_to(op.attributes.get(name, 1), len(limits)).tolist()
    return [min(max(n & -n, 1), limit) for n, limit in zip(given, limits, strict=True)]


def _real_lanes(op: Operation) -> Value | None:
    """The mask that tells a value's real lanes from padding, to which no hint applies."""
    if op.name == "arith.select" and op.operands[0].type.shape:
        other = op.operands[2].op
        return op.operands[0] if other and other.name in ("arith.constant", "tt.splat") else None
    return mask_of(op)


def _firsts(x: np.ndarray, axis: int, group: int) -> np.ndarray:
    """For each element, the first of its group along `axis`."""
    return x.take(np.arange(x.shape[axis]) // group * group, axis)


@dataclass(frozen=True)
class _Lanes:
    values: np.ndarray  # int64, with the tensor's axes at full length
    real: np.ndarray
    unit: int  # between neighbours that are contiguous

    def breaks(self, axis: int, group: int, step: int) -> np.ndarray:
        """The lanes that do not follow from the first of their group in steps of `step`."""
        offsets = along(np.arange(self.values.shape[axis]) % group, axis, self.values.ndim)
        wrong = self.values != _firsts(self.values, axis, group) + offsets * step
        return wrong & self.real & _firsts(self.real, axis, group)

    def indivisible(self, divisors: Sequence[int], contiguous: Sequence[int]) -> np.ndarray:
        """The lanes that break `multiple_of`, which speaks only of the first in each group."""
        is_first, applying = self.real, []
        for axis, (divisor, group) in enumerate(zip(divisors, contiguous, strict=True), 1):
            length = self.values.shape[axis]
            if group == 1:
                while group < length and not self.breaks(axis, 2 * group, self.unit).any():
                    group *= 2
            is_first = is_first & along(np.arange(length) % group == 0, axis, self.values.ndim)
            if group > 1:
                applying.append(divisor)
        return is_first & (self.values % min(applying or divisors) != 0)


def audit(op: Operation, planner: Planner) -> Effect:
    type_, source = op.results[0].type, planner.slot(op.results[0])
    shape: Shape = type_.shape or (1,)
    mask = planner.slot(lanes) if (lanes := _real_lanes(op)) else None
    unit = dtype_of(type_.pointee).itemsize if type_.pointee else 1
    wraps = op.name in _WRAPPING and bool(type_.shape)
    most = _WIDEST_ACCESS if wraps or type_.pointee else 1 << 30
    divisors = _per_axis(op, "tt.divisibility", [most] * len(shape))
    lengths = [min(length, most) for length in shape]
    contiguous, constant = (_per_axis(op, name, lengths) for name in _ATTRIBUTES[1:])
    line = op.attributes.get(markers.HINT_LINE)
    hint = replace(op, source=replace(op.source, line=line)) if op.source and line else op

    def false_ones(lanes: _Lanes) -> tuple[str, np.ndarray] | None:
        for axis in range(len(shape)):
            for name, groups, step in (
                ("contiguous", contiguous, unit),
                ("constancy", constant, 0),
            ):
                if groups[axis] > 1 and (wrong := lanes.breaks(axis + 1, groups[axis], step)).any():
                    return f"max_{name} of {groups[axis]}", wrong
        if max(divisors) > 1 and (wrong := lanes.indivisible(divisors, contiguous)).any():
            return f"multiple_of of {max(divisors)}", wrong
        return None

    def check(frame: Frame) -> None:
        machine, (value, mark) = frame.machine, unmark(frame.slots[source])
        if value is None or not machine.options.audits:
            return
        value = machine.memory.addresses_of(value) if isinstance(value, Address) else value
        real = np.ones(1, bool) if mask is None else unmark(frame.slots[mask])[0]
        value, real = np.broadcast_arrays(value, real if mark is None else real & (mark == 0))
        whole = (len(value), *shape)
        value, real = (spread(x if type_.shape else x[:, None], whole) for x in (value, real))
        found = false_ones(_Lanes(value.astype(np.int64), real, unit))
        compiler = machine.compiler
        if found is None or (wraps and not (compiler and line and compiler.relies_on_hint(line))):
            return
        name, wrong = found
        example = int(value[wrong][0])
        shown = f"address {example:#x}" if type_.pointee else f"value {example}"
        what = f"breaks a tl.{name} with the {shown}. The compiler widens accesses on that promise"
        machine.report(machine.fault(Kind.FALSE_HINT, hint, first_marked(wrong, frame)[0], what))

    return check
