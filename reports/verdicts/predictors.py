"""Decide whether a worse cost stops a change. With no device time, a cost only predicts one.

Tuning and the error of an estimate gate nothing. Nor does a trade, where one predictor is worse and
another is clearly better. A cliff is traded only for the end of a steeper one. No time is
predicted: the factors here only rank changes against each other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgauge.reports.store.metrics import format_value, metric_of
from kernelgauge.reports.store.schema import Cost
from kernelgauge.reports.verdicts.pairing import sign_of

_MOVED = ("bytes_read", "bytes_written")
_WIDTHS = ("access_width", "store_width")
_SAMPLED = (*_MOVED, "bytes_requested", "flops", "instructions")
# The factor from which a change is a cliff, with the steepest kind first.
_CLIFFS = {
    "fill": 2.5,
    "tensor_cores": 8,  # the factor of losing them altogether
    **dict.fromkeys(_MOVED, 1.25),  # of both together, which is another pass over some tensor
    "pipeline": 2,
    "float64": 2,
    "flops": 2,
    **dict.fromkeys(_WIDTHS, 2),  # the factor of a quarter of the width, or less
    "spills": 2,
    "bytes_requested": 2,
    "launches": 2,  # the factor of any further launch
}
_TRADED = (*_CLIFFS, "instructions")
_MOSTLY_IDLE = 0.4  # of the card's SMs at work
# Filling this much more of the card is worth a launch and a pass, as in a split of K.
_FULLER = 1.5
_CLEARLY_BETTER = 1.1
# Loops are sampled too, and a survey does not measure that error.
_LEAST_ERROR = 0.1
# A workspace can be traded for speed while it adds no more than this to the call's own tensors.
_SMALL_WORKSPACE = 1.25

_TUNING = {
    "registers": "only if a kernel spills or no longer fits",
    "shared_memory": "only if a kernel spills or no longer fits",
    "bytes_requested": "only when it doubles",
    "fill": "only when most of the card goes idle",
    "pipeline": "only when the pipeline is lost",
}


@dataclass(frozen=True)
class CostChange:
    old: Cost
    new: Cost
    # These are added to the two figures before they are set in proportion.
    old_others: float = 0.0
    new_others: float = 0.0

    @property
    def metric(self) -> str:
        return self.new.metric

    def undone(self) -> "CostChange":
        return CostChange(self.new, self.old, self.new_others, self.old_others)

    @property
    def factor(self) -> float:
        """How steep it is: over 1 for the worse, and under 1 for the better."""
        before, after = self.old.value + self.old_others, self.new.value + self.new_others
        if self.new.worse == "lower":
            before, after = after, before
        low, high = sorted((before, after))
        if low == high:
            return 1
        if self.metric == "tensor_cores":
            factor = 1.5 if low else 8
        elif self.metric == "pipeline":
            factor = 2 if low == 1 else 1
        elif self.metric == "launches" or not low:
            factor = 2
        elif self.metric in ("spills", "float64"):
            factor = min(high / low, 2)
        elif self.metric in _WIDTHS:
            factor = min(math.sqrt(high / low), 2)
        else:
            factor = high / low
        return factor if after > before else 1 / factor

    @property
    def is_cliff(self) -> bool:
        if self.metric == "fill" and self.new.value > _MOSTLY_IDLE:
            return False
        return self.factor >= _CLIFFS.get(self.metric, math.inf)

    @property
    def is_within_error(self) -> bool:
        old, new = self.old, self.new
        if self.metric not in _SAMPLED or not (old.estimate or new.estimate):
            return False
        error = max(math.hypot(old.error, new.error), _LEAST_ERROR * min(old.value, new.value))
        return abs(new.value - old.value) <= error


# Every figure of one call in two runs. The old one is None for a figure that is new.
Call = Sequence[tuple[Cost | None, Cost]]


def harmless(old: Cost, new: Cost) -> str:
    """Why a worse figure gates nothing, whatever else changed. It is empty if the figure may."""
    change = CostChange(old, new)
    if new.metric in _TUNING and not change.is_cliff:
        return f"tuning moves this, and it gates {_TUNING[new.metric]}"
    if new.metric == "instructions" and old.tiling != new.tiling:
        return "tuning moves this, and it gates only while the tiles stay the same"
    if new.harmless and new.value <= new.harmless:
        return "the card can issue that many while it waits for memory or its tensor cores"
    return "within the error of the estimate" if change.is_within_error else ""


def explained(old: Cost, new: Cost, call: Call) -> str:
    """What else in the call makes up for a worse figure. It is empty if nothing does."""
    loss = _in_call(old, new, call)
    if loss.metric == "compiles":
        return _bounded_compiles(call)
    if loss.metric == "flops" and (reason := _free_flops(loss, call)):
        return reason
    if loss.metric in _MOVED and loss.factor <= 1:
        return "a trade: the bytes read and written together did not grow"
    is_workspace = loss.metric == "peak_allocation" and loss.factor <= _SMALL_WORKSPACE
    if not (loss.metric in _TRADED or is_workspace):
        return ""
    gains = {}  # by target
    for before, after in call:
        if before is not None and _pays_for(_in_call(before, after, call), loss):
            gains[after.target] = (before, after)
    # A figure of the whole call costs time on every card, so every card must gain.
    targets = [new.target]
    if not new.target:
        targets = [cost.target for _, cost in call if cost.target and cost.metric in _TRADED]
    if "" not in gains and not (targets and all(target in gains for target in targets)):
        return ""
    before, after = gains.get("") or gains[targets[0]]
    figures = " → ".join(format_value(cost.value, cost.metric) for cost in (before, after))
    return f"a trade for {metric_of(after.metric).label} {figures}"


def _in_call(old: Cost, new: Cost, call: Call) -> CostChange:
    """Bytes that are read or written count with the other kind, and a workspace with both."""
    moved = [(before, after) for before, after in call if before and after.metric in _MOVED]
    if new.metric == "peak_allocation":
        tensors = sum(after.least or 0 for _, after in moved)
        return CostChange(old, new, tensors, tensors)
    for before, after in moved:
        if new.metric in _MOVED and after.metric != new.metric:
            return CostChange(old, new, before.value, after.value)
    return CostChange(old, new)


def _bounded_compiles(call: Call) -> str:
    for old, new in call:
        if new.metric == "compile_growth" and new.value <= (old.value if old else 0):
            return "no more of them grow with a size"
    return ""


def _free_flops(loss: CostChange, call: Call) -> str:
    """FLOPs count an `exp` as one and masked lanes in full, so instructions outrank them."""
    for old, new in call:
        if new.metric == "dot_flops" and old and new.value > _CLEARLY_BETTER * old.value:
            return ""
    for old, new in call:
        if new.metric == "instructions" and old:
            if sign_of(old, new) != 1:
                return f"the machine instructions for {new.target} did not grow"
            if old.tiling != new.tiling and not loss.is_cliff:
                return "tuning moves this, and it gates only when it doubles"
    return ""


def _pays_for(gain: CostChange, loss: CostChange) -> bool:
    if gain.metric not in _TRADED or sign_of(gain.old, gain.new) != -1 or gain.is_within_error:
        return False
    if (gain.metric, loss.metric) == ("flops", "instructions"):
        return False
    undone = gain.undone()
    if undone.factor < max(_CLEARLY_BETTER, math.sqrt(loss.factor)):
        return False
    if not loss.is_cliff:
        return True
    ends_a_cliff = undone.factor >= _FULLER if gain.metric == "fill" else undone.is_cliff
    steepest_first = list(_CLIFFS)
    return ends_a_cliff and steepest_first.index(gain.metric) < steepest_first.index(loss.metric)
