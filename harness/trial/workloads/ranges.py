"""Refuse ranges whose largest case would pass the memory cap, before any of it is allocated."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import tensors
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError, Unsupported
from kernelgauge.model.op import Op, OpRef, format_params
from kernelgauge.model.options import Size
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.workloads.cap import BYTES_PER_ELEMENT, GIB, Cap
from kernelgauge.trial.workloads.own_process import last_answer

_SAFETY: Final = 4  # on the rough estimate, for results and intermediates larger than the inputs


def require_ranges_fit(
    op: Op, ref: OpRef | None, dtype: torch.dtype, platform: Platform, cap_gib: float | None
) -> None:
    """Call this inside `platform.host(op)`. Raises DeclarationError, with the param to lower.

    The emulator's lower cap does not apply, since it only saves time. Nor does a cap of 0.
    """
    small, _, most = Schedule(op, dtype, 0).opening_params()
    need = _rough_need(op, Case(small, dtype), most, platform) * _SAFETY
    if need <= min(cap_gib or 1, 1) * GIB:  # no default cap is lower
        return
    cap = replace(Cap.on(platform, cap_gib or None, is_emulated=False), bounds_time=False)
    if need > cap.most_bytes:
        refusal = last_answer(_refusal, op, ref, (dtype, cap))
        if refusal and isinstance(refusal, str):
            raise DeclarationError(refusal)


def _rough_need(op: Op, small: Case, most: dict[str, Any], platform: Platform) -> float:
    """From the inputs of a small case, as if they grew with all sizes or with one size squared.

    This spares most ops the dry run, whose imports take seconds.
    """
    sizes = [name for name, spec in op.params.items() if isinstance(spec, Size)]
    ratios = [most[name] / max(small.params[name], 1) for name in sizes]
    if not ratios:
        return 0
    try:
        inputs = build_sample(replace(op, steps=1), small, platform.device).steps
    except Unsupported:
        return 0
    elements = max((tensor.numel() for tensor in tensors(inputs).values()), default=0)
    return elements * max(math.prod(ratios), max(ratios) ** 2) * BYTES_PER_ELEMENT


def _refusal(op: Op, question: tuple[torch.dtype, Cap]) -> Iterator[str]:
    """Empty if the largest case fits."""
    (dtype, cap), op = question, replace(op, steps=1)
    most = Schedule(op, dtype, 0).opening_params()[-1]
    if cap.need(op, most, dtype) is not None:
        yield ""
        return
    sizes = {name: spec for name, spec in op.params.items() if isinstance(spec, Size)}
    largest = format_params({name: most[name] for name in sizes})
    refusal = f"the largest case of `params` ({largest}) would take more than {cap}."
    ending = "put larger sizes in `workloads`, or raise --memory-cap"
    for name in sorted(sizes, key=most.__getitem__, reverse=True):
        spec, top = sizes[name], most[name]
        while (top := top // 2 // spec.multiple_of * spec.multiple_of) >= max(spec.low, 1):
            if cap.need(op, most | {name: top}, dtype) is not None:
                yield f"{refusal} Lower the top of `{name}` to {top:,} and {ending}"
                return
    yield f"{refusal} Lower the tops of {', '.join(f'`{name}`' for name in sizes)} and {ending}"
