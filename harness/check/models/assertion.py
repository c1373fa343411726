"""`kg.assert_modules_match`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Final

import torch
from torch import nn

from kernelgauge.check.models.failures import heading, reason_for_unpaired
from kernelgauge.check.models.overwrites import OverwriteCheck
from kernelgauge.check.models.pairing import omitted, unpair
from kernelgauge.check.models.patches import replaced_without_source, shared_patches
from kernelgauge.check.models.pieces import ModelPair, twin_of
from kernelgauge.check.models.recording import ModuleCall
from kernelgauge.check.models.report import ROOT, ModuleRounding, ModulesReport
from kernelgauge.check.models.runs import ModelInputs, ModelRecording, record
from kernelgauge.check.models.state import ModelTree
from kernelgauge.check.models.trees import tensors_in
from kernelgauge.check.models.verdicts import PieceJudge
from kernelgauge.check.models.weights import WeightLinks
from kernelgauge.generate.build import seeded
from kernelgauge.model.errors import DeclarationError, Unsupported, describe, leaves_unchecked
from kernelgauge.model.options import Tolerance
from kernelgauge.repro.calls.judging import hosting, platform_for
from kernelgauge.repro.calls.real_call import ambient_autocast, call_of_pair
from kernelgauge.trial.obligations import listed

_NAME: Final = "kg.assert_modules_match"
_MOST_GAPS: Final = 8


@dataclass(frozen=True)
class ModulesAssertion:
    """Raise AssertionError unless each submodule of `model` matches that of `reference`.

    Both are called with `args` and `kwargs`. Each submodule is judged on the reference's inputs,
    forward and backward, and the message starts with the path of the first wrong one. Raises
    `kg.Unsupported` if some part could not be judged. Both models are left as they were.
    """

    _tolerances: Mapping[str, Any] = field(default_factory=dict)

    def with_options(
        self, *, tolerance: Tolerance | Mapping[str, Tolerance | Mapping[str, Tolerance]]
    ) -> "ModulesAssertion":
        """The same assertion with a `kg.tol`, or with one for each pattern such as `*.mlp`."""
        by_pattern = {"*": tolerance} if isinstance(tolerance, Tolerance) else tolerance
        if not isinstance(by_pattern, Mapping) or not all(
            isinstance(given, Tolerance | Mapping) for given in by_pattern.values()
        ):
            raise DeclarationError(
                f"{_NAME}: `tolerance` must be kg.tol(...), or a dict of them by path, "
                f"not {tolerance!r}"
            )
        return replace(self, _tolerances=dict(by_pattern))

    def __call__(
        self, model: nn.Module, reference: nn.Module, /, *args: Any, **kwargs: Any
    ) -> ModulesReport:
        __tracebackhide__ = True
        ours, theirs = _trees_of(model, reference)
        for pattern in self._tolerances:
            if not any(fnmatchcase(path or ROOT, pattern) for path in ours.at):
                raise DeclarationError(f"{_NAME}: no path in the model matches {pattern!r}")
        inputs = ModelInputs(args, kwargs, torch.is_grad_enabled(), ambient_autocast())
        # This call is never judged. It tells where the models run.
        on_device = {"x": torch.empty(0, device=_device_of(model, reference, inputs))}
        whole = call_of_pair(model, reference, (), on_device)
        platform = platform_for(whole)
        patches = shared_patches(theirs)
        try:
            with hosting(whole, platform), seeded(0, platform.device), torch.enable_grad():
                models = ModelPair(ours, theirs, WeightLinks(ours, theirs), patches)
                judge = PieceJudge(models, platform, self._tolerances)
                judge.gaps += replaced_without_source(theirs)
                recording = record(models, inputs, platform)
                _judge_all(judge, recording)
                OverwriteCheck(judge, inputs, recording.upstream).run()
        except AssertionError as error:
            raise error.with_traceback(None) from error.__cause__
        finally:
            ours.restore()
            theirs.restore()
            for patch in patches:
                patch.put(patch.replacement)
        if gaps := list(dict.fromkeys(judge.gaps)):
            more = [f"and {len(gaps) - _MOST_GAPS} more"] if len(gaps) > _MOST_GAPS else []
            raise Unsupported("\n".join([*gaps[:_MOST_GAPS], *more]))
        if not judge.report.judged:
            warnings.warn(
                "kernelgauge: the model ran the same torch operators as its reference and no "
                "kernel, so no patch took effect in this call",
                stacklevel=2,
            )
        return _finished(judge, recording.root)


assert_modules_match: Final = ModulesAssertion()


def _trees_of(model: nn.Module, reference: nn.Module) -> tuple[ModelTree, ModelTree]:
    for role, given in (("model", model), ("reference", reference)):
        if not isinstance(given, nn.Module):
            raise DeclarationError(
                f"{_NAME}: `{role}` must be an nn.Module, not {type(given).__name__}. "
                "kg.assert_matches takes functions"
            )
        if any(isinstance(module, torch.jit.ScriptModule) for module in given.modules()):
            raise DeclarationError(
                f"{_NAME}: `{role}` has TorchScript modules, which hide their calls"
            )
        if any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in given.parameters()):
            raise DeclarationError(f"{_NAME}: `{role}` has weights that have no values yet")
    if model is reference:
        raise DeclarationError(
            f"{_NAME}: the model is its own reference. Take `copy.deepcopy(model)` before you patch"
        )
    ours, theirs = ModelTree(model), ModelTree(reference)
    paths = [[path for path in tree.at if path] for tree in (ours, theirs)]
    if any(paths) and set(paths[0]).isdisjoint(paths[1]):
        raise DeclarationError(
            f"{_NAME}: the models share no submodule. The model has {listed(paths[0]) or 'none'}, "
            f"and the reference has {listed(paths[1]) or 'none'}. Submodules are paired by their "
            "paths, so unwrap a wrapper such as DistributedDataParallel, or compare the models "
            "whole with kg.assert_matches"
        )
    return ours, theirs


def _device_of(model: nn.Module, reference: nn.Module, inputs: ModelInputs) -> torch.device:
    tensors = [*model.parameters(), *model.buffers(), *reference.parameters()]
    tensors += tensors_in([inputs.args, dict(inputs.kwargs)]).values()
    cards = {tensor.device for tensor in tensors if tensor.is_cuda}
    if len(cards) > 1:
        raise Unsupported(f"the models lie on {len(cards)} GPUs, and can be judged only on one")
    return cards.pop() if cards else torch.device("cpu")


def _judge_all(judge: PieceJudge, recording: ModelRecording) -> None:
    for call in (*recording.root.descendants(), recording.root):
        if call.counterpart and call.after is None and recording.error is None:
            unpair(call, "it raises, and its parent catches that")
        if call.counterpart is None:
            continue
        judge.judge(call)
        if call.after is None and recording.error is not None:
            # The model stopped here, though on the twin's inputs the judge has found nothing.
            if leaves_unchecked(recording.error):
                raise Unsupported(f"{call.path or ROOT}: {recording.error}") from recording.error
            message = f"{heading(call)} raised {describe(recording.error)}"
            raise AssertionError(message) from recording.error


def _finished(judge: PieceJudge, root: ModuleCall) -> ModulesReport:
    """A module that is called several times is listed once."""
    report = judge.report
    largest: dict[str, ModuleRounding] = {}
    for row in sorted(report.rounding, key=lambda row: -row.error):
        largest.setdefault(row.path, row)
    judged = list(dict.fromkeys(report.judged))
    notes = [f"The reference ran without the patch of {patch}." for patch in judge.models.patches]
    if left_out := omitted(root, twin_of(root)):
        notes.append(f"The model gives None for {listed(left_out)}.")
    return ModulesReport(
        list(largest.values()),
        judged,
        [path for path in dict.fromkeys(report.same) if path not in judged],
        {
            call.path: reason_for_unpaired(judge.models, call)
            for call in root.descendants()
            if call.counterpart is None
        },
        notes,
    )
