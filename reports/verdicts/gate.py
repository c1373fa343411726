"""Decide which of the figures that got worse stop a change, by the team's policy."""

from collections.abc import Sequence
from dataclasses import replace

from kernelgauge.reports.store.metrics import PREDICT_TIME
from kernelgauge.reports.store.policy import ADVISORY, OFF, Policy, Rule
from kernelgauge.reports.store.series import TIME_METRICS, Series
from kernelgauge.reports.verdicts.outcome import Row, Verdict
from kernelgauge.reports.verdicts.pairs import Thresholds


def thresholds_of(policy: Policy, given: float | None, default: float) -> Thresholds:
    """The threshold of each time: the command line's, or else the policy's, or else the default."""

    def threshold(series: Series) -> float:
        if given is not None:
            return given
        rule = policy.rule_for(series)
        return rule if isinstance(rule, float) else default

    return threshold


def apply_policy(rows: Sequence[Row], policy: Policy) -> tuple[list[Row], list[str]]:
    """The rows that are judged, and a note if the policy leaves out others."""
    timed = {
        row.series.call: row
        for row in rows
        if row.series.metric == TIME_METRICS["device"]
        and row.verdict in (Verdict.UNCHANGED, Verdict.IMPROVED)
    }
    judged = []
    for row in rows:
        rule = policy.rule_for(row.series)
        if rule == OFF:
            continue
        if row.lost and rule == ADVISORY:
            row = replace(row, lost=False)
        elif row.stands and (advice := _advice(row, rule, timed.get(row.series.call), policy)):
            row = replace(row, verdict=Verdict.ADVISORY, advice=advice)
        judged.append(row)
    off = len(rows) - len(judged)
    return judged, [f"the policy leaves {off:,} series unjudged"] if off else []


def _advice(row: Row, rule: Rule | None, time: Row | None, policy: Policy) -> str:
    """Why a regression is only advisory. The text is empty if it fails the gate."""
    series = row.series
    if rule == ADVISORY:
        return "the policy makes it advisory"
    if row.exact and isinstance(rule, float) and row.change is not None and abs(row.change) <= rule:
        return f"within the policy's {100 * rule:g}%"
    if time and series.metric in PREDICT_TIME:
        if not policy.is_other_card(series.target, time.hardware):
            return f"the device time is {time.verdict}, which outranks it"
    return ""
