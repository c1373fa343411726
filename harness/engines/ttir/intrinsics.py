"""Operations on the launch itself: program ids, addresses, assertions and printing."""

import math
import sys
from typing import Final

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.arrays import spread
from kernelgauge.engines.core.numerics import bits, widen
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.ir import Operation, markers
from kernelgauge.engines.ttir.machine import Effect, Frame, first_marked
from kernelgauge.engines.ttir.planner import EffectBuilder, Planner
from kernelgauge.engines.ttir.values import unmark, with_mark
from kernelgauge.model.findings import Kind

_MOST_PRINTED_LINES: Final = 10_000  # a GPU's printf buffer overflows too


def _program_id(op: Operation, planner: Planner) -> Effect:
    axis, result = op.attributes["axis"], planner.slot(op.results[0])

    def program_id(frame: Frame) -> None:
        grid, ids = frame.machine.grid, frame.ids
        stride = math.prod(grid[:axis])
        # Where ids ascend, the batch agrees on this axis if its first and last programs do.
        ascend = frame.machine.options.shuffle is None
        if grid[axis] == 1 or (ascend and ids[0] // stride == ids[-1] // stride):
            ids = ids[:1]
        ids = ids // stride if stride > 1 else ids
        is_last = math.prod(grid[axis + 1 :]) == 1
        frame.slots[result] = (ids if is_last else ids % grid[axis]).astype(np.int32)

    return program_id


def _program_count(op: Operation, planner: Planner) -> Effect:
    axis, result = op.attributes["axis"], planner.slot(op.results[0])

    def program_count(frame: Frame) -> None:
        frame.slots[result] = np.array([frame.machine.grid[axis]], np.int32)

    return program_count


def _special_register(op: Operation, planner: Planner) -> Effect:
    """Programs go round the multiprocessors in turn, and time is the work done so far."""
    result, type_ = planner.slot(op.results[0]), op.results[0].type

    def read(frame: Frame) -> None:
        machine, is_clock = frame.machine, op.name == markers.CLOCK
        value = (
            np.array([machine.work]) if is_clock else frame.ids % machine.options.multiprocessors
        )
        frame.slots[result] = value.astype(dtype_of(type_.element)).reshape(
            -1, *[1] * len(type_.shape)
        )

    return read


def _convert_pointer(op: Operation, planner: Planner) -> Effect:
    source, result = planner.slots_of([op.operands[0], op.results[0]])
    pointee = op.results[0].type.pointee
    size = dtype_of(pointee).itemsize if pointee else 0

    def convert(frame: Frame) -> None:
        (value, mark), memory = unmark(frame.slots[source]), frame.machine.memory
        if value is not None:
            value = memory.pointers_at(value, size) if pointee else memory.addresses_of(value)
        frame.slots[result] = with_mark(value, mark)

    return convert


def _assert(op: Operation, planner: Planner) -> Effect:
    source, message = planner.slot(op.operands[0]), op.attributes["message"]
    kind, what = Kind.DEVICE_ASSERT, f"fails a device_assert: {message}"
    if message.startswith(markers.MISALIGNED):
        kind, what = Kind.MISALIGNED, message.removeprefix(markers.MISALIGNED)

    def check(frame: Frame) -> None:
        holds = frame.machine.trusted(frame.slots[source], frame, op, "an assertion")
        if not holds.all():
            place, _ = first_marked(~holds, frame)
            frame.machine.report(frame.machine.fault(kind, op, place, what))

    return check


def _barrier(op: Operation, planner: Planner) -> Effect:
    return lambda frame: frame.threads.barrier(frame.ids) if frame.threads else None


def _print(op: Operation, planner: Planner) -> Effect:
    sources, prefix = planner.slots_of(op.operands), op.attributes["prefix"]
    in_hex, signed = op.attributes["hex"], op.attributes["isSigned"]

    def texts(frame: Frame, at: int) -> np.ndarray:
        value, _ = unmark(frame.slots[sources[at]])
        is_pointer = isinstance(value, Address)
        value = frame.machine.memory.addresses_of(value) if is_pointer else value
        if in_hex or is_pointer:
            text = np.char.mod(f"0x%0{2 * value.itemsize}x", bits(value))
        elif value.dtype.kind in "ib":
            text = np.char.mod("%d", value if signed[at] else bits(value))
        else:
            text = np.char.mod("%f", widen(value))
        return spread(text, (len(frame.ids), *op.operands[at].type.shape))

    def show(frame: Frame) -> None:
        machine = frame.machine
        if machine.printed >= _MOST_PRINTED_LINES:
            return
        operands, lines = [texts(frame, at) for at in range(len(sources))], []
        for row, place in enumerate(frame.ids):
            head = f"pid {machine.program(place)}"
            if not operands:
                lines.append(f"{head}{prefix}\n")
            for at, text in enumerate(operands):
                label = f"(operand {at}) " if len(operands) > 1 else ""
                lines += [
                    f"{head} idx ({', '.join(map(str, index))}){prefix}{label}{item}\n"
                    for index, item in np.ndenumerate(text[row])
                ]
        sys.stdout.writelines(lines[: _MOST_PRINTED_LINES - machine.printed])
        machine.printed += len(lines)

    return show


EFFECTS: dict[str, EffectBuilder] = {
    "tt.get_program_id": _program_id,
    "tt.get_num_programs": _program_count,
    "tt.int_to_ptr": _convert_pointer,
    "tt.ptr_to_int": _convert_pointer,
    markers.MULTIPROCESSOR_ID: _special_register,
    markers.CLOCK: _special_register,
    "tt.assert": _assert,
    "tt.print": _print,
    **dict.fromkeys(("gpu.barrier", "ttg.barrier", "ttg.local_barrier"), _barrier),
}
