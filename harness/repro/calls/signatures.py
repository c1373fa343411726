"""Fit stored inputs to an op, or say how they differ from those that it takes."""

import contextlib
import difflib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.errors import Unsupported, UsageError
from kernelgauge.model.op import Op
from kernelgauge.repro.calls.arguments import parameters_of, positional_names
from kernelgauge.trial.obligations import listed
from kernelgauge.workers.modules import as_on_a_gpu

_EXAMPLES: Final = 16  # enough for the choices of most params to come up


class UnfitInputs(UsageError):
    """The inputs are not those that the op takes."""


def example_inputs(op: Op) -> list[dict[str, Any]]:
    """What the builder makes for the first cases of a search, as far as it can run here."""
    examples = []
    with contextlib.suppress(Unsupported, UsageError), as_on_a_gpu():
        for case in itertools.islice(Schedule(op, op.dtypes[0], 0), _EXAMPLES):
            examples.append(build_sample(op, case, torch.device("cpu")).steps[0])
    return examples


def input_names(op: Op) -> list[str]:
    """The op's inputs in the order of its arguments."""
    names = positional_names(op.kernel) or positional_names(op.reference)
    return names or list(next(iter(example_inputs(op)), {}))


def _missing_and_extra(op: Op, given: Sequence[str]) -> tuple[list[str], list[str]]:
    missing: dict[str, None] = {}
    extra: dict[str, None] = {}
    of_kernel = parameters_of(op.kernel)
    for function in (op.kernel, op.reference):
        parameters = parameters_of(function)
        for name, parameter in parameters.items():
            is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            # The reference is given the kernel's default.
            default = of_kernel[name].default if name in of_kernel else parameter.empty
            has_default = parameter.default is not parameter.empty or default is not parameter.empty
            if not (is_starred or has_default or name in given):
                missing[name] = None
        if parameters and all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            extra |= {name: None for name in given if name not in parameters}
    return list(missing), list(extra)


def _fits(op: Op, names: Sequence[str]) -> bool:
    return _missing_and_extra(op, names) == ([], [])


def fitted_inputs(
    op: Op, inputs: Mapping[str, Any], source: str, positional: Sequence[str] = ()
) -> dict[str, Any]:
    """The inputs by the op's names. Those that were passed by position may have had others."""
    if positional and not _fits(op, list(inputs)):
        renamed = dict(zip(positional, input_names(op), strict=False))
        inputs = {renamed.get(name, name): value for name, value in inputs.items()}
    missing, extra = _missing_and_extra(op, list(inputs))
    if not missing and not extra:
        return dict(inputs)
    problems = []
    if missing:
        problems.append(f"lacks {', '.join(missing)}")
    if extra:
        problems.append(f"has {listed(extra)}, which the op does not take")
    message = (
        f"{source} does not fit op {op.name}, whose inputs are {', '.join(input_names(op))}: "
        f"it {' and '.join(problems)}"
    )
    for name in extra:
        if close := difflib.get_close_matches(name, missing, 1):
            raise UnfitInputs(f"{message}. Perhaps {name} is meant for {close[0]}")
    raise UnfitInputs(message)
