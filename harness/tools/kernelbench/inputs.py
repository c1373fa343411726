"""One case of a problem: both models with the same weights, and inputs beyond the problem's own."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import torch
from torch.overrides import TorchFunctionMode

from kernelgauge.generate.build import seeded
from kernelgauge.generate.copies import map_tensors, tensors
from kernelgauge.generate.make import Make
from kernelgauge.tools.kernelbench.sharing import solution_with
from kernelgauge.tools.kernelbench.weights import with_weights

# Tried in turn, until the reference is finite. The problem's own values come last.
_RANGES: Final[tuple[dict[str, Any], ...]] = ({}, {"low": 0}, {"low": 0, "high": 1})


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


def _is_finite(model: torch.nn.Module, inputs: list[Any]) -> bool:
    with contextlib.suppress(Exception):  # as a loss does, when it is given no probabilities
        results = tensors(copy.deepcopy(model)(*copy.deepcopy(inputs))).values()
        return all(tensor.isfinite().all() for tensor in results)
    return False


@torch.no_grad()
def build_case(
    make: Make, problem: Mapping[str, Any], solution: Callable[..., torch.nn.Module]
) -> dict[str, Any]:
    """`problem` holds the globals of the problem's file."""
    is_dry, seed = make.device.type == "meta", int(torch.randint(1 << 31, ()))

    def build(kind: Callable[..., torch.nn.Module], from_seed: int) -> torch.nn.Module:
        with seeded(from_seed, make.device):
            return kind(*problem["get_init_inputs"]())

    if is_dry:
        with torch.device("meta"):
            model, new = build(problem["Model"], seed), build(solution, seed)
            own = problem["get_inputs"]()
    else:
        model, weights = with_weights(partial(build, problem["Model"]), seed)
        new = solution_with(weights, partial(build, solution, seed))
        model, new, own = model.to(make.device), new.to(make.device), problem["get_inputs"]()
    model.requires_grad_(False)
    new.requires_grad_(False)
    ranges = () if is_dry else _RANGES
    for bounds in ranges:
        with _WiderValues(make, bounds):
            wider = problem["get_inputs"]()
        if _is_finite(model, wider := map_tensors(lambda _, tensor: tensor.to(make.device), wider)):
            own = wider
            break
    return {
        "model": model,
        "solution": new,
        "inputs": map_tensors(lambda _, tensor: tensor.to(make.device), list(own)),
    }
