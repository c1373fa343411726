"""Build a solution that has the model's weights, under whatever names and in whatever form."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import torch
from torch import nn

from kernelgauge.generate.copies import tensors
from kernelgauge.model.errors import Unsupported
from kernelgauge.tools.kernelbench.construction import (
    Giving,
    MadeTensor,
    Place,
    WeightSurvey,
    is_dense_float,
    place_of,
)
from kernelgauge.tools.kernelbench.weights import Weight

_ATTEMPTS: Final = 2  # The first run of an `__init__` may differ, since it fills caches.


def _held(solution: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, its buffers and the tensors among its plain attributes, by name."""
    held = tensors(solution)
    for prefix, module in solution.named_modules():
        for name, value in vars(module).items():
            if name not in ("_parameters", "_buffers", "_modules"):
                held |= tensors(value, f"{prefix}.{name}".lstrip("."))
    return {name: tensor for name, tensor in held.items() if is_dense_float(tensor)}


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def _pairs(
    weights: Sequence[Weight], survey: WeightSurvey, solution: nn.Module
) -> dict[str, MadeTensor]:
    """For each weight that has a counterpart, the solution's tensor that stands for it.

    A counterpart had the weight's initial values, since both models come from one seed. A solution
    that draws its random weights in another order has them in parameters of the same shapes.
    """
    names: dict[Place, str] = {}
    parameters = {place_of(tensor) for tensor in filter(is_dense_float, solution.parameters())}
    for name, tensor in _held(solution).items():
        names.setdefault(place_of(tensor), name)
    dropped = [made for place, made in survey.made.items() if place not in names]
    ranked = []
    for weight in weights:
        is_redrawn = weight.is_random and not any(weight.name in made.equals for made in dropped)
        for place, made in survey.made.items():
            is_equal, name = weight.name in made.equals, names.get(place, "")
            has_its_shape = place in parameters and made.shape == weight.initial.shape
            if is_equal or (is_redrawn and has_its_shape):
                rank = (
                    name == weight.name,
                    is_equal,
                    not made.is_combined,
                    place in parameters,
                    made.is_parameter,
                    len(_words(name) & _words(weight.name)),
                    bool(name),
                )
                ranked.append((rank, weight.name, made))
    pairs: dict[str, MadeTensor] = {}
    taken = set()
    for _, name, made in sorted(ranked, key=lambda entry: entry[0], reverse=True):
        if name not in pairs and made.moment not in taken:
            pairs[name] = made
            taken.add(made.moment)
    return pairs


def _lineage(made: MadeTensor, weight: str) -> list[MadeTensor]:
    """The tensor, and then each parameter with the weight's values that it was copied from."""
    lineage = [made]
    while (original := lineage[-1].original) and original.is_parameter:
        if weight not in original.equals:
            break
        lineage.append(original)
    return lineage


def _earliest(pairs: Mapping[str, MadeTensor]) -> dict[str, MadeTensor]:
    """Go back from each copy to its original, from which other tensors may be derived as well.

    An original stays as it is if it serves several weights, as a layer does that is cloned.
    """
    lineages = {name: _lineage(made, name) for name, made in pairs.items()}
    uses = Counter(made.moment for lineage in lineages.values() for made in lineage)
    earliest = dict(pairs)
    for name, lineage in lineages.items():
        for made in lineage[1:]:
            if uses[made.moment] == 1:
                earliest[name] = made
    return earliest


def _require_no_stand_in(missing: Sequence[Weight], solution: nn.Module, giving: Giving) -> None:
    """A solution with no tensor that could hold a weight ignores it, which the comparison shows."""
    for name, tensor in _held(solution).items():
        for weight in missing:
            if tensor.numel() >= weight.value.numel() and not giving.is_explained(tensor):
                raise Unsupported(
                    f"the weight {weight.name} cannot be given to the solution, whose {name} may "
                    "stand for it. Make it in __init__ as the problem does, and derive other "
                    "forms from it"
                )


def solution_with(weights: Sequence[Weight], build: Callable[[], nn.Module]) -> nn.Module:
    """`build` makes the solution from the seed that the model was made from."""
    if not weights:
        return build()
    for _ in range(_ATTEMPTS):
        with WeightSurvey(weights) as survey:
            surveyed = build()
        pairs = _earliest(_pairs(weights, survey, surveyed))
        paired = [(pairs[weight.name], weight.value) for weight in weights if weight.name in pairs]
        with Giving({made.moment: (made, value) for made, value in paired}) as giving:
            solution = build()
        if not giving.due:
            missing = [weight for weight in weights if weight.name not in pairs]
            _require_no_stand_in(missing, solution, giving)
            return solution
    raise Unsupported(
        "the weights cannot be given to the solution, whose __init__ takes other steps each time"
    )
