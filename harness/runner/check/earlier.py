"""The cases in which an op failed before, from the bundles that those runs left.

Each is built again by today's builder. So one that the declaration no longer allows is left out,
where its stored tensors would raise a false alarm.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Final

import torch

from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.runner.repro.bundle import Bundle, read_bundle, stem_of, strategies_of
from kernelgauge.runner.repro.bundle_header import SUFFIX
from kernelgauge.runner.repro.codec import has_opaque, revive_params

_NEWEST: Final = 8


def _case_today(op: Op, bundle: Bundle) -> Case | None:
    case = bundle.sample.case
    same_op = (bundle.op, Path(bundle.file).name) == (op.name, op.file.name)
    if not (same_op and bundle.sample.steps and case.params.keys() == op.params.keys()):
        return None
    params = revive_params(op, case.params)
    listed = {name: spec for name, spec in op.params.items() if isinstance(spec, Size | tuple)}
    if (
        has_opaque(params)
        or bundle.strategies != strategies_of(op)
        or case.guarantee not in (None, *op.guarantees)
        or any(params[name] not in spec for name, spec in listed.items())
        or not holds(op.where, params)
    ):
        return None
    upstream = (replace(one, layout=PLAIN.layout) for one in case.upstream)
    return replace(
        case, params=params, upstream=tuple(upstream) if op.contiguous_upstream else case.upstream
    )


def earlier_failures(op: Op, dtype: torch.dtype, folder: Path) -> Iterator[Case]:
    """Newest first. A bundle that cannot be read is no reason to stop a check."""
    written = {}
    with contextlib.suppress(OSError):
        written = {p: p.stat().st_mtime for p in folder.glob(f"{stem_of(op, dtype)}-*{SUFFIX}")}
    seen = {repr(None)}
    for path in sorted(written, key=written.__getitem__, reverse=True)[:_NEWEST]:
        try:
            case = _case_today(op, read_bundle(path))
        except (UsageError, OSError, RuntimeError, ValueError):  # or its params are tensors
            continue
        if case and repr(case) not in seen:
            seen.add(repr(case))
            yield case
