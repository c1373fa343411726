"""What makes a commit bad. Each criterion is fixed by how the bad end differs from the good one."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Protocol

from kernelgauge.check.scheduler import CheckRun
from kernelgauge.check.settings import CheckSettings
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import TARGETS
from kernelgauge.model.op import OpRef
from kernelgauge.model.status import Failure, Status
from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.metrics import metric_of
from kernelgauge.workers.catalog import read_catalog
from kernelgauge.workers.checkout import Checkout

# With only these, the kernel never gave a result.
_STOPPED: Final = frozenset({Kind.EXCEPTION, Kind.COMPILE, Kind.CRASH, Kind.HANG})


@dataclass(frozen=True)
class Observation:
    """What is right and wrong at one commit. The keys are ops, or the series of a cost."""

    wrong: Mapping[str, str] = field(default_factory=dict)  # with what is wrong, as a clause
    right: frozenset[str] = frozenset()
    stopped: frozenset[str] = frozenset()  # those of `wrong` that never gave a result
    obstacle: str = ""  # why some keys could not be judged


class Criterion(Protocol):
    def observe(self, checkout: Checkout, keys: frozenset[str] | None) -> Observation:
        """Observe the commit that is checked out. If `keys` are given, others may be left out."""


def _target_in(checkout: Checkout, target: str) -> str:
    place, mark, name = target.partition("::")
    if Path(place).is_file():
        place = str(checkout.counterpart(Path(place).absolute()))
    elif Path(place).is_dir():
        there = checkout.folder_for(Path(place))
        place = str(
            there or (Path(place).absolute() if checkout.borrows else checkout.folder / place)
        )
    return place + mark + name


def _of_failures(failures: Mapping[str, Sequence[Failure]], **rest: Any) -> Observation:
    kinds = {
        key: {failure.finding.kind for failure in found} for key, found in failures.items() if found
    }
    wrong = {key: ", ".join(sorted(found)) for key, found in kinds.items()}
    stopped = frozenset(key for key, found in kinds.items() if found <= _STOPPED)
    return Observation(wrong, stopped=stopped, **rest)


@dataclass(frozen=True)
class FailsCheck:
    target: str
    settings: CheckSettings  # its bundles last from commit to commit, and are replayed first

    def observe(self, checkout: Checkout, keys: frozenset[str] | None) -> Observation:
        target, settings = _target_in(checkout, self.target), self.settings
        with checkout.entered():
            try:
                catalog = read_catalog([target], settings.device, settings.dtypes)
            except UsageError as error:
                return Observation(obstacle=str(error))
            check = CheckRun(
                [op for op in catalog.ops if not keys or op.ref.label in keys], settings
            )
            check.run()
        results = check.results
        reasons = [*map(str, catalog.broken)]
        reasons += [
            why for result in results for why in (*result.errors, *result.unchecked, result.skipped)
        ]
        return _of_failures(
            {result.label: result.failures for result in results},
            right=frozenset(
                result.label for result in results if result.status in (Status.PASSED, Status.KNOWN)
            ),
            obstacle=next(filter(None, reasons), "the op is not declared"),
        )


@dataclass(frozen=True)
class FailsBundle:
    bundle: Path
    ref: OpRef
    gpu: str
    settings: CheckSettings

    def observe(self, checkout: Checkout, keys: frozenset[str] | None) -> Observation:
        import torch

        from kernelgauge.repro.replay import ReplayJob, replay
        from kernelgauge.trial.platform import Platform

        ref = replace(self.ref, file=str(checkout.counterpart(self.ref.file, self.ref.module)))
        platform = Platform(torch.device(self.settings.device), self.gpu)
        with checkout.entered():
            try:
                result = replay(
                    ReplayJob(self.bundle, ref, platform, nearby=False), self.settings.timeout
                )
            except UsageError as error:
                return Observation(obstacle=str(error))
        right = frozenset([] if result.failures or result.unchecked else [ref.name])
        return _of_failures(
            {ref.name: result.failures}, right=right, obstacle=result.unchecked or ""
        )


@dataclass
class CostsMore:
    """The first commit that it observes must be the good one: the others are compared with it."""

    target: str
    metric: str | None  # None: any cost that is counted exactly
    threshold: float | None
    options: Sequence[str]  # of `bench`
    scratch: Path
    _architectures: Sequence[str] = ()

    def observe(self, checkout: Checkout, keys: frozenset[str] | None) -> Observation:
        from kernelgauge.reports.verdicts.assess import compare_runs
        from kernelgauge.reports.verdicts.outcome import Verdict

        base, new = self.scratch / "good.json", self.scratch / "new.json"
        out, target = new if base.exists() else base, _target_in(checkout, self.target)
        out.unlink(missing_ok=True)
        is_time = (self.metric or "").endswith("_time")
        options = [*self.options, *(["--arch=none"] if is_time else ["--processes=1"])]
        options += [f"--arch={name}" for name in self._architectures]
        with checkout.entered():  # in a process of its own, since `bench` imports the ops
            command = [sys.executable, "-P", "-m", "kernelgauge", "bench", target, f"--out={out}"]
            done = subprocess.run(
                [*command, *options], capture_output=True, text=True, errors="replace"
            )
        try:
            outcome = compare_runs(base, out, self.threshold)
        except ReportError:
            return Observation(obstacle=done.stderr.strip().rpartition("\n")[2])
        rows = [
            row
            for row in outcome.rows
            if (row.series.metric == self.metric if self.metric else row.exact)
        ]
        bad = (Verdict.REGRESSED, Verdict.ADVISORY) if self.metric else (Verdict.REGRESSED,)
        worse = [row for row in rows if row.verdict in bad]
        if worse and keys is None:  # compiling takes longest, and only these need it
            targets = {row.series.target for row in worse} & TARGETS.keys()
            self._architectures = (
                ["none"]
                if any(row.series.target not in TARGETS for row in worse)
                else sorted(targets)
            )
        settled = {Verdict.UNCHANGED, Verdict.IMPROVED, Verdict.ADVISORY} - set(bad)
        notes = (note.message for run in outcome.latest for note in run.notes)
        return Observation(
            {row.series.name: f"{metric_of(row.series.metric).label} regressed" for row in worse},
            frozenset(row.series.name for row in rows if row.verdict in settled or out is base),
            obstacle=next(notes, f"no {self.metric or 'cost'} was measured"),
        )
