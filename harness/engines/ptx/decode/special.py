"""The special registers, such as `%tid.x`."""

from enum import IntEnum, auto
from typing import Final, NamedTuple


class Special(IntEnum):
    """`native/moves.cpp` has the same order. Each of the first four has three axes."""

    THREAD_INDEX = 0
    BLOCK_SIZE = 3
    BLOCK_INDEX = 6
    GRID_SIZE = 9
    LANE_INDEX = 12
    WARP_INDEX = auto()
    LANE_MASK = auto()
    MULTIPROCESSOR = auto()
    MULTIPROCESSORS = auto()
    DYNAMIC_SHARED_BYTES = auto()
    CLOCK = auto()
    PARAMETERS = auto()
    GRID_WORKSPACE = auto()


class SpecialRegister(NamedTuple):
    which: int
    varies: bool = False  # from block to block, or in time
    detail: int = 0
    word: int = 0  # the machine gives 64 bits, and this is the first word to take


_VECTORS: Final = {
    "tid": Special.THREAD_INDEX,
    "ntid": Special.BLOCK_SIZE,
    "ctaid": Special.BLOCK_INDEX,
    "nctaid": Special.GRID_SIZE,
}
_LANE_MASKS: Final = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ge": 6}
_CLOCKS: Final = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")

SPECIAL_REGISTERS: Final = {
    **{
        f"%{name}.{axis}": SpecialRegister(first + at, varies=first is Special.BLOCK_INDEX)
        for name, first in _VECTORS.items()
        for at, axis in enumerate("xyz")
    },
    **{
        f"%lanemask_{name}": SpecialRegister(Special.LANE_MASK, detail=parts)
        for name, parts in _LANE_MASKS.items()
    },
    **dict.fromkeys(_CLOCKS, SpecialRegister(Special.CLOCK, varies=True)),
    "%clock_hi": SpecialRegister(Special.CLOCK, varies=True, word=1),
    "%globaltimer_hi": SpecialRegister(Special.CLOCK, varies=True, word=1),
    "%laneid": SpecialRegister(Special.LANE_INDEX),
    "%warpid": SpecialRegister(Special.WARP_INDEX),
    "%smid": SpecialRegister(Special.MULTIPROCESSOR, varies=True),
    "%nsmid": SpecialRegister(Special.MULTIPROCESSORS),
    "%dynamic_smem_size": SpecialRegister(Special.DYNAMIC_SHARED_BYTES),
    # Cooperative groups find the grid's barrier through these two.
    "%envreg1": SpecialRegister(Special.GRID_WORKSPACE, word=1),
    "%envreg2": SpecialRegister(Special.GRID_WORKSPACE),
}
PARAMETERS_ADDRESS: Final = SpecialRegister(Special.PARAMETERS)
