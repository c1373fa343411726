"""The run file: what one `kernelgauge bench` or `kernelgauge run` measured.

The format grows by fields with defaults and by new values of its strings. A reader ignores the
fields it does not know, so VERSION rises only when an older reader would misread a file.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Final

FORMAT: Final = "kernelgauge-run"
VERSION: Final = 1

KERNEL: Final = "kernel"
REFERENCE: Final = "reference"
UNREACHED: Final = "unreached"  # the kind of a note about an op that `--changed` skipped


@dataclass(frozen=True, kw_only=True)
class MachineRecord:
    cpu: str = ""  # model name; wall and host times are compared on the same model only
    cores: int = 0  # those the run could use
    gpu: str = ""  # the card that was really used; empty without one
    host: str = ""
    system: str = ""
    runtime: str = ""  # set if times under another interpreter are to be kept apart
    peak_gb_per_s: float | None = None  # the roofline, as measured on this card
    peak_tflops: Mapping[str, float] = field(default_factory=dict)  # by dtype
    state: Mapping[str, str] = field(default_factory=dict)  # clocks, power limit, throttling


@dataclass(frozen=True, kw_only=True)
class Timing:
    op: str
    workload: str = ""  # the params, as text that is the same in every run
    dtype: str = ""
    phase: str = "forward"  # or "backward"
    subject: str = KERNEL  # or REFERENCE, or a baseline's name; only the kernel can regress
    clock: str = "wall"  # or "device", or "host" for the Python path with launches stubbed
    samples: tuple[tuple[float, ...], ...]  # seconds a call, one tuple for each process
    yardstick: tuple[float, ...] = ()  # seconds that fixed work took in each of those processes
    gb_per_s: float | None = None
    tflops: float | None = None
    roofline_share: float | None = None  # 1 is the roof
    floor: float | None = None  # the least seconds that this card's data sheet allows
    peak_memory: int | None = None  # bytes
    flags: tuple[str, ...] = ()  # reasons to doubt the time, as sentences
    compared: bool = True  # False for a baseline whose values differ on purpose


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A figure that is the same in every run of the same code."""

    op: str
    workload: str = ""
    dtype: str = ""
    phase: str = "forward"
    kernel: str = ""  # empty for a figure of the whole call
    target: str = ""  # such as "sm_90"; empty if the figure holds for all
    metric: str
    value: float
    worse: str = "higher"  # or "lower", or "neither" for a figure that is only shown
    estimate: bool = False
    slack: float = 0.0  # a difference up to this, in the metric's unit, is no change
    error: float = 0.0  # how far an estimate may be off, in the same unit
    harmless: float = 0.0  # a figure up to this costs no time
    tiling: str = ""  # a digest of the launches' shapes, for a figure that moves with them
    least: float | None = None  # the best possible value, where that is known
    parts: Mapping[str, float] = field(default_factory=dict)  # shares, by kernel or torch op
    detail: str = ""  # where the figure comes from, as a clause; shown when it gets worse
    config_count: int = 0  # how many configs fit; 0 in files that judged only the first
    configs: Mapping[str, float] = field(default_factory=dict)  # each one's figure, if they differ


@dataclass(frozen=True, kw_only=True)
class Note:
    """What benchmarking found wrong, could not measure, or wants known."""

    level: str  # "finding" or "info"; any other, such as "unchecked", means not measured
    message: str
    kind: str = ""  # such as "compile"; with the fields below, tells one finding from another
    op: str = ""
    workload: str = ""
    dtype: str = ""


@dataclass(frozen=True, kw_only=True)
class FindingRecord:
    kind: str
    message: str
    subject: str = ""  # the result, input or kernel argument concerned
    dtype: str = ""
    case: str = ""  # the params of the smallest failing case
    known: str = ""  # the reason, if the declaration expects this finding
    bundle: str | None = None
    cause: str = ""  # "logic" or "rounding", of wrong values
    source: str = ""  # the guilty line, as FILE:LINE
    repro: str = ""  # a shell command, already quoted
    error_map: tuple[tuple[float | None, ...], ...] = ()  # error / allowance; None: not finite
    recipe: str = ""  # the case as JSON, which later runs replay until it passes


@dataclass(frozen=True, kw_only=True)
class CheckRecord:
    """The correctness of one op, in one dtype or in all."""

    op: str
    dtype: str = ""
    file: str = ""
    status: str  # "passed", "failed", "known", "skipped", "unchecked" or "error"
    mode: str = "emulated"  # or "hardware" (a GPU), or "native" (a CPU, with no Triton launch)
    cases: int = 0
    margin: float | None = None  # the largest error / allowance; over 1 fails
    sharpness: float | None = None  # a relative error of this size would fail in every output
    tolerances: tuple[str, ...] = ()  # what the declaration loosened, with its reasons
    guarantees: tuple[str, ...] = ()  # the declared guarantees that held
    lacks: tuple[str, ...] = ()  # the guarantees that did not hold, declared or not
    unchecked: tuple[str, ...] = ()  # what was not covered, or why the op was skipped
    findings: tuple[FindingRecord, ...] = ()
    warnings: tuple[FindingRecord, ...] = ()  # they change no status
    cleared: tuple[str, ...] = ()  # the recipes of earlier runs' findings, whose cases passed


@dataclass(frozen=True, kw_only=True)
class LimitRecord:
    """How far one size of an op can grow before an int32 overflows or a grid is too large."""

    op: str
    size: str  # the param that grew
    start: int = 1  # its declared value
    others: str = ""  # the other params, as text
    dtype: str = ""
    gpu: str = ""
    kind: str  # "overflow" or "grid_limit"; with no fault, "memory", "refused" or "unknown"
    holds_up_to: int | None = None
    stops_at: int | None = None  # the least value that was seen to fail, or to be refused
    source: str = ""  # the guilty line, as FILE:LINE
    message: str = ""  # all of that, as a clause

    @property
    def key(self) -> tuple[object, ...]:
        return self.op, self.size, self.start, self.others, self.dtype, self.gpu

    @property
    def is_faulty(self) -> bool:
        return self.kind in ("overflow", "grid_limit")


@dataclass(frozen=True, kw_only=True)
class Source:
    """The text of one function that an op's check compiled, or that a finding names."""

    op: str
    file: str
    first_line: int
    text: str
    unreached: tuple[int, ...] = ()  # the lines that no case ran


@dataclass(frozen=True, kw_only=True)
class Run:
    format: str = FORMAT
    version: int = VERSION
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    commit: str = ""
    branch: str = ""
    dirty: bool = False  # the working tree differed from the commit
    shard: str = ""  # "I/N"
    # What the command line of `run` narrowed it to. Only a run with the same one can lose a series.
    selection: str = ""
    seed: int | None = None  # the seed of the checks
    machine: MachineRecord = field(default_factory=MachineRecord)
    versions: Mapping[str, str] = field(default_factory=dict)  # python, torch, triton, driver...
    timings: tuple[Timing, ...] = ()
    costs: tuple[Cost, ...] = ()
    notes: tuple[Note, ...] = ()
    checks: tuple[CheckRecord, ...] = ()
    limits: tuple[LimitRecord, ...] = ()
    sources: tuple[Source, ...] = ()
    targets: Mapping[str, str] = field(default_factory=dict)  # by op: its TARGET in a command

    @property
    def unreached(self) -> set[str]:
        """The ops that were skipped because they had not changed. Their earlier figures stand."""
        return {note.op for note in self.notes if note.kind == UNREACHED}
