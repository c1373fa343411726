"""Take the pieces to the judge, in the order in which their calls ended."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from kernelgauge.check.models.excerpts import OUTPUT, key_of_output
from kernelgauge.check.models.failures import context_of, error_of, heading
from kernelgauge.check.models.pairing import have_one_form, relative_distance, unpair
from kernelgauge.check.models.pieces import ModelPair, Piece, twin_of
from kernelgauge.check.models.probing import (
    ExcerptFacts,
    draws_other_numbers,
    facts_of,
    ran_the_same_code,
    real_call,
)
from kernelgauge.check.models.recording import ModuleCall
from kernelgauge.check.models.report import ROOT, ModuleRounding, ModulesReport
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.numerics import as_numbers
from kernelgauge.model.errors import (
    DeclarationError,
    KernelFault,
    describe,
    leaves_unchecked,
)
from kernelgauge.model.findings import Kind
from kernelgauge.model.options import UPSTREAM
from kernelgauge.model.tree import GRAD, RESULT
from kernelgauge.repro.calls.judging import CallVerdict, judge_call
from kernelgauge.repro.calls.real_call import RealCall
from kernelgauge.trial.obligations import listed
from kernelgauge.trial.platform import Platform


@dataclass(frozen=True)
class ProbedPiece:
    piece: Piece
    ours: ExcerptFacts
    theirs: ExcerptFacts

    @property
    def overwritten(self) -> set[str]:
        """What the model's side alone overwrites, of the tensors that are not its own state."""
        names = self.ours.overwritten - self.theirs.overwritten
        return {name for name in names if not name.startswith("self.")}

    @property
    def obstacle(self) -> str:
        """Why the piece does not do what its call did inside the model, as a clause."""
        piece, ours, theirs = self.piece, self.ours, self.theirs
        if theirs.error is not None:
            return f"on its own, the reference's module raises {describe(theirs.error)}"
        twin = twin_of(piece.call)
        recorded = twin.returned | twin.left
        for path in piece.twin.outputs:
            if recorded.get(path) is not None and key_of_output(path) not in theirs.results:
                return f"on its own, the reference's module gives no {path}"
        if ours.error is None:
            kernels = piece.call.kernels.union(*(inner.kernels for inner in piece.uncut))
            if missing := sorted(kernels - ours.kernels):
                return f"on its own, it does not launch {listed(missing)}"
        elif piece.call.after is not None and not ours.has_returned:
            if not isinstance(ours.error, KernelFault) and (piece.call.parent or piece.cut):
                return f"on its own, it raises {describe(ours.error)}"
        return ""


@dataclass
class PieceJudge:
    models: ModelPair
    platform: Platform
    tolerances: Mapping[str, Any]  # by patterns of paths
    report: ModulesReport = field(default_factory=ModulesReport)
    gaps: list[str] = field(default_factory=list)  # a sentence for each thing that was not judged
    passed: list[ProbedPiece] = field(default_factory=list)  # those that differ from the twin's

    def judge(self, call: ModuleCall, *, is_whole: bool = False) -> None:
        """Raises the AssertionError if the call is wrong. Its children must have been judged."""
        probed = self._probed(call, is_whole)
        if probed.obstacle and probed.piece.cut:
            probed = self._probed(call, is_whole=True)
        if probed.obstacle:
            if call.parent is not None:
                unpair(call, probed.obstacle)
            else:
                self._leave_open(call, f"it cannot be run again: {probed.obstacle}")
            return
        piece, ours, theirs = probed.piece, probed.ours, probed.theirs
        for path, name in piece.argument_names.items():
            if name in theirs.gradients:
                twin_of(call).argument_gradients[path] = theirs.gradients[name]
        is_same_code = ran_the_same_code(ours, theirs)
        if kernels := theirs.kernels or (is_same_code and theirs.native_operators):
            self._leave_open(
                call,
                f"the reference launches {listed(sorted(kernels))}, so it is not plain "
                "PyTorch. If a patch has reached both models, build the reference before the patch",
            )
            return
        if is_same_code or _only_passes_on(probed):
            self.report.same.append(call.path or ROOT)
            return
        real = self.call_of(probed)
        try:
            verdict = judge_call(real, self.platform, does_work=_has_elements(piece))
        except DeclarationError as error:
            self._leave_open(call, str(error))
            return
        if verdict.failure is not None:
            self._fail(probed, real, verdict)
            return
        for sentence in (*_unjudged(probed), *verdict.unchecked):
            self._leave_open(call, sentence)
        self.report.judged.append(call.path or ROOT)
        if row := _rounding_of(probed, verdict):
            self.report.rounding.append(row)
        self.passed.append(probed)

    def _probed(self, call: ModuleCall, is_whole: bool) -> ProbedPiece:
        piece = Piece(self.models, call, is_whole=is_whole)
        theirs = facts_of(piece, piece.twin, self.platform)
        return ProbedPiece(piece, facts_of(piece, piece.model, self.platform), theirs)

    def _leave_open(self, call: ModuleCall, sentence: str) -> None:
        self.gaps.append(f"{call.path or ROOT}: {sentence}")

    def _fail(self, probed: ProbedPiece, real: RealCall, verdict: CallVerdict) -> None:
        assert verdict.failure is not None
        call, finding = probed.piece.call, verdict.failure.finding
        is_of_values = finding.kind in (Kind.MISMATCH, Kind.GRADIENT)
        if is_of_values and draws_other_numbers(probed.ours, probed.theirs):
            advice = "Call `eval()` on both models, or set its dropout to 0"
            self._leave_open(call, f"it draws other random numbers than the reference. {advice}")
            return
        if (child := probed.piece.only_patched_child()) and child.near_miss:
            child.counterpart, child.near_miss.counterpart = child.near_miss, child
            self.judge(child, is_whole=True)
        has_raised_later = probed.ours.has_returned and probed.ours.error is not None
        is_backward = finding.kind is Kind.GRADIENT or finding.subject.endswith(GRAD)
        where = " in the backward pass" if is_backward or has_raised_later else ""
        raise error_of(self.models, real, verdict, f"{heading(call)} is wrong{where}")

    def call_of(self, probed: ProbedPiece, *, spared: Collection[str] = ()) -> RealCall:
        """The call for the judge. It may overwrite its inputs, but for those that are `spared`."""
        piece, ours, theirs = probed.piece, probed.ours, probed.theirs
        dropped = _needs_no_judging(probed)
        dtypes = {
            key: result.dtype
            for key, result in tensors(ours.results).items()
            if have_one_form(result, theirs.results.get(key), piece.call)
        }
        inputs = dict(piece.inputs)
        for name, tensor in piece.inputs.items():
            arrivals = [name in facts.gradients for facts in (ours, theirs)]
            # A gradient that goes to a tensor outside the piece is reported by `_unjudged`.
            may_be_astray = name in piece.weights and (
                ours.has_other_leaves or theirs.has_other_leaves
            )
            has_gradient = all(arrivals) if may_be_astray else any(arrivals)
            if tensor.requires_grad and not has_gradient:
                inputs[name] = tensor.detach()
        writable = [
            name for name in inputs if name not in piece.weights or name in theirs.overwritten
        ]
        path = piece.call.path or ROOT
        patterns = [pattern for pattern in self.tolerances if fnmatchcase(path, pattern)]
        call = real_call(
            piece,
            replace(piece.model, dropped=dropped).call,
            replace(piece.twin, dropped=dropped, dtypes=dtypes).call,
            inputs,
            clobbers=[name for name in (*writable, UPSTREAM) if name not in spared],
            tolerance=self.tolerances[max(patterns, key=len)] if patterns else None,
        )
        kept = [key for key in theirs.results if key not in dropped]
        upstream = {}
        for key in filter(piece.upstream.__contains__, kept):
            name = RESULT if kept == [OUTPUT] else f"{RESULT}.{key}"
            upstream[name] = piece.upstream[key].to(dtypes.get(key, theirs.results[key].dtype))
        return replace(call, upstream=upstream, context=context_of(self.models, piece))


def _has_elements(piece: Piece) -> bool:
    return all(tensor.numel() for tensor in piece.inputs.values())


def _only_passes_on(probed: ProbedPiece) -> bool:
    """Whether both sides compute nothing, as a `Sequential` does."""
    ours, theirs = probed.ours, probed.theirs
    if ours.error or ours.kernels or probed.overwritten or not theirs.results:
        return False
    return set(_needs_no_judging(probed)) >= {*ours.results, *theirs.results}


def _needs_no_judging(probed: ProbedPiece) -> tuple[str, ...]:
    """The results that both sides merely pass on, and the buffers that are not both sides'."""
    piece, ours, theirs = probed.piece, probed.ours, probed.theirs
    same = [key for key, name in theirs.passed_on.items() if ours.passed_on.get(key) == name]
    buffers = [{key for *_, key in side.buffers} for side in (piece.model, piece.twin)]
    return (*same, *sorted(buffers[0] ^ buffers[1]))


def _unjudged(probed: ProbedPiece) -> list[str]:
    """What the judge's pass does not show."""
    piece, ours, theirs = probed.piece, probed.ours, probed.theirs
    sentences = []
    if ours.has_other_leaves and piece.own_weights:
        sentences.append(
            f"the reference has no weight with the values of {listed(piece.own_weights)}, so "
            "there is no gradient to compare. Load the same weights into both, or freeze these"
        )
    elif ours.has_other_leaves or theirs.has_other_leaves:
        sentences.append(
            "it uses a trainable tensor that is no argument and no attribute of a module, so that "
            "gradient cannot be compared. Read the weight from its module in `forward`"
        )
    if ours.error is not None and not leaves_unchecked(ours.error):
        sentences.append(f"it raised {describe(ours.error)} in one run, and not in the next")
    return sentences


def _rounding_of(probed: ProbedPiece, verdict: CallVerdict) -> ModuleRounding | None:
    theirs = probed.theirs
    values = {f"{RESULT}.{key}": value for key, value in theirs.results.items()}
    values |= {name + GRAD: gradient for name, gradient in theirs.gradients.items()}
    values[RESULT] = theirs.results.get(OUTPUT)
    rows = []
    for name, comparison in verdict.trial.outputs.comparisons.items():
        own, expected = values.get(name), comparison.expected
        if isinstance(own, torch.Tensor) and own.is_floating_point() and expected.any():
            if own.numel() == expected.numel():
                own_error = relative_distance(as_numbers(own).reshape(expected.shape), expected)
                error = relative_distance(comparison.actual, expected)
                rows.append(ModuleRounding(probed.piece.call.path or ROOT, name, error, own_error))
    return max(rows, key=lambda row: row.error, default=None)
