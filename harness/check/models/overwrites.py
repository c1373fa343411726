"""Find a module that overwrites a tensor which the rest of the model still needs.

Many kernels reuse an input, an upstream gradient or a buffer of their own to save memory. Whether
that does harm depends on the model, and no piece can show it. So the whole model runs as it is, and
again with each patched module *isolated*: all that it takes, gives and saves is a copy. Both runs
have the same autograd graph, and so add up their gradients alike.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import torch
from torch import nn

from kernelgauge.check.models.failures import error_of, heading
from kernelgauge.check.models.pairing import relative_distance
from kernelgauge.check.models.pieces import twin_of
from kernelgauge.check.models.probing import session_on
from kernelgauge.check.models.recording import ModuleCall, Spelling
from kernelgauge.check.models.runs import ModelInputs, loaded_model
from kernelgauge.check.models.state import CALL, call_of
from kernelgauge.check.models.trees import for_tensors, is_same, rebuilt, tensors_in
from kernelgauge.check.models.verdicts import PieceJudge, ProbedPiece
from kernelgauge.generate.copies import first_difference, private_copy, view_like
from kernelgauge.model.errors import describe
from kernelgauge.model.options import UPSTREAM
from kernelgauge.model.tree import GRAD, RESULT, is_under
from kernelgauge.repro.calls.judging import judge_call
from kernelgauge.trial.obligations import listed

# Atomics make two runs differ. A difference counts if it is this many times theirs.
_OVER_REPEATS: Final = 4


class _Boundary(torch.autograd.Function):
    """Passes a tensor and its gradient on, each as the same memory or as a copy."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, copies: bool, copies_gradient: bool) -> Any:
        ctx.copies_gradient = copies_gradient
        ctx.set_materialize_grads(False)
        return private_copy(tensor.detach()) if copies else view_like(tensor, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        is_copied = gradient is not None and ctx.copies_gradient
        return private_copy(gradient) if is_copied else gradient, None, None


def _across(tree: Any, copies: bool, copies_gradient: bool) -> Any:
    made: dict[int, torch.Tensor] = {}

    def cross(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor
        if id(tensor) not in made:
            made[id(tensor)] = _Boundary.apply(tensor, copies, copies_gradient)
        return made[id(tensor)]

    return rebuilt(tree, for_tensors(cross), opens_objects=False)


def _call_across(
    call: ModuleCall,
    function: Callable[..., Any],
    is_isolated: bool,
    has_isolated_parent: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """What the twin's module changes too is meant to reach the caller, and is left alone."""
    spelling = Spelling(
        (*call.spelling.positional, *(f"args[{at}]" for at in range(len(args))))[: len(args)],
        {key: call.spelling.keywords.get(key, key) for key in kwargs},
    )
    named, changed = spelling.named(args, kwargs), twin_of(call).changed
    alone = {
        name: value
        for name, value in named.items()
        if not any(is_under(path, name) for path in changed)
    }
    given, keywords = spelling.spelt(named | _across(alone, is_isolated, has_isolated_parent))

    def saved(tensor: torch.Tensor) -> torch.Tensor:
        return private_copy(tensor.detach()) if is_isolated else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor):
        result = function(*given, **keywords)
    return _across(result, is_isolated or has_isolated_parent, is_isolated)


@dataclass(frozen=True)
class OverwriteCheck:
    judge: PieceJudge
    inputs: ModelInputs
    upstream: Mapping[str, torch.Tensor]  # of the model's results

    def run(self) -> None:
        """Raises the AssertionError for the first module that does harm."""
        # Harm shows once neither of the two modules is isolated, and the later one is named.
        suspects = sorted(self.judge.passed, key=lambda probed: bool(probed.overwritten))
        if not suspects:
            return
        try:
            isolated = self._outputs(suspects)
        except Exception as error:
            self.judge.gaps.append(
                "a module may overwrite a tensor that another needs: the run of the whole model "
                f"that looks for that raised {describe(error)}"
            )
            return
        repeat: dict[str, torch.Tensor] = {}

        def harm_of(count: int) -> str:
            """What changes if the first `count` suspects work on the model's own memory."""
            try:
                outputs = self._outputs(suspects[count:])
            except Exception as error:
                return f"the model raises {describe(error)}"
            names = [name for name in isolated if not is_same(outputs.get(name), isolated[name])]
            if names and not repeat:
                repeat.update(self._outputs(suspects))
            if names and (self.judge.platform.is_hardware or first_difference(repeat, isolated)):
                names = [
                    name
                    for name in names
                    if _is_beyond_repeats(outputs.get(name), isolated[name], repeat[name])
                ]
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            return f"that changes {names[0]}{others}" if names else ""

        harmless, harmful = 0, len(suspects)
        if not (harm := harm_of(harmful)):
            return
        while harmful - harmless > 1:
            middle = (harmless + harmful) // 2
            if found := harm_of(middle):
                harmful, harm = middle, found
            else:
                harmless = middle
        raise self._error(suspects[harmful - 1], harm)

    def _error(self, probed: ProbedPiece, harm: str) -> Exception:
        if not probed.overwritten:
            return AssertionError(
                f"{heading(probed.piece.call)} is right on its own, but what it returns or saves "
                f"for backward is overwritten later, and {harm}. Look for a buffer that two calls "
                "share. There is no bundle, since one call does not show this."
            )
        names = [name.replace(UPSTREAM, "its upstream gradient") for name in probed.overwritten]
        names.sort()
        line = f"{heading(probed.piece.call)} overwrites {listed(names)}, and {harm}"
        real = self.judge.call_of(probed, spared=probed.overwritten)
        verdict = judge_call(real, self.judge.platform)
        if verdict.failure is None:
            return AssertionError(line)
        advice = "the model still needs those values. Have the kernel write to new memory."
        finding = replace(verdict.failure.finding, message=advice)
        verdict = replace(verdict, failure=replace(verdict.failure, finding=finding))
        return error_of(self.judge.models, real, verdict, line)

    def _outputs(self, isolated: Sequence[ProbedPiece]) -> dict[str, torch.Tensor]:
        """The results, the arguments and the gradients, after a run of the whole model."""
        models, platform = self.judge.models, self.judge.platform
        calls: dict[nn.Module, ModuleCall] = {}
        for probed in self.judge.passed:
            calls |= {call.module: call for call in (probed.piece.call, *probed.piece.cut)}
        own = {probed.piece.call.module for probed in isolated}
        children = {call.module for probed in isolated for call in probed.piece.cut}
        weights, entry = loaded_model(models), models.model.root
        function: Callable[..., Any] = entry
        for module, call in calls.items():
            inner = entry if module is entry else call_of(module)
            crossing = partial(_call_across, call, inner, module in own, module in children)
            if module is entry:
                function = crossing
            else:
                vars(module)[CALL] = crossing
        args, kwargs, leaves = self.inputs.copied()
        with session_on(platform):
            with self.inputs.as_called(platform):
                results = tensors_in(function(*args, **kwargs), RESULT)
            outputs = {name: tensor.detach().clone() for name, tensor in results.items()}
            ends = [
                name for name in self.upstream if name in results and results[name].requires_grad
            ]
            trained = {
                name: leaf for name, leaf in (leaves | weights).items() if leaf.requires_grad
            }
            if ends and trained:
                gradients = torch.autograd.grad(
                    [results[name] for name in ends],
                    list(trained.values()),
                    [private_copy(self.upstream[name]) for name in ends],
                    materialize_grads=True,
                )
                outputs |= {
                    name + GRAD: grad for name, grad in zip(trained, gradients, strict=True)
                }
        return outputs | tensors_in({"args": args, **kwargs})


def _is_beyond_repeats(
    plain: torch.Tensor | None, isolated: torch.Tensor, repeat: torch.Tensor
) -> bool:
    if plain is None or plain.shape != isolated.shape or not isolated.is_floating_point():
        return True
    noise = max(relative_distance(repeat, isolated), torch.finfo(isolated.dtype).eps)
    return relative_distance(plain, isolated) > _OVER_REPEATS * noise
