"""The runs of whole models, on copies of their weights and of the caller's arguments."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.check.models.pairing import PairingRecorder, omitted, settle_pairs
from kernelgauge.check.models.pieces import ModelPair
from kernelgauge.check.models.probing import session_on
from kernelgauge.check.models.recording import ModuleCall, ModuleRecorder
from kernelgauge.check.models.state import ModelTree, host_generators_seeded, install
from kernelgauge.check.models.trees import for_tensors, rebuilt, tensors_in
from kernelgauge.generate.build import seeded
from kernelgauge.generate.copies import private_copy
from kernelgauge.model.errors import DeclarationError, describe, leaves_unchecked
from kernelgauge.model.tree import RESULT
from kernelgauge.repro.calls.arguments import copied
from kernelgauge.trial.platform import Platform

# A fused loss may skip its scaling when this is 1, and then a wrong scaling would not show.
_GRADIENT_OF_A_LOSS: Final = 3.0


@dataclass(frozen=True)
class ModelInputs:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    has_grad: bool
    autocast: torch.dtype | None

    def copied(self) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, torch.Tensor]]:
        """Also returns the leaves of the autograd graph behind the arguments."""
        tree = {"args": self.args, "kwargs": dict(self.kwargs)}
        given = tensors_in(tree)
        leaves = copied(given)
        made = {}
        for path, leaf in leaves.items():  # Autograd refuses to change a leaf in place.
            made[id(given[path])] = leaf if given[path].is_leaf else leaf.clone()
        tree = rebuilt(tree, for_tensors(lambda _, tensor: made[id(tensor)]))
        return tree["args"], tree["kwargs"], leaves

    @contextlib.contextmanager
    def as_called(self, platform: Platform) -> Iterator[None]:
        """The caller's modes, with the same random numbers in each run."""
        with (
            seeded(0, platform.device),
            host_generators_seeded(),
            torch.set_grad_enabled(self.has_grad),
            torch.autocast("cuda", self.autocast, self.autocast is not None, cache_enabled=False),
        ):
            yield


def _loaded(
    tree: ModelTree, copy_of: Callable[[str, torch.Tensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Give the modules copies of their tensors, and return those. Tied weights stay tied."""
    made: dict[int, tuple[str, torch.Tensor]] = {}

    def once(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = name, copy_of(name, tensor)
        return made[id(tensor)][1]

    tree.load(once)
    return dict(made.values())


def loaded_model(models: ModelPair) -> dict[str, torch.Tensor]:
    for patch in models.patches:
        patch.put(patch.replacement)
    return _loaded(models.model, lambda _, tensor: private_copy(tensor))


def _loaded_twin(models: ModelPair) -> dict[str, torch.Tensor]:
    for patch in models.patches:
        patch.put(patch.original)
    return _loaded(models.twin, models.links.for_twin)


@contextlib.contextmanager
def _blamed_on_the_twin(models: ModelPair) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if leaves_unchecked(error):
            raise
        how = " in the model's dtypes" if models.links.narrowed_to else ""
        if models.patches:
            how += f" without the patch of {', '.join(map(str, models.patches))}"
        raise DeclarationError(f"the reference raised{how}: {describe(error)}") from error


def _first_gradients(results: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The backward pass starts from the loss. If there is none, it starts from every result."""
    losses = [path for path, end in results.items() if path in (RESULT, f"{RESULT}.loss")]
    gradients = {}
    for path in losses or results:
        end = results[path].detach()
        is_scalar = end.dim() == 0
        gradients[path] = (
            torch.full_like(end, _GRADIENT_OF_A_LOSS) if is_scalar else torch.randn_like(end)
        )
    return gradients


@dataclass(frozen=True)
class ModelRecording:
    root: ModuleCall  # of the model
    error: Exception | None  # what the model raised
    upstream: Mapping[str, torch.Tensor]  # where the backward pass started


def record(models: ModelPair, inputs: ModelInputs, platform: Platform) -> ModelRecording:
    """Run the twin forward and backward, and the model forward."""
    weights = _loaded_twin(models)
    args, kwargs, leaves = inputs.copied()
    with session_on(platform) as session, _blamed_on_the_twin(models), inputs.as_called(platform):
        twin = ModuleRecorder(models.twin, session)
        results = tensors_in(twin.run(args, kwargs), RESULT)
    assert twin.root is not None
    states = {module: dict(vars(module)) for module in models.twin.paths}

    loaded_model(models)
    args, kwargs, _ = inputs.copied()
    error = None
    with session_on(platform) as session, inputs.as_called(platform):
        model = PairingRecorder(models.model, session, models.twin, twin.root)
        try:
            model.run(args, kwargs)
        except Exception as raised:
            error = raised
    assert model.root is not None

    # A checkpoint runs the twin's modules again, some of which may be the model's too.
    for module, state in states.items():
        install(module, state)
    for patch in models.patches:
        patch.put(patch.original)
    left_out = omitted(model.root, twin.root)
    ends = {
        path: end for path, end in results.items() if end.requires_grad and path not in left_out
    }
    upstream = _first_gradients(ends)
    trained = [leaf for leaf in (*leaves.values(), *weights.values()) if leaf.requires_grad]
    if upstream and trained:
        with session_on(platform), _blamed_on_the_twin(models):
            outputs = [ends[path] for path in upstream]
            torch.autograd.grad(
                outputs, trained, private_copy([*upstream.values()]), allow_unused=True
            )
    # The logits get a gradient from the loss, which the root's own piece works out again.
    twin.root.upstream = dict(upstream)
    settle_pairs(model.root)
    return ModelRecording(model.root, error, upstream)
