"""From files to an outcome: for two runs, or for a history."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.history import (
    ACCEPTED_FOLDER,
    EXACT,
    NIGHT,
    Digester,
    History,
    Lane,
    Night,
    check_key,
    load_history,
)
from kernelgauge.reports.store.metrics import plural
from kernelgauge.reports.store.policy import Policy
from kernelgauge.reports.store.runfile import read_run
from kernelgauge.reports.store.schema import KERNEL, UNREACHED, Run, Timing
from kernelgauge.reports.store.series import Series, hardware_of, process_times, series_of
from kernelgauge.reports.store.stale import unread_last_runs
from kernelgauge.reports.store.waivers import read_accepted
from kernelgauge.reports.verdicts import correctness, gate, missing, pairs, trends
from kernelgauge.reports.verdicts.costs import judge_costs
from kernelgauge.reports.verdicts.limits import judge_limits
from kernelgauge.reports.verdicts.outcome import (
    RECENT,
    Checked,
    Outcome,
    Row,
    TrackedFinding,
    Verdict,
    version_changes,
)
from kernelgauge.reports.verdicts.pairs import Thresholds
from kernelgauge.reports.verdicts.renames import WorkloadName, follow_renames, renamed_series
from kernelgauge.reports.verdicts.waiving import Waivers

REMEMBERED = timedelta(days=90)
NO_POLICY = Policy()

Tracks = dict[Series, tuple[list[Run], list[Any]]]


@dataclass
class _Draft:
    rows: list[Row] = field(default_factory=list)
    problems: list[TrackedFinding] = field(default_factory=list)
    checks: list[Checked] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def finish(self, policy: Policy, **facts: Any) -> Outcome:
        states = ["new", "standing", "known", "fixed"]
        problems = tuple(sorted(self.problems, key=lambda problem: states.index(problem.state)))
        outcome = Outcome(problems=problems, checks=tuple(self.checks), **facts)
        rows, notes = gate.apply_policy(self.rows, policy)
        rows = missing.unless_failing(rows, {problem.op for problem in outcome.failures})
        return replace(
            outcome,
            rows=tuple(sorted(rows, key=lambda row: row.rank)),
            unchecked=tuple(dict.fromkeys([*self.unchecked, *missing.lost_sentences(rows)])),
            notes=tuple(dict.fromkeys([*self.notes, *notes])),
        )


@dataclass(frozen=True)
class _GateRules:
    policy: Policy
    thresholds: Thresholds
    waivers: Waivers


def compare_runs(
    base_path: Path, new_path: Path, threshold: float | None = None, policy: Policy = NO_POLICY
) -> Outcome:
    thresholds = gate.thresholds_of(policy, threshold, pairs.DEFAULT_THRESHOLD)
    threshold = _threshold(threshold, pairs.DEFAULT_THRESHOLD)
    base, whole = read_run(base_path), read_run(new_path)
    skipped, draft = base.unreached | whole.unreached, _Draft()
    base, new = _without(base, skipped), _without(whole, whole.unreached)
    digester, nights = Digester(), []
    for run, path in ((base, base_path), (new, new_path)):
        # The user has named these two, whatever their cards, their shards and their ops.
        machine = replace(run.machine, gpu=new.machine.gpu)
        digest = digester.digest(replace(run, machine=machine, shard="", selection=""), path)
        nights.append(Night([digest], dict(digest.figures)))
    renamed = follow_renames(nights)[-1]
    rules = _GateRules(policy, thresholds, Waivers(policy.waivers, renamed))
    for lane in dict.fromkeys([*nights[1].figures, *nights[0].figures]):
        if lane.family in EXACT:
            _judge_lane(draft, lane, nights, [new], rules, set())
    _judge_notes(draft, new.machine.gpu, nights)
    _compare_times(draft, base, new, rules, renamed)
    old_gaps = set(_gaps(base))
    for gap in _gaps(new):
        (draft.notes if gap in old_gaps else draft.unchecked).append(gap)
    if skipped and (changes := version_changes(base, new)):
        draft.unchecked.append(
            f"{plural(len(skipped), 'op')} skipped as unchanged, though the runs differ in "
            + ", ".join(changes)
        )
    is_idle = all(row.before is None or row.after is None for row in draft.rows)
    is_waived = any(row.accepted for row in draft.rows)
    if is_idle and not (draft.checks or skipped or is_waived):
        draft.unchecked.append("the two runs have no figure in common, so nothing was compared")
    draft.notes += [*_rename_notes(renamed), *_remarks(whole)]
    draft.notes += [f"the runs differ in {change}" for change in version_changes(base, new)]
    return draft.finish(
        policy,
        comparison=True,
        run_count=2,
        threshold=threshold,
        latest=(new,),
        limits=tuple(judge_limits(nights, nights[1:])),
        base=base,
    )


def _rename_notes(renamed: Mapping[WorkloadName, WorkloadName]) -> Iterator[str]:
    for old, new in renamed.items():
        if old.op != new.op:
            yield f"{new.op} is compared with {old.op}, whose place it takes"
        if old.params != new.params:
            yield f"{new.op}: the workload {new.params} is compared with {old.params}"


def _without(run: Run, ops: set[str]) -> Run:
    parts = {name: getattr(run, name) for name in ("timings", "costs", "notes", "checks")}
    kept: dict[str, Any] = {k: tuple(r for r in v if r.op not in ops) for k, v in parts.items()}
    return replace(run, **kept)


def assess_folder(
    source: Path,
    threshold: float | None = None,
    branch: str | None = None,
    ignore: Path | None = None,
    shards_pending: bool = False,
    policy: Policy = NO_POLICY,
) -> Outcome:
    """Judge a history of runs.

    `shards_pending` is for the report that one shard makes, when the others may not have finished.
    """
    thresholds = gate.thresholds_of(policy, threshold, trends.DEFAULT_THRESHOLD)
    threshold = _threshold(threshold, trends.DEFAULT_THRESHOLD)
    history = load_history(source, branch, ignore)
    skipped = list(history.skipped)
    accepted = read_accepted(source / ACCEPTED_FOLDER, skipped)
    renames = follow_renames(history.nights)
    renamed = {old: new for of_night in renames for old, new in of_night.items()}
    rules = _GateRules(policy, thresholds, Waivers([*policy.waivers, *accepted], renamed))
    unread = list(unread_last_runs(history))
    draft = _Draft(unchecked=list(unread), notes=list(_rename_notes(renames[-1])))
    lanes, current = _lanes_in_service(draft, history)
    full = {id(night): [read_run(file.path) for file in night.files] for night in current}
    for lane, nights in lanes.items():
        # A series that has moved to other hardware, as in a pool of runners, is not missing.
        moved = {
            key
            for other, theirs in lanes.items()
            if other.family == lane.family and nights[-1].end - theirs[-1].end <= NIGHT
            for key in theirs[-1].figures.get(other, ())
        }
        _judge_lane(draft, lane, nights, full[id(nights[-1])], rules, moved)
    for gpu in dict.fromkeys(night.run.machine.gpu for night in current):
        on_this_gpu = [night for night in history.nights if night.run.machine.gpu == gpu]
        _judge_notes(draft, gpu, on_this_gpu)
    newest = {night.run.machine.gpu: night for night in current}
    for night in current:
        runs = full[id(night)]
        stale = night is not newest[night.run.machine.gpu]
        for run in runs:
            has_last_checks = lanes.get(Lane("checks", run.machine.gpu), [None])[-1] is night
            checks = run.checks if has_last_checks else ()
            draft.unchecked += _gaps(replace(run, notes=() if stale else run.notes, checks=checks))
            if not stale:
                draft.notes += _remarks(run)
        if night.absent_shards and not stale:
            sentence = f"the last run lacks shard {', '.join(night.absent_shards)}"
            (draft.notes if shards_pending else draft.unchecked).append(sentence)
    if not (draft.rows or draft.checks or draft.problems or history.nights[-1].unreached):
        draft.unchecked.append("the runs hold no figure and no check")
    return draft.finish(
        policy,
        run_count=len(history.nights),
        times=[night.run.time for night in history.nights],
        threshold=threshold,
        latest=tuple(run for runs in full.values() for run in runs),
        limits=tuple(judge_limits(history.nights, current)),
        skipped=tuple(skipped),
        unread=tuple(unread),
    )


def _threshold(threshold: float | None, default: float) -> float:
    if threshold is not None and not 0 <= threshold < math.inf:
        raise ReportError(f"the threshold must be zero or more, not {threshold}")
    return default if threshold is None else threshold


def _lanes_in_service(
    draft: _Draft, history: History
) -> tuple[dict[Lane, list[Night]], list[Night]]:
    """The lanes whose hardware is in service, and the last night of each, oldest first."""
    lanes = {}
    for lane, nights in history.lanes().items():
        if history.in_service(nights[-1]):
            lanes[lane] = nights
            for before, after in pairwise(nights[-RECENT:]):
                draft.notes += [
                    f"{change} on {after.run.time:%Y-%m-%d}"
                    for change in version_changes(before.run, after.run)
                ]
        else:
            draft.rows += _retired(history, lane, nights)
            what = lane.family if lane.family in EXACT else "times"
            where = f" on {lane.hardware}" if lane.hardware else ""
            draft.notes.append(f"{what}{where} end on {nights[-1].end:%Y-%m-%d} and are not judged")
    last = {id(nights[-1]) for nights in lanes.values()} | {id(history.nights[-1])}
    return lanes, [night for night in history.nights if id(night) in last]


def _retired(history: History, lane: Lane, nights: Sequence[Night]) -> Iterator[Row]:
    """Times from hardware that is out of service keep their charts for a while, as `missing`."""
    if lane.family in EXACT or history.nights[-1].end - nights[-1].end > REMEMBERED:
        return
    draft = _Draft()
    rules = _GateRules(NO_POLICY, lambda _: trends.DEFAULT_THRESHOLD, Waivers())
    _judge_lane(draft, lane, nights, (), rules, set())
    for row in draft.rows:
        reason = f"this hardware was last seen on {nights[-1].end:%Y-%m-%d}, as {row.verdict}"
        if row.verdict is not Verdict.MISSING:
            yield replace(row, verdict=Verdict.MISSING, reason=reason)


def _tracks(nights: Sequence[Night], lane: Lane) -> Tracks:
    """The runs and the figures of each series. Nights with the same series are taken together."""
    tracks: Tracks = defaultdict(lambda: ([], []))
    for keys, group in groupby(nights, key=lambda night: list(night.figures.get(lane, ()))):
        alike = list(group)
        runs = [night.run for night in alike]
        columns = zip(*(night.figures.get(lane, {}).values() for night in alike), strict=True)
        for key, figures in zip(keys, columns, strict=True):
            tracks[key][0].extend(runs)
            tracks[key][1].extend(figures)
    return tracks


def _judge_lane(
    draft: _Draft,
    lane: Lane,
    nights: Sequence[Night],
    latest: Sequence[Run],
    rules: _GateRules,
    moved: set[Series],
) -> None:
    tracks = _tracks(nights, lane)
    present = {key: tracks[key] for key in nights[-1].figures.get(lane, ())}
    skipped = nights[-1].unreached
    # An op that `--changed` skipped keeps the figures of the last night on which it ran.
    for night in reversed(nights[:-1]):
        if not skipped:
            break
        present |= {key: tracks[key] for key in night.figures.get(lane, ()) if key.op in skipped}
        skipped &= night.unreached
    recent = {id(night.run) for night in nights[-RECENT:]}
    for key, (runs, figures) in tracks.items():
        if key in present or key in moved:
            continue
        rows = missing.missing_rows(lane, key, runs[-1], figures[-1])
        if missing.is_owed(key) and missing.should_have_run(runs, nights[-1]):
            rows = (missing.as_lost(row, runs[-1], rules.waivers) for row in rows)
        for row in rows:
            if id(runs[-1]) in recent or (row.lost and not row.accepted):
                draft.rows.append(row)
    if lane.family == "costs":
        draft.rows += judge_costs(lane.hardware, present, rules.waivers, rules.policy)
    elif lane.family == "checks":
        in_full = {check_key(check): check for run in latest for check in run.checks}
        for key, (runs, checks) in present.items():
            checks[-1] = in_full.get(key, checks[-1])
            states = [correctness.findings_of(check) for check in checks]
            cleared = correctness.cleared_in(checks)
            draft.problems += correctness.judge_findings(
                key.op, lane.hardware, runs, states, cleared
            )
            margins = [check.margin for check in checks if check.margin is not None]
            creep = correctness.creep_of(checks)
            draft.checks.append(Checked(checks[-1], lane.hardware, creep, margins))
    else:
        draft.rows += trends.judge_trends(
            lane.family, lane.hardware, present, rules.thresholds, rules.waivers
        )


def _judge_notes(draft: _Draft, gpu: str, nights: Sequence[Night]) -> None:
    """Findings of the benchmarks, such as a kernel that does not compile for a target."""
    notes = [[note for file in night.files for note in file.run.notes] for night in nights]
    ops = dict.fromkeys(note.op for some in notes for note in some if note.level == "finding")
    if not ops:
        return
    measured = [
        {key.op for lane, keys in night.figures.items() if lane.family != "checks" for key in keys}
        for night in nights
    ]
    # An op that fails its check is not timed either. That must not be reported as a second finding.
    reported = {(old.op, old.hardware, old.state, old.finding.kind) for old in draft.problems}
    unreached = [night.unreached for night in nights]
    for op in ops:
        ran = [at for at, skipped in enumerate(unreached) if op not in skipped]
        states = {at: correctness.findings_in([n for n in notes[at] if n.op == op]) for at in ran}
        known = [state if state or op in measured[at] else None for at, state in states.items()]
        draft.problems += [
            problem
            for problem in correctness.judge_findings(
                op, gpu, [nights[at].run for at in ran], known
            )
            if (op, gpu, problem.state, problem.finding.kind) not in reported
        ]


def _compare_times(
    draft: _Draft, base: Run, new: Run, rules: _GateRules, renamed: dict[WorkloadName, WorkloadName]
) -> None:
    for clock in dict.fromkeys(timing.clock for timing in (*new.timings, *base.timings)):
        before = {renamed_series(key, renamed): own for key, own in _timings(base, clock).items()}
        after = _timings(new, clock)
        was, now = hardware_of(base.machine, clock), hardware_of(new.machine, clock)
        if before and after and was != now:
            count = plural(sum(key.subject == KERNEL for key in after), f"{clock} time")
            sentence = f"{count} not compared: the hardware differs ({was}, then {now})"
            # Host time is the weakest evidence, and CI hands out whatever CPU is free.
            (draft.notes if clock == "host" else draft.unchecked).append(sentence)
            continue
        for row in pairs.judge_pairs(clock, now, before, after, rules.thresholds):
            draft.rows.append(_unless_waived(row, base, new, rules) if row.stands else row)
        for key, timing in (before | after).items():
            if key.subject == KERNEL and (key in before) != (key in after):
                seconds = median(process_times(timing))
                if key in after:
                    row = Row(series=key, hardware=now, verdict=Verdict.NEW, after=seconds)
                else:
                    row = Row(series=key, hardware=was, verdict=Verdict.MISSING, before=seconds)
                    row = missing.as_lost(row, base, rules.waivers) if missing.is_owed(key) else row
                draft.rows.append(row)


def _unless_waived(row: Row, base: Run, new: Run, rules: _GateRules) -> Row:
    assert row.before is not None and row.after is not None
    times, tolerance = [row.before, row.after], rules.thresholds(row.series)
    if waived := rules.waivers.find(row, [base, new], times, tolerance):
        return replace(row, accepted=waived.reason)
    return rules.waivers.with_limit(row)


def _timings(run: Run, clock: str) -> dict[Series, Timing]:
    return {
        series_of(timing): timing
        for timing in run.timings
        if timing.clock == clock and process_times(timing)
    }


def _gaps(run: Run) -> Iterator[str]:
    for check in run.checks:
        if check.status not in ("passed", "failed", "known", "skipped"):
            why = "; ".join(check.unchecked) or check.status
            yield _about(why, check.op, check.dtype)
    for note in run.notes:
        if note.level not in ("finding", "info"):
            yield _about(note.message, note.op, note.dtype, note.workload)


def _remarks(run: Run) -> Iterator[str]:
    if skipped := run.unreached:
        yield f"{plural(len(skipped), 'op')} skipped, which the change cannot reach"
    for note in run.notes:
        if note.level == "info" and note.kind != UNREACHED:
            yield _about(note.message, note.op)
    for timing in run.timings:
        for flag in timing.flags:
            yield _about(flag, timing.op, timing.subject, timing.phase, timing.dtype)


def _about(sentence: str, *parts: str) -> str:
    subject = " · ".join(filter(None, parts))
    return f"{subject}: {sentence}" if subject else sentence
