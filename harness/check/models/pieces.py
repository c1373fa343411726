"""Make a pair of calls into a piece: two functions of the same tensors, for the judge."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from kernelgauge.check.models.excerpts import UNCHANGED, ChildCall, Excerpt, key_of_output
from kernelgauge.check.models.pairing import have_one_form, omitted
from kernelgauge.check.models.patches import SharedPatch
from kernelgauge.check.models.recording import ModuleCall
from kernelgauge.check.models.state import ModelTree, State, changed_state
from kernelgauge.check.models.trees import for_tensors, is_same, laid_out_like, rebuilt
from kernelgauge.check.models.weights import Slot, WeightLinks
from kernelgauge.model.tree import RESULT, is_under


@dataclass(frozen=True)
class ModelPair:
    model: ModelTree
    twin: ModelTree
    links: WeightLinks
    patches: list[SharedPatch]


def twin_of(call: ModuleCall) -> ModuleCall:
    assert call.counterpart is not None
    return call.counterpart


def _inner_calls(call: ModuleCall, cut: Collection[ModuleCall]) -> Iterator[ModuleCall]:
    """The calls that a piece makes, in the order in which they begin."""
    for child in call.children:
        yield child
        if child not in cut:
            yield from _inner_calls(child, cut)


def _states_of(call: ModuleCall, cut: Collection[ModuleCall]) -> dict[nn.Module, State]:
    """Each module that the piece uses, as it was at the first use."""
    running = [call, *(inner for inner in _inner_calls(call, cut) if inner not in cut)]
    uses = [(*use, module) for inner in running for module, use in inner.states.items()]
    states: dict[nn.Module, State] = {}
    for _, state, module in sorted(uses, key=lambda use: use[0]):
        states.setdefault(module, state)
    return states


def _changed_by_both(call: ModuleCall) -> list[str]:
    """The arguments that the model's module must change as the twin's does.

    If the twin's returns the tensor that it wrote to, the model's may return a new one instead.
    """
    twin = twin_of(call)
    results = {id(leaf) for leaf in twin.returned.values() if isinstance(leaf, torch.Tensor)}
    return [
        path
        for path in twin.changed
        if path in call.changed or path not in twin.in_place or id(twin.left[path]) not in results
    ]


def _outputs_of(call: ModuleCall) -> tuple[str, ...]:
    """Every tensor that it gives, and any other value on which the two recordings disagree."""
    twin, left_out = twin_of(call), omitted(call, twin_of(call))
    ours, theirs = call.returned | call.left, twin.returned | twin.left
    paths = []
    for path in [*(twin.returned | call.returned), *_changed_by_both(call)]:
        mine, other = ours.get(path), theirs.get(path)
        is_tensor = isinstance(mine, torch.Tensor) or isinstance(other, torch.Tensor)
        is_shared = path in ours and path in theirs
        must_agree = call.after is not None and (is_shared or call.parent is None)
        if path not in left_out and (is_tensor or (must_agree and not is_same(mine, other))):
            paths.append(path)
    return tuple(paths)


class Piece:
    """The inputs have the twin's values, in the layouts that the model gave them."""

    def __init__(self, models: ModelPair, call: ModuleCall, *, is_whole: bool = False) -> None:
        """A piece that `is_whole` has no child cut out."""
        self._models, self.call = models, call
        twin = twin_of(call)
        paired = {inner for inner in call.descendants() if inner.counterpart and inner.after}
        inner_calls = list(_inner_calls(call, () if is_whole else paired))
        self.cut = [] if is_whole else [inner for inner in inner_calls if inner in paired]
        self.uncut = [inner for inner in inner_calls if is_whole or inner not in paired]
        self.inputs: dict[str, torch.Tensor] = {}
        self.weights: set[str] = set()  # the inputs that are parameters
        self.own_weights: list[str] = []  # of the model, trainable, and not found in the twin
        self.twin_tensors: list[str] = []  # the names of all that the twin's side uses
        self.argument_names = self._add_inputs(call, twin.given, call.given)
        self._labels = self._labelled()
        self._child_names = {child: self._add_results_of(child) for child in self.cut}
        outputs = _outputs_of(call)
        self.upstream = self._real_gradients(outputs)
        self.twin = self._excerpt(twin, outputs)
        self.model = self._excerpt(call, outputs)

    def relative(self, name: str) -> str:
        path = self.call.path
        return name[len(path) + 1 :] if path and name != path and is_under(name, path) else name

    def only_patched_child(self) -> ModuleCall | None:
        """The child whose results have another form, if nothing else in the piece was patched."""
        model, twin = self._models.model, self._models.twin

        def is_patched(call: ModuleCall) -> bool:
            is_same_class = type(call.module) is type(twin.at.get(call.path))
            return not is_same_class or "forward" in model.states[call.module]

        child = next((inner for inner in self.uncut if inner.near_miss), None)
        if child is None or self._models.patches:
            return None
        others = {self.call, *self.uncut} - {child, *child.descendants()}
        return None if any(map(is_patched, others)) else child

    def _labelled(self) -> dict[ModuleCall, str]:
        counts, labels = Counter[str](), {}
        for child in self.cut:
            label = self.relative(child.path)
            counts[label] += 1
            labels[child] = label if counts[label] == 1 else f"{label}#{counts[label]}"
        return labels

    def _add_inputs(
        self, call: ModuleCall, theirs: dict[str, Any], ours: dict[str, Any], label: str = ""
    ) -> dict[str, str]:
        """The input for each path that has a tensor. One that is passed twice stays one."""
        by_identity: dict[int, str] = {}
        names = {}
        for path, leaf in theirs.items():
            if not isinstance(leaf, torch.Tensor):
                continue
            name = path
            if label:
                suffix = path.removeprefix(RESULT) if is_under(path, RESULT) else f".{path}"
                name = f"{label}(){suffix}"
            names[path] = by_identity.setdefault(id(leaf), name)
            if names[path] == name:
                value, like = leaf.detach(), ours.get(path)
                if isinstance(like, torch.Tensor) and have_one_form(like, leaf, call):
                    narrower = min(like.dtype, leaf.dtype, key=lambda dtype: dtype.itemsize)
                    value = laid_out_like(like, value.to(narrower))
                self.inputs[name] = value.detach().requires_grad_(leaf.requires_grad)
        return names

    def _add_results_of(self, child: ModuleCall) -> dict[str, str]:
        twin = twin_of(child)
        given = twin.returned | {path: twin.left[path] for path in twin.changed}
        return self._add_inputs(child, given, child.returned | child.left, self._labels[child])

    def _real_gradients(self, outputs: Collection[str]) -> dict[str, torch.Tensor]:
        """By the keys of the results. One that would show nothing makes way for random values."""
        arrived = twin_of(self.call).upstream
        found = {key_of_output(path): arrived[path] for path in outputs if path in arrived}
        for child, label in self._labels.items():
            for path, gradient in twin_of(child).argument_gradients.items():
                found[f"{label}({path})"] = gradient
        for key, gradient in found.items():
            dense = gradient.to_dense()
            is_usable = bool(dense.isfinite().all() and dense.any())
            found[key] = dense if is_usable else torch.randn_like(dense)
        return found

    def _slots_in(self, tree: Any, names: dict[str, str], path: str, is_twin: bool) -> Any:
        def slot(path: str, tensor: torch.Tensor) -> Any:
            given = self.inputs.get(names.get(path, ""))
            if given is None or given.shape != tensor.shape:
                return tensor.detach()
            is_strided = tensor.layout == torch.strided
            needs_copy = is_strided and tensor.is_contiguous() and not given.is_contiguous()
            dtype = None if given.dtype == tensor.dtype else tensor.dtype
            return Slot(names[path], dtype=dtype, needs_contiguous=is_twin and needs_copy)

        return rebuilt(tree, for_tensors(slot), path)

    def _child_call(self, child: ModuleCall, is_twin: bool) -> ChildCall:
        side, names = twin_of(child) if is_twin else child, self._child_names[child]
        assert side.after is not None
        # What the model's child alone overwrites is left intact here. `overwrites` looks at that.
        changed = [
            path
            for path in side.changed
            if path in twin_of(child).changed or path not in side.in_place
        ]
        arguments = {
            name: side.after[name]
            for name in side.before
            if any(is_under(path, name) for path in changed)
        }
        marked = for_tensors(lambda path, tensor: tensor if path in changed else UNCHANGED)
        return ChildCall(
            self._labels[child],
            side.spelling,
            tuple(path for path, leaf in side.given.items() if isinstance(leaf, torch.Tensor)),
            self._slots_in(side.after[RESULT], names, RESULT, is_twin),
            self._slots_in(rebuilt(arguments, marked), names, "", is_twin),
            tuple(path for path in changed if path in side.in_place),
        )

    def _weight(self, name: str, tensor: torch.Tensor, is_twin: bool) -> Slot | torch.Tensor:
        """What a module's state holds for one of its tensors."""
        links = self._models.links
        if is_twin:
            self.twin_tensors.append(name)
            slot, first = links.slots.get(name), links.theirs.get(name)
        else:
            source = links.first_name.get(name)
            slot, first = Slot(source) if source in links.shared else None, links.ours.get(name)
        if slot is None or first is None or first.shape != tensor.shape:
            if is_twin or not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
                return tensor.detach()
            self.own_weights.append(self.relative(name))
            return tensor
        value, key = links.ours[slot.name], f"self.{self.relative(slot.name)}"
        if isinstance(value, nn.Parameter):
            self.weights.add(key)
        elif slot.is_whole:  # An earlier call may have changed a buffer.
            now = laid_out_like(value, tensor.detach().to(value.dtype))
            value = now.detach().requires_grad_(value.requires_grad)
        self.inputs.setdefault(key, value)
        return replace(slot, name=key)

    def _excerpt(self, side: ModuleCall, outputs: tuple[str, ...]) -> Excerpt:
        is_twin = side is not self.call
        tree = self._models.twin if is_twin else self._models.model
        cut = {twin_of(child) if is_twin else child: child for child in self.cut}
        states, buffers = [], []
        for module, state in _states_of(side, cut).items():

            def held(leaf: str, tensor: torch.Tensor, module: nn.Module = module) -> Any:
                found = self._weight(tree.name_of(module, leaf), tensor, is_twin)
                if isinstance(found, Slot) and found.name not in self.weights:
                    if found.is_whole and found.dtype is None:
                        buffers.append((module, leaf, found.name))
                return found

            states.append((module, changed_state(state, for_tensors(held))))
        calls: dict[nn.Module, list[ChildCall | None]] = {inner.module: [] for inner in cut}
        for inner in _inner_calls(side, cut):
            if inner.module in calls:
                stand_in = self._child_call(cut[inner], is_twin) if inner in cut else None
                calls[inner.module].append(stand_in)
        # Both roots were given the very same arguments.
        caller = side if side.parent else twin_of(self.call)
        return Excerpt(
            module=side.module,
            is_root=side.parent is None,
            has_grad=side.has_grad,
            spelling=caller.spelling,
            arguments=self._slots_in(caller.before, self.argument_names, "", is_twin),
            states=states,
            children=list(calls.items()),
            outputs=outputs,
            buffers=buffers,
            patches=self._models.patches,
            is_twin=is_twin,
            differentiated=tuple(self.upstream),
        )
