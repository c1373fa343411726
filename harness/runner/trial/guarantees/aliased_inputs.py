"""The op is right when one tensor is passed as two inputs. The builder's sample has them so."""

from dataclasses import replace
from typing import Final

from kernelgauge.generate.copies import tensors
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.op import Op
from kernelgauge.runner.trial.guarantees.probe import Probe
from kernelgauge.runner.trial.records import Trial

BREACH: Final = "With one tensor passed as two inputs"


def vary(op: Op, case: Case, index: int) -> Case:
    """One of the two may be declared contiguous."""
    return replace(case, specs=tuple(replace(one, layout=PLAIN.layout) for one in case.specs))


def test(probe: Probe) -> Trial | None:
    given = tensors(probe.sample.steps[0]).values()
    return probe.judged() if len(set(map(id, given))) < len(given) else None
