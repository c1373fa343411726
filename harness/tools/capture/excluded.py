"""Keep a fault in the check that narrowing has taken out of the params.

A range or a list cannot follow every rule, so narrowing also leaves out cases at which nothing
raises. If the kernel is wrong in one of those, it becomes an entry of `cases`.
"""

import itertools
from typing import Final

from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Case
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.tools.capture.trying import Params, Trying

_DRAWN: Final = 60  # cases of the wide declaration
_MOST_JUDGED: Final = 16
_MOST_WORK: Final = 1.0  # in units of `work_of`, for one case


def _is_declared(op: Op, params: Params) -> bool:
    in_range = all(value in op.params[name] for name, value in params.items())
    return in_range and holds(op.where, params)


def keep_excluded_fault(trying: Trying, wide: Op) -> None:
    """`wide` is the draft's op from before its params were narrowed."""
    trying.declare()
    drawn = [
        dict(case.params) for case in itertools.islice(Schedule(wide, trying.dtype, 0), _DRAWN)
    ]
    judged: list[Params] = []
    for params in (*drawn, *trying.taken()):
        if params in judged or _is_declared(trying.op, params):
            continue
        if trying.costs_more(params, _MOST_WORK) is not False or trying.refusal(params):
            continue
        if finding := trying.silent_finding(Case(params, trying.dtype)):
            trying.add_case(params)
            trying.draft.remark(
                "cases=",
                "The first case lies outside the params. The op accepts it, and fails there with "
                f"a finding of kind {finding.kind}.",
            )
            return
        judged.append(params)
        if len(judged) == _MOST_JUDGED:
            return
