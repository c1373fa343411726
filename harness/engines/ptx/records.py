"""The records that Python and the native machine share. `native/program.h` explains each field."""

import ctypes
from ctypes import c_int64, c_uint32, c_uint64, c_void_p
from enum import IntEnum, IntFlag, auto
from typing import Final

import numpy as np

MOST_OPERANDS: Final = 24
OPERATION_SHIFT: Final = 16
ARRAY_SHIFT: Final = 22
WINDOW: Final = 0x7E00_0000
NOBODY: Final = 0xFFFF_FFFF  # in place of a thread or an instruction that a fault does not name
NO_SHADOW: Final = 0x7FF8_5AD0_0000_0001  # the bits of a float64

INSTRUCTION: Final = np.dtype(
    [
        *[(name, "u4") for name in ("handler", "index", "guard", "flags", "mode")],
        *[("wide", "u4"), ("predicates", "u4"), ("result_count", "u2"), ("source_count", "u2")],
        *[("immediate", "i8"), ("operands", "u4", MOST_OPERANDS)],
    ]
)
CONSTANT: Final = np.dtype([("word", "u4"), ("bits", "u4"), ("shadows", "f8", 2)])
TOUCHED_RUN: Final = np.dtype(
    [
        ("offset", "u8"),
        *[(name, "u4") for name in ("length", "storage", "instruction", "block", "mode")],
    ],
    align=True,
)
PRINT: Final = np.dtype([("format", "u8"), ("arguments", "u1", 256)])


class InstructionFlag(IntFlag):
    GUARDED = auto()
    NEGATED = auto()
    WHOLE_WARP = auto()
    ONLY_SETS_RESULTS = auto()
    STARTS_STATEMENT = auto()


class AccessMode:
    """The bits of the mode of a memory instruction. Plain integers decode faster than flags."""

    IN_WINDOW: Final = 1 << 2
    SIGNED: Final = 1 << 3
    READS: Final = 1 << 4
    WRITES: Final = 1 << 5
    VOLATILE: Final = 1 << 6
    ATOMIC: Final = 1 << 7
    OBSERVES: Final = 1 << 8
    RELEASES: Final = 1 << 9
    BLOCK_SCOPE: Final = 1 << 10
    FLAG: Final = 1 << 11
    REPLICATED: Final = 1 << 12


class Problem(IntEnum):
    NONE = 0
    OUT_OF_BOUNDS = auto()
    MISALIGNED = auto()
    UNWRITTEN_MEMORY = auto()
    UNSET_REGISTER = auto()
    ABSENT_LANE = auto()
    ZERO_DIVISOR = auto()
    RACE = auto()
    COPY_IN_FLIGHT = auto()
    FAILED_ASSERTION = auto()
    TRAP = auto()
    DIVERGENT_BARRIER = auto()
    SKIPPED_BARRIER = auto()
    DEADLOCK = auto()
    ENDLESS_REPEAT = auto()
    ENDLESS_WAIT = auto()
    NO_CLOSER = auto()
    BAD_OPERAND = auto()
    NOT_SUPPORTED = auto()
    TOO_LARGE = auto()
    PYTHON_RAISED = auto()


RESOLVE: Final = ctypes.CFUNCTYPE(c_uint64, c_uint64, c_uint64)


class StorageLayout(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("data", c_void_p),
        ("size", c_uint64),
        ("low", c_uint64),
        ("high", c_uint64),
        ("allowed", c_void_p),
        ("holds_raw_bytes", c_uint64),
        ("unwritten_size", c_uint64),
        ("shadows", c_void_p),
        ("shadow_step", c_uint64),
    )


class LaunchSetup(ctypes.Structure):
    _fields_ = (
        ("instructions", c_void_p),
        ("instruction_count", c_uint64),
        ("prologue_start", c_uint64),
        ("word_count", c_uint64),
        ("constants", c_void_p),
        ("constant_count", c_uint64),
        ("arrays", c_void_p),
        ("array_count", c_uint64),
        ("comparisons", c_void_p),
        ("comparison_count", c_uint64),
        ("grid", c_uint64 * 3),
        ("block", c_uint64 * 3),
        ("block_count", c_uint64),
        ("block_order", c_void_p),
        ("shuffle", c_uint64),
        ("most_resident", c_uint64),
        ("multiprocessors", c_uint64),
        ("dynamic_shared_bytes", c_uint64),
        ("parameters_address", c_uint64),
        ("parameter_regions", c_void_p),
        ("grid_workspace", c_uint64),
        ("checks_races", c_uint64),
        ("sums_as_the_card", c_uint64),
        ("waived", c_uint64),
        ("logs_reads", c_uint64),
        ("logs_writes", c_uint64),
        ("exact", c_void_p),
        ("resolve", RESOLVE),
        ("reached", c_void_p),
    )


class FaultActor(ctypes.Structure):
    _fields_ = (("instruction", c_uint32), ("block", c_uint32), ("thread", c_uint32))


class NativeFault(ctypes.Structure):
    _fields_ = (
        ("problem", c_uint32),
        ("actor", FaultActor),
        ("other", FaultActor),
        ("use", c_uint32),
        ("used_at", c_uint32),
        ("in_array", c_uint32),
        ("area", c_uint32),
        ("offset", c_int64),
    )


class LaunchOutcome(ctypes.Structure):
    _fields_ = (
        ("fault", NativeFault),
        ("waived", ctypes.POINTER(NativeFault)),
        ("waived_count", c_uint64),
        ("touched", c_void_p),
        ("touched_count", c_uint64),
        ("prints", c_void_p),
        ("print_count", c_uint64),
        ("has_race_gap", c_uint64),
        ("thread_instructions", c_uint64),
    )


def copy_of_records(address: int | None, count: int, dtype: np.dtype) -> np.ndarray:
    data = ctypes.string_at(address, count * dtype.itemsize) if address and count else b""
    return np.frombuffer(data, dtype)
