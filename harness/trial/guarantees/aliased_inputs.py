"""The op is right when one tensor is passed as two inputs. The builder's sample has them so."""

from typing import Final

from kernelgauge.generate.copies import tensors
from kernelgauge.model.case import Case
from kernelgauge.model.op import Op
from kernelgauge.trial.guarantees.probe import Probe, with_contiguous_inputs
from kernelgauge.trial.records import Trial

BREACH: Final = "With one tensor passed as two inputs"


def vary(op: Op, case: Case, index: int) -> Case:
    """One of the two may be declared contiguous."""
    return with_contiguous_inputs(case)


def test(probe: Probe) -> Trial | None:
    given = tensors(probe.sample.steps[0]).values()
    return probe.judged() if len(set(map(id, given))) < len(given) else None
