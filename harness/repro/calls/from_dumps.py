"""Make a real call of a declared op from a dump of its inputs.

A file loses much that a call had. The builder's own inputs show what it was: which inputs require
grad, and which were Python numbers or lists.
"""

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.generate.copies import dress_like, map_tensors, tensors
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op
from kernelgauge.model.tree import RESULT
from kernelgauge.repro.calls.arguments import parameters_of
from kernelgauge.repro.calls.real_call import RealCall, call_of_op
from kernelgauge.repro.calls.signatures import example_inputs, fitted_inputs, input_names
from kernelgauge.repro.codec import named_dtype
from kernelgauge.repro.dumps import Dump

UPSTREAM_KEY: Final = "grad_output"
_SCALARS: Final = (bool, int, float)
_WORDS: Final = {"true": True, "false": False, "null": None, "none": None}

Examples = Sequence[Mapping[str, Any]]


def parse_value(text: str) -> Any:
    """A literal in Python or JSON, or a dtype. Any other text is a string."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    with contextlib.suppress(ValueError):
        return named_dtype(text.removeprefix("torch.")) if "torch." in text else float(text)
    return text


def _by_name(op: Op, content: Any, source: str) -> dict[str, Any]:
    """A dump may be a dict, the arguments in order, one tensor, or `args` and `kwargs`."""
    names = input_names(op)
    args: Any = ()
    kwargs: Any = {}
    if isinstance(content, Mapping):
        kwargs = content
        if content and {"args", "kwargs"} - set(names) >= content.keys():
            args, kwargs = content.get("args", ()), content.get("kwargs", {})
    elif isinstance(content, list | tuple):
        args = content
        is_a_pair = len(content) == 2 and isinstance(content[1], Mapping)
        if is_a_pair and isinstance(content[0], tuple) and set(names) >= content[1].keys():
            args, kwargs = content
    elif isinstance(content, torch.Tensor):
        args = (content,)
    else:
        raise UsageError(
            f"{source} holds a {type(content).__name__}: save a dict of {', '.join(names)}"
        )
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
        raise UsageError(f"{source}: `args` must be a tuple, and `kwargs` a dict")
    if len(args) > len(names):
        raise UsageError(
            f"{source} holds {len(args)} arguments, but op {op.name} takes {', '.join(names)}"
        )
    return dict(zip(names, args, strict=False)) | {str(key): each for key, each in kwargs.items()}


def _regrouped(inputs: dict[str, Any], examples: Examples) -> dict[str, Any]:
    """A safetensors file has `params.0` and `params.1` for a list, and `state.step` for a dict."""
    grouped: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for key, value in inputs.items():
        parts = re.fullmatch(r"(\w+)(?:\.(.+)|\[(\d+)\])", key)
        if parts and isinstance(examples[0].get(parts[1]), list | tuple | dict):
            groups.setdefault(parts[1], {})[parts[2] or parts[3]] = value
        else:
            grouped[key] = value
    for name, items in groups.items():
        positions = [str(at) for at in range(len(items))]
        if isinstance(examples[0][name], dict):
            grouped[name] = items
        elif set(items) == set(positions):
            grouped[name] = [items[at] for at in positions]
        else:
            grouped |= {f"{name}.{key}": value for key, value in items.items()}
    return grouped


def _as_the_builder_gives(name: str, value: Any, examples: Examples) -> Any:
    """A number or a shape that was saved as a tensor becomes what it was."""
    given = [example[name] for example in examples if example.get(name) is not None]
    if not given or not isinstance(value, torch.Tensor):
        return value
    kinds = {type(each) for each in given}
    if kinds <= set(_SCALARS) and value.numel() == 1:
        number = value.item()
        if float in kinds:
            return float(number)
        if int in kinds and float(number).is_integer():
            return int(number)
        return bool(number) if kinds == {bool} else number
    if kinds <= {list, tuple, torch.Size} and not tensors(given) and value.dim() == 1:
        return type(given[0])(value.tolist())
    return value


def _from_the_builder(missing: Sequence[str], examples: Examples) -> dict[str, Any]:
    """The plain values that the builder gives in every case."""
    found = {}
    for name in missing:
        values = [example.get(name, ...) for example in examples]
        is_plain = all(
            isinstance(each, (*_SCALARS, str, torch.dtype, type(None))) for each in values
        )
        if values and is_plain and len(set(values)) == 1:
            found[name] = values[0]
    return found


def _with_gradients(inputs: dict[str, Any], examples: Examples) -> dict[str, Any]:
    """An input requires grad if the builder's does. One that it never makes stays as it is."""
    wanted: dict[str, bool] = {}
    for example in examples:
        for path, tensor in tensors(example).items():
            family = re.sub(r"\[\d+\]", "[]", path)
            wanted[family] = wanted.get(family, False) or tensor.requires_grad

    def dressed(path: str, tensor: torch.Tensor) -> torch.Tensor:
        needs = wanted.get(re.sub(r"\[\d+\]", "[]", path), tensor.requires_grad)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        return dress_like(tensor.detach(), tensor).requires_grad_(needs and is_float)

    return map_tensors(dressed, inputs)


def call_of_dump(op: Op, dump: Dump, source: str, settings: Mapping[str, str]) -> RealCall:
    """`settings` are those of `--set`. The call's context says what the file did not give."""
    inputs, names = _by_name(op, dump.content, source), input_names(op)
    upstream = None if UPSTREAM_KEY in names else inputs.pop(UPSTREAM_KEY, None)
    examples = example_inputs(op)
    if dump.holds_only_tensors and examples:
        inputs = _regrouped(inputs, examples)
    takes = {*names, *parameters_of(op.kernel), *(name for each in examples for name in each)}
    stated = {name: text for name, text in dump.metadata.items() if name in takes - set(inputs)}
    for name, text in {**stated, **settings}.items():
        is_text = any(isinstance(example.get(name), str) for example in examples)
        value = parse_value(text)
        inputs[name] = text if is_text and not isinstance(value, str | None) else value
    inputs = {name: _as_the_builder_gives(name, value, examples) for name, value in inputs.items()}

    missing = sorted(takes - set(inputs))
    built = _from_the_builder(missing, examples) if dump.holds_only_tensors else {}
    try:
        inputs = fitted_inputs(op, inputs | built, source)
    except UsageError as error:
        scalars = [name for name in missing if name not in built and examples]
        scalars = [name for name in scalars if not tensors([each.get(name) for each in examples])]
        if not scalars:
            raise
        raise UsageError(f"{error}. A number can be given as --set {scalars[0]}=VALUE") from None
    call = call_of_op(op, (), _with_gradients(inputs, examples))

    context = [
        f"{name} is not in the file, so it is the builder's {value!r}"
        for name, value in built.items()
    ]
    for name, parameter in parameters_of(op.kernel).items():
        if name not in inputs and parameter.default is not parameter.empty:
            context.append(
                f"{name} is not in the file, so it is the default, {parameter.default!r}"
            )
    return replace(call, upstream=tensors(upstream, RESULT), context=tuple(context))
