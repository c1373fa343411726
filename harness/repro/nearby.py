"""Try the cases that differ from a failing one in one thing."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.sizes import around
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.model.options import Size, holds
from kernelgauge.repro.bundle import Bundle
from kernelgauge.repro.codec import has_opaque
from kernelgauge.trial.guarantees import run_sample
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.triage import triage
from kernelgauge.workers import isolation

_NEARBY_S: Final = 20.0


def _neighbours(op: Op, case: Case, blocks: frozenset[int]) -> Iterator[tuple[str, Case]]:
    """Cases that differ in one thing."""
    plain = Case(case.params, case.dtype)
    for label, field_name in (
        ("a plain upstream gradient", "upstream"),
        ("nothing frozen", "frozen"),
        ("a gradient for every result", "unused"),
        ("a warm autotuner", "first_call"),
        ("no call before", "second_call"),
        ("no earlier call with the same autotune key", "tuned_by"),
        ("the first autotune config", "config"),
    ):
        yield label, replace(case, **{field_name: getattr(plain, field_name)})
    for label, change in (("contiguous inputs", "layout"), ("normal values", "values")):
        specs = tuple(replace(spec, **{change: getattr(PLAIN, change)}) for spec in case.specs)
        yield label, replace(case, specs=specs)
    for name, spec in op.params.items():
        now = case.params[name]
        if isinstance(spec, Size):
            marks = [1 << now.bit_length(), *(-(-now // block) * block for block in blocks)]
            others = sorted({*around(spec, [now]), *(n for n in marks if n in around(spec, [n]))})
        else:
            others = list(spec[:4]) if isinstance(spec, tuple) else []
        for value in others:
            yield f"{name}={value!r}", replace(case, params={**case.params, name: value})
    for dtype in op.dtypes:
        yield dtype_name(dtype), replace(case, dtype=dtype)


def nearby_verdicts(op: Op, bundle: Bundle, case: Case, platform: Platform) -> dict[str, list[str]]:
    verdicts: dict[str, list[str]] = {"passes": [], "fails": []}
    if has_opaque(dict(case.params)) or set(case.params) != set(op.params):
        return verdicts
    if case.guarantee and case.second_call:  # Buffers that the largest call grew are still large.
        return verdicts
    launches = bundle.finding.kind is Kind.FALLBACK
    deadline = time.monotonic() + _NEARBY_S
    for label, other in _neighbours(op, case, bundle.blocks):
        if repr(other) == repr(case) or not holds(op.where, other.params):
            continue
        if (time.monotonic() > deadline or isolation.losses_to_avoid()) and not isolation.pending():
            break
        try:
            sample = build_sample(op, other, platform.device)
            trial = run_sample(op, sample, platform, effort=Effort.SURE, expects_launch=launches)
        except UsageError:
            continue
        if triage(op, trial).new:
            verdicts["fails"].append(label)
        elif not (trial.findings or trial.unchecked or trial.outputs.is_empty):
            verdicts["passes"].append(label)
    return verdicts
