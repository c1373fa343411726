"""What a report rests on: what was measured, what was emulated or counted, and what was not."""

from collections import defaultdict
from dataclasses import dataclass

from kernelgauge.reports.render.words import names
from kernelgauge.reports.store.series import hardware_of
from kernelgauge.reports.verdicts.outcome import Outcome

_MODES = {
    "hardware": "checked on a GPU",
    "emulated": "checked in the emulator, not on a GPU",
    "native": "checked on the CPU, with no Triton launch",
}


@dataclass(frozen=True)
class ReportCoverage:
    measured: tuple[str, ...]
    modelled: tuple[str, ...]
    left_out: tuple[str, ...]  # unlike the outcome's `unchecked`, these leave the exit code alone


def coverage_of(outcome: Outcome) -> ReportCoverage:
    ops_by_clock, ops_by_mode = defaultdict(list), defaultdict(list)
    for run in outcome.latest:
        for timing in run.timings:
            ops_by_clock[timing.clock, hardware_of(run.machine, timing.clock)].append(timing.op)

    left_out = []
    if not outcome.checks:
        left_out.append("the runs hold no correctness checks")
    if not any(clock == "device" for clock, _ in ops_by_clock):
        left_out.append("no time was taken with a GPU's own clock")
    for check in (checked.check for checked in outcome.checks):
        if check.status in ("passed", "failed", "known"):
            ops_by_mode[check.mode].append(check.op)
            left_out += [f"{check.op}: {reason}" for reason in check.unchecked]
        elif check.status == "skipped":
            left_out += [f"{check.op}: {reason}" for reason in check.unchecked or ["skipped"]]

    measured, modelled = [], []
    for (clock, hardware), ops in ops_by_clock.items():
        what = "host time with launches stubbed" if clock == "host" else f"{clock} time"
        measured.append(f"{what} on {hardware}: {names(ops)}")
    for mode, ops in ops_by_mode.items():
        sentence = f"{_MODES.get(mode, mode)}: {names(ops)}"
        if mode == "emulated":
            modelled.append(sentence)
        else:
            measured.append(sentence)
    if counted := [cost.op for run in outcome.latest for cost in run.costs]:
        modelled.append(f"costs counted from a dry run and the compiler: {names(counted)}")
    return ReportCoverage(tuple(measured), tuple(modelled), tuple(dict.fromkeys(left_out)))
