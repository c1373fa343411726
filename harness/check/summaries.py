"""The records that a search's phases return. A `DtypeResult` holds one of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kernelgauge.check.branches import ConstexprBranch
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.limits import SizeLimit
from kernelgauge.model.status import SlicedWorkload


@dataclass(frozen=True)
class OutputCoverage:
    """How sharply one result, mutated input or gradient was judged."""

    cases: int = 0  # the cases in which it had elements
    judged: int = 0  # those in which at least one element could be judged
    exact: int = 0  # those in which an exact run judged it
    sharpness: float | None = None  # the least relative error that would have failed


@dataclass(frozen=True)
class CaseSummary:
    """The cases that were judged, up to the first failure."""

    count: int = 0
    mode: str = "native"  # It is "emulated" once a launch was emulated, and "hardware" on a GPU.
    cuda_archs: frozenset[int] = frozenset()  # each `__CUDA_ARCH__` of emulated CUDA C++
    also_emulated: int = 0  # the emulator's cases, if `count` has those of a GPU
    margin: float = 0.0  # the largest error / allowance among the results that passed
    outputs: Mapping[str, OutputCoverage] = field(default_factory=dict)


@dataclass(frozen=True)
class CodeCoverage:
    """The lines and branches of the Triton kernels that were compiled, and those that ran."""

    lines: frozenset[SourceLine] = frozenset()
    call_lines: frozenset[SourceLine] = frozenset()  # These were compiled too, and inlined away.
    lines_reached: frozenset[SourceLine] = frozenset()
    # A branch maps to True if some launch selected it.
    branches: Mapping[ConstexprBranch, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class ConfigCoverage:
    """Autotune configs, each as "kernel: config"."""

    declared: frozenset[str] = frozenset()
    reached: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ReplaySummary:
    """The failures of earlier checks, which run before the search."""

    count: int = 0
    fails_again: bool = False
    cleared: Sequence[str] = ()  # the recipes of a history's open findings that now pass


@dataclass(frozen=True)
class WorkloadSummary:
    judged: int = 0  # the workloads whose values were judged
    sliced: Sequence[SlicedWorkload] = ()  # those among them that were judged in slices
    not_judged: Sequence[tuple[str, str]] = ()  # each other workload, with the reason
    dry_runs: int = 0  # the workloads that a dry run covered


@dataclass(frozen=True)
class LimitSummary:
    found: Sequence[SizeLimit] = ()
    unchecked: Sequence[str] = ()  # a sentence for each size that may not have its headroom


@dataclass(frozen=True)
class OpenObligations:
    """Why a search has not earned a pass. All but `sentences` serve to merge two engines."""

    sentences: Sequence[str] = ()  # one for each open obligation
    # The obligations that either engine may meet. A topic that is met has no sentences.
    by_topic: Mapping[str, list[str]] = field(default_factory=dict)
    gaps: Sequence[str] = ()  # what this engine could not run
    is_unfinished: bool = False  # The time budget, a lack of memory or the user ended the search.
