"""Pair the model's calls with the twin's. A call that finds no pair is judged within its parent.

Nothing here is a verdict: it only settles where the model is cut into pieces.
"""

import inspect
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, Final

import torch
from torch import nn

from kernelgauge import bridge
from kernelgauge.check.models.recording import ModuleCall, ModuleRecorder
from kernelgauge.check.models.state import ModelTree
from kernelgauge.check.models.trees import is_same, laid_out_like, leaves_in, rebuilt
from kernelgauge.generate.copies import private_copy
from kernelgauge.model.op import dtype_name
from kernelgauge.model.tree import RESULT, is_under
from kernelgauge.trial.calls.returned import PLAIN_VALUES

# Arguments that are further apart are taken for other quantities, as when a parent scales before
# its child and the twin scales after. If the parent is wrong instead, its own results show that.
_SAME_QUANTITY: Final = 0.1


def relative_distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """In the Euclidean norm. It is infinite unless both are finite in the same places."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = (t.detach().to_dense().cpu().to(wide) for t in (actual, expected))
    finite = expected.isfinite()
    if not torch.equal(finite, actual.isfinite()):
        return torch.inf
    error = torch.linalg.vector_norm(actual[finite] - expected[finite])
    return float(error / torch.linalg.vector_norm(expected[finite])) if error else 0.0


def _described(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"
    return repr(leaf)[:40] if isinstance(leaf, (Number, *PLAIN_VALUES)) else type(leaf).__name__


def have_one_form(ours: Any, theirs: Any, call: ModuleCall) -> bool:
    """Under autocast, the width of a float depends on how an operator happens to be written."""
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        are_floats = ours.is_floating_point() and theirs.is_floating_point()
        dtypes_fit = ours.dtype == theirs.dtype or (are_floats and call.autocast is not None)
        return dtypes_fit and (ours.shape, ours.device) == (theirs.shape, theirs.device)
    if isinstance(ours, nn.Module) and isinstance(theirs, nn.Module):
        return True
    return is_same(ours, theirs)


def _misfit(ours: Mapping[str, Any], theirs: Mapping[str, Any], call: ModuleCall) -> str:
    """The first leaf whose form differs. One side alone may have a plain value, such as a flag."""
    for path in {**ours, **theirs}:
        mine, other = ours.get(path), theirs.get(path)
        if path in ours and path in theirs:
            fits = have_one_form(mine, other, call)
        else:
            fits = isinstance(mine if path in ours else other, (Number, *PLAIN_VALUES))
        if not fits:
            return f"its {path} is {_described(mine)}, and the reference's is {_described(other)}"
    return ""


def _with_defaults(call: ModuleCall, other: ModuleCall) -> dict[str, Any]:
    """The call's arguments, with its defaults for those that only the other call was given."""
    defaults = {
        name: default
        for name, default in call.defaults.items()
        if name in other.before and default is not inspect.Parameter.empty
    }
    return leaves_in(defaults | call.before)


def _other_arguments(call: ModuleCall, twin: ModuleCall) -> str:
    """Why the two calls were not given the same things, as a clause. Empty if they were."""
    if (call.has_grad, call.autocast) != (twin.has_grad, twin.autocast):
        return "it is called under another autocast or grad mode"
    ours, theirs = _with_defaults(call, twin), _with_defaults(twin, call)
    if misfit := _misfit(ours, theirs, call):
        return misfit
    for path, leaf in ours.items():
        if isinstance(leaf, torch.Tensor) and not is_same(leaf, theirs[path]):
            has_floats = leaf.is_floating_point() or leaf.is_complex()
            if not (has_floats and relative_distance(leaf, theirs[path]) <= _SAME_QUANTITY):
                return f"it is given other values for {path}"
    return ""


def omitted(call: ModuleCall, twin: ModuleCall) -> list[str]:
    """The twin's results for which the model has None, as a fused loss has for the logits.

    A scalar is never among them, since that is the loss itself.
    """
    if call.after is None or not any(map(torch.is_tensor, call.returned.values())):
        return []
    fields = leaves_in(call.after[RESULT], RESULT, opens_objects=False)
    absent = [path for path, leaf in fields.items() if leaf is None]
    return [
        path
        for path, leaf in twin.returned.items()
        if leaf is not None and any(is_under(path, root) for root in absent)
        if not (isinstance(leaf, torch.Tensor) and leaf.dim() == 0)
    ]


def unpair(call: ModuleCall, reason: str) -> None:
    if call.counterpart is not None:
        call.counterpart.counterpart = None
    call.counterpart, call.unpaired_since = None, reason


class PairingRecorder(ModuleRecorder):
    """Records the model. Each paired call hands the twin's result on, so no error piles up."""

    def __init__(
        self, tree: ModelTree, session: bridge.Session, twin: ModelTree, twin_root: ModuleCall
    ) -> None:
        super().__init__(tree, session)
        self._twin_root = twin_root
        self._twin_calls: dict[str, list[ModuleCall]] = {path: [] for path in twin.at}
        for call in twin_root.descendants():
            for path in twin.paths[call.module]:
                self._twin_calls[path].append(call)

    def _candidates(self, module: nn.Module) -> list[tuple[str, ModuleCall]]:
        if module is self.tree.root:
            return [("", self._twin_root)]
        paths = self.tree.paths[module]
        return [(path, call) for path in paths for call in self._twin_calls.get(path, ())]

    def twin_names(self, module: nn.Module) -> Sequence[str] | None:
        return next((list(call.defaults) for _, call in self._candidates(module)), None)

    def on_entry(self, call: ModuleCall) -> None:
        for path, twin in self._candidates(call.module):
            if twin.counterpart is not None or twin.after is None:
                continue
            reason = _other_arguments(call, twin) if call.parent else ""
            if not reason:
                call.path, call.counterpart, twin.counterpart = path, twin, call
                call.unpaired_since = ""
                return
            call.unpaired_since = call.unpaired_since or reason

    def on_return(self, call: ModuleCall, left: Mapping[str, torch.Tensor], result: Any) -> Any:
        twin = call.counterpart
        if twin is None or call.parent is None:
            return result
        left_out = omitted(call, twin)
        theirs = {path: leaf for path, leaf in twin.returned.items() if path not in left_out}
        if misfit := _misfit(call.returned, theirs, call):
            unpair(call, misfit)
            call.near_miss = twin
            return result
        if call.keeps_results or twin.keeps_results:
            unpair(call, "it leaves a result in an attribute")
            return result

        def from_twin(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or any(leaf is arg for arg in left.values()):
                return leaf
            made = private_copy(laid_out_like(leaf, theirs[path].detach().to(leaf.dtype)))
            return made.requires_grad_().clone() if theirs[path].requires_grad else made

        return rebuilt(result, from_twin, RESULT, opens_objects=False)


def paired_parent(call: ModuleCall) -> ModuleCall | None:
    parent = call.parent
    while parent is not None and parent.counterpart is None:
        parent = parent.parent
    return parent


def settle_pairs(root: ModuleCall) -> None:
    """Drop the pairs that cannot be cut out of both models alike. Call it after backward."""
    is_settled = False
    while not is_settled:
        is_settled = True
        for call in reversed(list(root.descendants())):
            twin, parent = call.counterpart, paired_parent(call)
            if twin is None or parent is None:
                continue
            if parent.counterpart is not paired_parent(twin):
                unpair(call, "the reference calls it from another module")
            elif needed := [path for path in omitted(call, twin) if path in twin.upstream]:
                unpair(call, f"its {needed[0]} is None")
            is_settled = is_settled and call.counterpart is not None
