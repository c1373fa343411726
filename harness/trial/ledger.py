"""The evidence that an entry point has gathered about one op in one dtype."""

from dataclasses import dataclass, field
from typing import Final

from kernelgauge import bridge
from kernelgauge.judge.evidence import Evidence
from kernelgauge.model.case import Case
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op, dtype_name, format_params, without_addresses
from kernelgauge.model.options import Known
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage

_MOST_GAPS: Final = 3  # The gaps of one search's cases mostly repeat one another.


def label_of(case: Case) -> str:
    parts = filter(None, [format_params(case.params), dtype_name(case.dtype)])
    return without_addresses(", ".join(parts))


@dataclass
class Ledger:
    """A ledger only records. `obligations.left_open` says whether that is enough for a pass."""

    op: Op
    evidence: Evidence = field(default_factory=Evidence)
    gaps: list[str] = field(default_factory=list)  # what could not be run, as sentences
    cases: int = 0  # all that were run. The next four count some of these
    rejected: int = 0  # the kernel raised, as `kg.rejects` requires
    stopped: int = 0  # a known fault left no values
    empty: int = 0  # an input had no elements
    unguarded: int = 0  # nothing would have shown a stray access
    assumed: set[Known] = field(default_factory=set)  # Cases were skipped for these known crashes.
    survived: set[Known] = field(default_factory=set)  # these applied to a case that ran to its end
    engines: set[bridge.EngineKind | None] = field(default_factory=set)  # of all launches
    allows_dry_run: bool = False  # some launch does
    lacks_dry_run: bool = False  # some launch was emulated by an engine that has none
    needs_nvidia: bool = False  # some launch was of CUDA C++
    products: int = 0  # the most matrix products that the reference has made in one step
    search_is_complete: bool = False
    guarantees: set[Guarantee] = field(default_factory=set)  # those that were put to the test
    workloads: dict[str, list[str]] = field(default_factory=dict)  # what is left open at each
    # These workloads ran, but a planted error would have passed there.
    blunt_workloads: set[str] = field(default_factory=set)
    dry_runs: set[str] = field(default_factory=set)

    def add_gap(self, sentence: str) -> None:
        if sentence not in self.gaps:
            self.gaps.append(sentence)

    def add_launches(self, trial: Trial) -> None:
        self.engines.update(launch.engine for launch in trial.kernel.launches)
        for launch in trial.kernel.launches:
            self.allows_dry_run |= launch.allows_dry_run
            self.needs_nvidia |= launch.cuda_arch is not None
            if launch.engine is bridge.EngineKind.EMULATOR and not launch.allows_dry_run:
                self.lacks_dry_run = True

    def add_case(self, trial: Trial) -> None:
        self.add_launches(trial)
        if trial.unchecked:
            if len(self.gaps) < _MOST_GAPS:
                self.add_gap(trial.unchecked)
            return
        verdict = triage(self.op, trial)
        self.cases += 1
        self.evidence |= trial.outputs.evidence
        self.products = max(self.products, trial.reference.products)
        if verdict.rejected:
            self.rejected += 1
        elif not trial.outputs.values:
            self.stopped += 1
        else:
            if not trial.outputs.is_memory_checked:
                self.unguarded += 1
            if trial.has_empty_input:
                self.empty += 1
            else:
                self.survived.update(verdict.applicable)
        if trial.kernel.crash_is_assumed:
            self.assumed.update(verdict.known)

    def add_guarantee(self, trial: Trial) -> None:
        guarantee = trial.sample.case.guarantee
        self.add_launches(trial)
        if trial.unchecked:
            self.add_gap(trial.unchecked)
        elif guarantee and not trial.guarantee_untested:
            self.guarantees.add(guarantee)

    def add_dry_run(self, trial: Trial) -> None:
        self.dry_runs.add(label_of(trial.sample.case))
        if trial.unchecked:
            self.add_gap(trial.unchecked)
