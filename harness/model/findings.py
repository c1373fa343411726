"""What a check can find."""

from dataclasses import dataclass, field
from enum import StrEnum

SANITIZER = "compute-sanitizer"


class Kind(StrEnum):
    """The kinds of finding, in the order in which those of one call are reported.

    The values are public: JSON results and `kg.known` use them.
    """

    UNINITIALIZED = "uninitialized"
    SHAPE = "shape"
    DTYPE = "dtype"
    DEVICE = "device"
    MISMATCH = "mismatch"
    GRADIENT = "gradient"
    INPUT_MODIFIED = "input_modified"
    OUT_OF_BOUNDS = "out_of_bounds"
    PROPERTY = "property"
    MISALIGNED = "misaligned"
    RACE = "race"
    FALSE_HINT = "false_hint"
    REDUCE_ORDER = "reduce_order"
    OVERFLOW = "overflow"
    GRID_LIMIT = "grid_limit"
    DEVICE_ASSERT = "device_assert"
    NON_FINITE = "non_finite"  # of a launch that `trace` watches
    HANG = "hang"
    CRASH = "crash"
    EXCEPTION = "exception"
    COMPILE = "compile"
    FALLBACK = "fallback"
    GUARANTEE = "guarantee"
    NOT_REJECTED = "not_rejected"
    STALE_KNOWN = "stale_known"
    ROUNDING = "rounding"  # a warning, and a finding only under `--strict`


# A GPU cannot hide a fault of these kinds. So where it passes a case that the emulator fails in
# such a way, the emulator or its fake GPU is in error.
SHOWN_BY_ANY_GPU = frozenset(
    {
        *(Kind.SHAPE, Kind.DTYPE, Kind.DEVICE, Kind.GRID_LIMIT, Kind.DEVICE_ASSERT),
        *(Kind.CRASH, Kind.EXCEPTION, Kind.COMPILE, Kind.FALLBACK, Kind.NOT_REJECTED),
    }
)


class EngineKind(StrEnum):
    """What ran a launch or made a finding. The values are those of an op's `mode` in results."""

    EMULATOR = "emulated"
    GPU = "hardware"


class Cause(StrEnum):
    """Why values are wrong. The values are public, like those of `Kind`."""

    LOGIC = "logic"  # they are wrong in float64 too
    ROUNDING = "rounding"  # they are right in float64


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str  # stands alone: names the tensor or kernel, and the source line if there is one
    subject: str = ""  # the result, input or kernel argument concerned
    source: SourceLine | None = None
    step: int | None = None  # the first bad step of an op with several
    cause: Cause | None = None  # of a mismatch or a gradient, where an exact run could tell
    sanitizer_tool: str = ""  # the tool of `compute-sanitizer` that made it, such as "memcheck"
    # The relative size of a difference in logic that may be an approximation. It is never stored.
    approximates: float = field(default=0.0, compare=False)

    @property
    def needs_sanitizer(self) -> bool:
        """Whether only a run under `compute-sanitizer` shows it."""
        return bool(self.sanitizer_tool)
