"""Check one op unchanged, and then run the same cases against each mutant of its kernels.

Each mutant has a fork of its own, so it finds the other kernels compiled, and may crash.
"""

import itertools
import random
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Final

from kernelgauge import bridge
from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.results import OpResult
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.wording import detail_lines
from kernelgauge.exit_codes import ExitCode
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Kind, SourceLine
from kernelgauge.model.op import Op
from kernelgauge.tools.mutate import hints
from kernelgauge.tools.mutate.baseline import Baseline, Passed, bits_of
from kernelgauge.tools.mutate.mutants import Branch, Mutant, mutants_of
from kernelgauge.tools.mutate.results import MutationResult, Survivor
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.dry_runs import dry_run
from kernelgauge.workers import isolation, pool
from kernelgauge.workers.isolation import Lost

# A mutant hangs if a case takes this many times as long as the slowest did, and at least so long.
_SLOWDOWN: Final = 10
_LEAST_PATIENCE_S: Final = 30.0
_SLOW_SHARE: Final = 0.03  # of the check's time. A case that takes more comes last, killer or not


class Fate(Enum):
    KILLED = auto()
    SURVIVED = auto()
    UNREACHED = auto()
    NEVER_COMPILED = auto()
    LEFT_OUT = auto()


@dataclass(frozen=True)
class Placed:
    mutant: Mutant
    sources: tuple[bridge.JitSource, ...]

    def lines(self, span: range) -> frozenset[SourceLine]:
        first = self.sources[0]
        return frozenset(SourceLine(first.file, first.first_line + at) for at in span)

    @property
    def source(self) -> SourceLine:
        return SourceLine(self.sources[0].file, self.sources[0].first_line + self.mutant.line)


class Campaign:
    def __init__(self, op: Op, settings: CheckSettings, scratch: Path, emit: pool.Emit) -> None:
        """`emit` is given the result so far."""
        self._op, self._settings, self._scratch, self._emit = op, settings, scratch, emit
        self._baseline = Baseline(op, settings, lambda: emit(None))
        self._options = self._baseline.unvaried_options()
        self._killers: list[int] = []  # the cases that have killed a mutant, the latest first
        sources = bridge.jit_sources(self._baseline.compiled)
        self._mutants = [
            Placed(mutant, same)
            for _, group in itertools.groupby(
                sources, lambda source: (source.file, source.first_line)
            )
            if (same := tuple(group))
            for mutant in mutants_of(same[0].text)
        ]
        random.Random(settings.seed).shuffle(self._mutants)

    def run(self, result: MutationResult, most: int | None) -> MutationResult:
        check = OpResult(result.name, result.label, "", self._baseline.parts)
        if check.status.exit_code is not ExitCode.OK:
            details = "".join(f"\n  {line}" for line in detail_lines(check))
            result.problem = f"not mutated, since its check does not pass ({check.status}){details}"
            result.exit_code = check.status.exit_code
            return result
        fates: dict[int, Fate] = {}
        slowest = max((case.seconds for case in self._baseline.cases), default=0)
        for index, outcome in pool.run_jobs(
            self._attempt,
            range(len(self._mutants)),
            workers=self._settings.jobs,
            stall_s=max(_LEAST_PATIENCE_S, _SLOWDOWN * slowest),
            start=pool.Start.FORK,
            on_progress=lambda *_: self._emit(None),
            wanted=lambda _: not most or result.mutants < most,
        ):
            shutil.rmtree(self._scratch / str(index), ignore_errors=True)
            if isinstance(outcome, Lost) and outcome.kind is Kind.EXCEPTION:
                raise UsageError(f"{self._mutants[index].source}: {outcome.message}")
            # The compiler may crash or hang on a mutant, as the kernel may.
            fates[index], killer = (Fate.KILLED, None) if isinstance(outcome, Lost) else outcome
            if killer is not None:
                self._killers = list(dict.fromkeys([killer, *self._killers]))
            self._tally(result, fates, most)
            self._emit(result)
        if not result.mutants:
            result.problem = "it launches no Triton kernel in which a fault can be planted"
            result.exit_code = ExitCode.UNCHECKED
        return result

    def _tally(self, result: MutationResult, fates: dict[int, Fate], most: int | None) -> None:
        """In the mutants' own order, so that the count does not depend on which ended first."""
        result.killed, result.survivors, result.left_out, dead = 0, [], 0, set[SourceLine]()
        result.untried = len(self._mutants)
        for index in sorted(fates):
            if most and result.mutants == most:
                break
            placed, fate = self._mutants[index], fates[index]
            result.untried -= 1
            if fate is Fate.KILLED:
                result.killed += 1
            if fate is Fate.LEFT_OUT:
                result.left_out += 1
            if fate is Fate.NEVER_COMPILED and (branch := self._uncompiled_branch(placed)):
                dead |= placed.lines(branch.lines)
            if fate in (Fate.SURVIVED, Fate.UNREACHED):
                result.survivors.append(self._survivor(placed, fate))
        result.survivors.sort(
            key=lambda survivor: (survivor.source.file, survivor.source.line, survivor.change)
        )
        result.never_compiled = sorted(dead, key=lambda line: (line.file, line.line))

    def _uncompiled_branch(self, placed: Placed) -> Branch | None:
        """The outermost branch around the mutant that no case compiled."""
        compiled, branches = self._baseline.compiled, placed.mutant.branches
        return next(
            (branch for branch in branches if compiled.isdisjoint(placed.lines(branch.lines))), None
        )

    def _survivor(self, placed: Placed, fate: Fate) -> Survivor:
        if fate is Fate.UNREACHED:
            hint = hints.for_unreached(self._options)
        else:
            launches = self._baseline.integers_at(placed.sources[0].lines)
            hint = hints.for_survivor(placed.mutant, launches)
        return Survivor(placed.source, placed.mutant.change, hint)

    def _attempt(self, index: int, emit: pool.Emit) -> tuple[Fate, int | None]:
        """This runs in a fork. It returns the mutant's fate, and the case that killed it."""
        placed, baseline = self._mutants[index], self._baseline
        mutant, lines = placed.mutant, placed.lines(placed.mutant.statement)
        if (lost := isolation.pending()) and isolation.loss_at(lost.key or ""):
            return Fate.KILLED, None
        runner, unjudged = (
            CaseRunner(op, op.dtypes[0], self._settings, partial(emit, None))
            for op in (self._op, self._op.unjudged)
        )
        with runner.platform.host(self._op):
            edit = bridge.SourceEdit(placed.sources, mutant.text, self._scratch / str(index))
            try:
                changes = edit.changes_code(lines, bridge.find_gpu(self._settings.gpu))
            except Exception:
                return Fate.LEFT_OUT, None
            if not changes:
                if not (branch := self._uncompiled_branch(placed)):
                    return Fate.LEFT_OUT, None
                # A kernel that several ops share has branches that this one can never reach.
                could_reach = self._options or branch.by_size
                return (Fate.UNREACHED if could_reach else Fate.NEVER_COMPILED), None
            if baseline.compiled.isdisjoint(lines):  # folded into other lines
                lines = placed.sources[0].lines
            elif baseline.reached.isdisjoint(lines):
                return Fate.UNREACHED, None
            for at in self._order(lines):
                if self._fails(baseline.cases[at], runner, unjudged):
                    return Fate.KILLED, at
        return Fate.SURVIVED, None

    def _fails(self, case: Passed, runner: CaseRunner, unjudged: CaseRunner) -> bool:
        """Outputs that equal the baseline's bit for bit skip the reference and the judge."""
        if case.bits:
            trial = unjudged.run(case.source, Effort.HASTY)
            if not (trial.findings or trial.unchecked) and bits_of(trial) == case.bits:
                return False
        if case.is_dry and isinstance(case.source, Case):
            trial = dry_run(self._op, case.source, self._settings.gpu)
        else:
            trial = runner.run(case.source, Effort.SURE)
        verdict = triage(self._op, trial)
        return bool(verdict.new or verdict.unchecked)  # either way, `check` would not pass

    def _order(self, lines: frozenset[SourceLine]) -> Iterator[int]:
        cases = self._baseline.cases
        slow = _SLOW_SHARE * sum(case.seconds for case in cases)
        order = dict.fromkeys([*self._killers, *range(len(cases))])
        for at in sorted(order, key=lambda at: cases[at].seconds > slow):
            if (reached := cases[at].reached) is None or not reached.isdisjoint(lines):
                yield at
