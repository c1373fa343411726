"""Decide which of the figures that got worse stop a change, by the team's policy."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgauge.reports.store.metrics import PREDICT_TIME, TUNED, format_value
from kernelgauge.reports.store.policy import ADVISORY, OFF, Policy, Rule
from kernelgauge.reports.store.series import TIME_METRICS, Series
from kernelgauge.reports.verdicts.costs import ROUNDING
from kernelgauge.reports.verdicts.outcome import Row, Verdict
from kernelgauge.reports.verdicts.pairs import Thresholds

_Call = tuple[str, str, str, str]


def thresholds_of(policy: Policy, given: float | None, default: float) -> Thresholds:
    """For times. The command line's counts first, and then the policy's."""

    def threshold(series: Series) -> float:
        rule = policy.rule_for(series)
        return given if given is not None else rule if isinstance(rule, float) else default

    return threshold


def apply_policy(
    rows: Sequence[Row], policy: Policy, thresholds: Thresholds
) -> tuple[list[Row], list[str]]:
    """The rows that are judged, and a note if the policy leaves out others."""
    timed = {
        _call(row.series): row
        for row in rows
        if row.series.metric == TIME_METRICS["device"]
        and row.verdict in (Verdict.UNCHANGED, Verdict.IMPROVED)
    }
    judged = []
    for row in rows:
        if (rule := policy.rule_for(row.series)) == OFF:
            continue
        if row.stands and (advice := _advice(row, rule, timed.get(_call(row.series)), policy)):
            row = replace(row, verdict=Verdict.ADVISORY, advice=advice)
        judged.append(_waived(row, policy, thresholds) if row.stands else row)
    off = len(rows) - len(judged)
    return judged, [f"the policy leaves {off:,} series unjudged"] * bool(off)


def _call(series: Series) -> _Call:
    return series.op, series.workload, series.dtype, series.phase


def _advice(row: Row, rule: Rule | None, time: Row | None, policy: Policy) -> str:
    """Why a regression gates nothing. Empty if it does."""
    series = row.series
    if rule == ADVISORY:
        return "the policy makes it advisory"
    if rule is None and series.metric in TUNED:
        return "tuning moves this, and is stopped only if a kernel spills or no longer fits"
    if row.exact and isinstance(rule, float) and row.change is not None and abs(row.change) <= rule:
        return f"within the policy's {100 * rule:g}%"
    if time and series.metric in PREDICT_TIME:
        if not policy.is_other_card(series.target, time.hardware):
            return f"the device time is {time.verdict}, which outranks it"
    return ""


def _waived(row: Row, policy: Policy, thresholds: Thresholds) -> Row:
    assert row.before is not None and row.after is not None
    worse = math.copysign(1, row.after - row.before)
    for waiver in policy.waivers.values():
        level = waiver.levels.get(row.series.name)
        if level is None or not (row.exact or waiver.hardware == row.hardware):
            continue
        slack = max(row.slack, ROUNDING * level) if row.exact else level * thresholds(row.series)
        # Once the level is the base, a further change is a new one, however small.
        if worse * (row.after - level) <= slack and worse * (level - row.before) > slack / 2:
            return replace(row, accepted=waiver.reason)
        if worse * (level - row.before) > slack:
            beyond = f"beyond the {format_value(level, row.series.metric)} that a waiver allows"
            row = replace(row, reason="; ".join(filter(None, [row.reason, beyond])))
    return row
