"""The records that a survey shares with its native half, which `survey_plan.h` explains."""

import ctypes
from ctypes import c_double, c_int64, c_uint32, c_uint64, c_void_p
from enum import IntEnum, IntFlag, auto
from typing import Final

import numpy as np

from kernelgauge.engines.ptx.records import FaultActor, NativeFault


class WrapRole(IntEnum):
    ONLY_COUNTED = 0
    UNKNOWABLE = auto()
    ACCESS = auto()
    PLAIN = auto()
    MODULAR = auto()
    SCRAMBLING = auto()
    UNSIGNED_PART = auto()
    READS_SIGNED = auto()
    READS_UNSIGNED = auto()
    COPY = auto()
    SUM = auto()
    DIFFERENCE = auto()
    PRODUCT = auto()
    LEFT_SHIFT = auto()
    UNION = auto()
    ALIGNING = auto()
    SELECTION = auto()
    BOTH = auto()
    EITHER = auto()
    DIVISOR_TEST = auto()


class StepFlag(IntFlag):
    ENDS_RUN = auto()
    GUESS_JUMPS = auto()
    GUESS_SPLITS = auto()
    STEERS_ACCESS = auto()
    COMPARES_SIGNED = auto()
    KEEPS_VALUES = auto()
    STOPS = auto()
    LOADS_PRODUCT = auto()


class StepEvent(IntFlag):
    WAS_GUESSED = auto()
    LEFT_UNFINISHED = auto()
    HAS_JUMPED = auto()
    HAS_FALLEN_THROUGH = auto()
    WAS_GIVEN_UP = auto()


STEP_PLAN: Final = np.dtype(
    [(name, "u4") for name in ("role", "flags", "loop", "starts_loop", "leaves_loop", "comparison")]
)
EXECUTIONS: Final = np.dtype([("threads", "f8"), ("warps", "f8"), ("bytes", "f8")])
REGION_TRAFFIC: Final = np.dtype(
    [
        *[("instruction", "u4"), ("region", "u4"), ("bytes", "f8"), ("high", "u8")],
        *[("follows_data", "u4"), ("product_of_data", "u4")],
    ]
)


class NativePlan(ctypes.Structure):
    _fields_ = (
        ("steps", c_void_p),
        ("loops", c_void_p),
        ("carried", c_void_p),
        ("comparisons", c_void_p),
        ("stale_regions", c_void_p),
        ("loop_count", c_uint64),
        ("comparison_count", c_uint64),
        ("region_count", c_uint64),
        ("parameters_region", c_uint64),
        ("largest_bytes", c_uint64),
        ("has_huge_tensor", c_uint64),
    )


class NativeOverflow(ctypes.Structure):
    _fields_ = (
        ("is_found", c_uint32),
        ("culprit", c_uint32),
        ("user", FaultActor),
        ("use", c_uint32),
        ("region", c_uint32),
        ("example", c_int64),
    )


class SurveyOutcome(ctypes.Structure):
    _fields_ = (
        ("fault", NativeFault),
        ("overflow", NativeOverflow),
        ("executions", c_void_p),
        ("events", c_void_p),
        ("traffic", c_void_p),
        ("traffic_count", c_uint64),
        ("touched", c_void_p),
        ("touched_count", c_uint64),
        ("block_bytes", c_double),
        ("block_work", c_uint64),
        ("int32_share", c_double),
        ("is_estimated", c_uint64),
    )
