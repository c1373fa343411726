"""Write a bundle out as a script of plain PyTorch calls, for a bug report or a debugger."""

import base64
import textwrap
import zlib
from pathlib import Path
from typing import Any, Final

import jinja2
import torch

from kernelgauge.generate.float4 import FLOAT4
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import distance
from kernelgauge.model import sanitizer
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import SANITIZER, Finding, Kind
from kernelgauge.model.op import Op, dtype_name, format_params
from kernelgauge.model.options import WAIVABLE
from kernelgauge.model.tree import GRAD, RESULT, is_under
from kernelgauge.repro.bundle import Bundle
from kernelgauge.repro.calls.signatures import fitted_inputs
from kernelgauge.repro.codec import Encoder, has_opaque, named_dtype

_MOST_SPELLED_OUT: Final = 64  # elements; a larger tensor is written as compressed bytes
# A plain call on a GPU may hide any other kind: unwritten memory is not marked there, device
# asserts are off, and a race goes either way.
_SHOWN_BY_ANY_CALL: Final = frozenset(
    {Kind.SHAPE, Kind.DTYPE, Kind.DEVICE, Kind.EXCEPTION, Kind.COMPILE, Kind.NOT_REJECTED}
)


def _memory(encode: Encoder, key: str) -> str:
    memory = encode.memories[key]
    dtypes = {view["dtype"] for view in encode.views if view["memory"] == key}
    dtype = named_dtype(dtypes.pop())
    if dtype == FLOAT4:  # Torch cannot make it from numbers.
        dtype = torch.uint8
    if not dtypes and not dtype.is_complex and len(memory) <= _MOST_SPELLED_OUT * dtype.itemsize:
        values = memory.view(dtype).tolist() if len(memory) else []
        return f"torch.tensor({values}, dtype={dtype})"
    text = base64.b64encode(zlib.compress(memory.numpy().tobytes())).decode()
    lines = "".join(f'    "{text[at : at + 92]}"\n' for at in range(0, len(text), 92))
    return f"unpack(\n{lines})"


def _source(node: Any) -> str:
    """The Python expression for an encoded value."""
    match node:
        case {"float": text}:
            return f"float({text!r})"
        case {"list": items}:
            return f"[{', '.join(map(_source, items))}]"
        case {"tuple": items}:
            return f"({''.join(f'{_source(item)}, ' for item in items)})"
        case {"dict": pairs}:
            return "{" + ", ".join(f"{key!r}: {_source(item)}" for key, item in pairs) + "}"
        case {"dtype": name}:
            return f"torch.{name}"
        case {"device": _}:
            return "torch.device(DEVICE)"
        case {"tensor": index}:
            return f"t{index}"
    return repr(node)


def _allowed(seen: Comparison) -> torch.Tensor:
    """The allowances. An element that the judge excused has an infinite one."""
    near = distance(seen.actual, seen.expected) <= seen.allowed
    return torch.where(near | seen.wrong, seen.allowed, torch.inf)


def _waived(op: Op, finding: Finding) -> dict[str, str]:
    """The op's known faults of other kinds, at which the emulator would stop before this one."""
    rules = [rule for rule in op.known if rule.kind in WAIVABLE and rule.kind is not finding.kind]
    return {str(rule.kind): rule.reason for rule in rules}


def _sanitizer_for(finding: Finding) -> dict[str, Any] | None:
    """What the script needs to run itself under the sanitizer that made this finding."""
    if not finding.needs_sanitizer:
        return None
    tool = finding.sanitizer_tool
    return {
        "program": SANITIZER,
        "options": sanitizer.options_for(tool),
        "environment": sanitizer.ENVIRONMENT,
        "reported": sanitizer.REPORTED,
        "skips_triton": tool != sanitizer.MEMORY_TOOL,
    }


def to_script(op: Op, bundle: Bundle) -> str:
    sample, finding, seen = bundle.sample, bundle.finding, bundle.seen
    is_host_tensor = finding.kind is Kind.DEVICE and finding.source is not None
    if not sample.steps or is_host_tensor or finding.kind in (Kind.FALLBACK, Kind.GUARANTEE):
        raise UsageError(f"only `kernelgauge repro` can show a finding of kind {finding.kind}")
    is_output = is_under(finding.subject, RESULT) or finding.subject.endswith(GRAD)
    if finding.kind is Kind.INPUT_MODIFIED and is_output and sample.case.second_call:
        raise UsageError(
            "only `kernelgauge repro` can show that the next call overwrites an output"
        )
    if has_opaque([sample.steps, sample.earlier]):
        raise UsageError(
            "a script cannot hold these inputs: one is a module, dataclass or function"
        )
    if bundle.call:
        fitted_inputs(op, sample.steps[0], "the bundle")
        if bundle.call.section.get("autocast"):
            raise UsageError("only `kernelgauge repro` can replay a call under autocast")
    encode, last = Encoder(), finding.step or len(sample.steps)
    upstream = [
        {name: grad for (at, name), grad in sample.upstream.items() if at == step}
        for step in range(1, last + 1)
    ]
    needs_exact_run = bool(seen and seen.needs_exact_run)
    needs_emulator = needs_exact_run or bundle.environment["device"] == "cpu"
    is_derivative = finding.kind is Kind.GRADIENT and op.reference is None
    needs_judge = needs_exact_run or bundle.needs_bands or is_derivative
    needs_judge = needs_judge or bool(seen and seen.needs_judge)
    may_hide = not (needs_emulator or finding.needs_sanitizer or finding.kind in _SHOWN_BY_ANY_CALL)
    seen = None if needs_judge else seen
    values = {
        "steps": sample.steps[:last],
        "upstream": upstream,
        "earlier": sample.earlier if sample.case.second_call or sample.case.tuned_by else None,
        "expected": seen and seen.expected,
        "allowed": seen and _allowed(seen),
    }
    sources = {name: _source(encode(value)) for name, value in values.items()}
    parts = op.module.split(".") if op.module.split(".")[-1] == op.file.stem else [op.file.stem]
    template = Path(__file__).with_name("templates") / "script.py.jinja"
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["repr"] = repr
    case = f"{format_params(sample.case.params)}, {dtype_name(sample.case.dtype)}"
    about = "\n".join([finding.message, f"Case: {case}", *bundle.borrowed])
    return environment.from_string(template.read_text()).render(
        sources,
        op=op,
        needs_judge=needs_judge,
        ends_with_judge=may_hide and not needs_judge,
        needs_emulator=needs_emulator,
        needs_card=bundle.needs_card and not needs_emulator,
        card=bundle.environment["card"],
        waived=_waived(op, finding),
        sanitizer=_sanitizer_for(finding),
        has_float4_subject=bool(seen and seen.dtype == FLOAT4),
        about=[line for part in about.splitlines() for line in textwrap.wrap(part, 96)],
        root=str(op.file.parents[len(parts) - 1]),
        module=".".join(parts),
        memories={key: _memory(encode, key) for key in encode.memories},
        views=encode.views,
        case=sample.case,
        kind=str(finding.kind),
        subject=finding.subject,
        configs=dict(bundle.configs),
        borrows=bool(bundle.borrowed),
        gpu=bundle.environment["gpu"],
    )
