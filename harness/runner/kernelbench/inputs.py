"""One case of a problem: both models with the same weights, and inputs beyond the problem's own."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, Final

import torch
from torch.overrides import TorchFunctionMode

from kernelgauge.generate.build import seeded
from kernelgauge.generate.copies import map_tensors, tensors
from kernelgauge.generate.make import Make

# Tried in turn, until the reference is finite. The problem's own values come last.
_RANGES: Final[tuple[dict[str, Any], ...]] = ({}, {"low": 0}, {"low": 0, "high": 1})
_SPREAD: Final = 0.2  # of the noise on weights that start as a constant, as a norm's do
# A weight is the solution's of the same name; else of the same values; else the next of its shape.
_PAIRINGS: Final[tuple[Callable[..., bool], ...]] = (
    lambda name, ours, key, theirs: name == key,
    lambda name, ours, key, theirs: torch.equal(theirs.to(ours), ours),
    lambda *_: True,
)


class _WiderValues(TorchFunctionMode):
    """Only the random numbers are replaced, so a triangular matrix or a softmax stays one."""

    def __init__(self, make: Make, bounds: Mapping[str, Any]) -> None:
        super().__init__()
        self._make, self._bounds = make, bounds

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("rand", "randn", "rand_like", "randn_like"):
            return result
        return self._make.tensor(*result.shape, dtype=result.dtype, contiguous=True, **self._bounds)


def _state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.state_dict(keep_vars=True))


def _share_weights(model: torch.nn.Module, solution: torch.nn.Module) -> None:
    """Both were made from one seed, as KernelBench does it. That is all that is done for a solution
    with tensors of its own, which may be made from its weights.
    """
    ours, theirs = _state(model), _state(solution)
    loose = [
        one
        for module in solution.modules()
        for one in vars(module).values()
        if torch.is_tensor(one)
    ]
    if loose or sorted(one.shape for one in ours.values()) != sorted(
        one.shape for one in theirs.values()
    ):
        return
    pairs: dict[str, torch.Tensor] = {}
    for test in _PAIRINGS:
        for name, weight in ours.items():
            alike = [key for key, one in theirs.items() if one.shape == weight.shape]
            found = (key for key in alike if test(name, weight, key, theirs[key]))
            if name not in pairs and (key := next(found, None)):
                pairs[name] = theirs.pop(key)
    for name, weight in ours.items():
        if (
            isinstance(weight, torch.nn.Parameter)
            and weight.numel() > 1
            and weight.min() == weight.max()
        ):
            weight.add_(torch.randn_like(weight), alpha=_SPREAD)
        pairs[name].copy_(weight)


def _is_finite(model: torch.nn.Module, inputs: list[Any]) -> bool:
    with contextlib.suppress(Exception):  # as a loss does, when it is given no probabilities
        results = tensors(copy.deepcopy(model)(*copy.deepcopy(inputs))).values()
        return all(one.isfinite().all() for one in results)
    return False


@torch.no_grad()
def build_case(
    make: Make, problem: Mapping[str, Any], solution: Callable[..., torch.nn.Module]
) -> dict[str, Any]:
    """`problem` has its globals."""
    is_dry, seed, models = make.device.type == "meta", int(torch.randint(1 << 31, ())), []
    with torch.device("meta") if is_dry else contextlib.nullcontext():
        for kind in (problem["Model"], solution):
            with seeded(seed, make.device):
                models.append(kind(*problem["get_init_inputs"]()).requires_grad_(False))
        own = problem["get_inputs"]()
    model, new = (one if is_dry else one.to(make.device) for one in models)
    if not is_dry:
        _share_weights(model, new)
    for bounds in () if is_dry else _RANGES:
        with _WiderValues(make, bounds):
            wider = problem["get_inputs"]()
        if _is_finite(model, wider := map_tensors(lambda _, one: one.to(make.device), wider)):
            own = wider
            break
    return {
        "model": model,
        "solution": new,
        "inputs": map_tensors(lambda _, one: one.to(make.device), list(own)),
    }
