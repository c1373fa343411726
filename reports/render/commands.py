"""The shell commands that a report suggests. Each can be pasted as it is."""

import shlex
from collections.abc import Sequence

from kernelgauge.reports.render.invocation import Invocation
from kernelgauge.reports.render.words import short
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.verdicts.outcome import Onset, Outcome


def target_of(runs: Sequence[Run], op: str) -> str:
    """The op as a TARGET. It is empty for pytest-benchmark's runs, whose tests are not ops."""
    runs = [run for run in runs if not run.machine.runtime]
    if not runs:
        return ""
    targets = [run.targets[op] for run in runs if op in run.targets]
    for run in runs:
        for check in run.checks:
            if check.op == op and check.file:
                is_whole_file = check.status == "error" and not check.dtype  # its import failed
                targets.append(check.file if is_whole_file else f"{check.file}::{op}")
    target = targets[0] if targets else op
    return f"./{target}" if target.startswith("-") else target


def rerun(command: str, runs: Sequence[Run], op: str) -> str:
    """`check` or `bench`, for one op alone. A check gets the seed that its run had."""
    target = target_of(runs, op)
    if not target:
        return ""
    arguments = ["kernelgauge", command, target]
    seeds = [run.seed for run in runs if any(check.op == op for check in run.checks)]
    if command == "check" and seeds and seeds[-1]:
        arguments += ["--seed", str(seeds[-1])]
    return shlex.join(arguments)


def bisect(outcome: Outcome, op: str, onset: Onset | None, metric: str = "") -> str:
    """Finds the commit of a finding, or of a metric's regression. Empty if there is no range."""
    target = target_of(outcome.latest, op)
    if outcome.base is not None:
        new = outcome.latest[-1]
        if outcome.base.dirty or new.dirty:
            return ""
        good, bad = outcome.base.commit, new.commit
    elif onset is None or onset.drift:
        return ""
    else:
        good, bad = onset.after_commit, onset.by_commit
    if not (target and good and bad) or good == bad:
        return ""
    arguments = ["kernelgauge", "bisect", target, "--good", short(good), "--bad", short(bad)]
    if metric:
        arguments += ["--metric", metric]
    return shlex.join(arguments)


def accept(outcome: Outcome, invocation: Invocation, op: str) -> str:
    """Declares that an op's regressions, or the loss of its series, are intended."""
    inputs = [f"./{path}" if path.startswith("-") else path for path in invocation.inputs]
    if outcome.comparison:
        arguments = ["compare", *(inputs or ["BASE.json", "NEW.json"]), *invocation.options]
        arguments += ["--waive", op, "--reason", "WHY"]
    else:
        arguments = ["accept", *(inputs or ["HISTORY_DIR"]), *invocation.options]
        if op.startswith("-"):
            arguments += ["--reason", "WHY", "--", op]
        else:
            arguments += [op, "--reason", "WHY"]
    return shlex.join(["kernelgauge", *arguments])
