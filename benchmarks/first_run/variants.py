"""Cheaper forms of the bundled ops, each declared by a small file that any command can take."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from first_run import turns

if TYPE_CHECKING:
    from kernelgauge.model.op import Op

EAGER: Final = "torch"  # the name of each op's baseline that compiles nothing
_TINY: Final = 16


class Form(StrEnum):
    WHOLE = "whole"
    DRAWN = "drawn"  # with no pinned cases and no workloads, each of which compiles anew
    FIRST_WORKLOAD = "first_workload"  # Its baselines that compile give up near the deadline.


def target_of(name: str, form: Form, is_tiny: bool, folder: Path) -> str:
    """The TARGET of a command, for that form of a bundled op."""
    if form is Form.WHOLE and not is_tiny:
        return name
    file = folder / f"{name}_{form}.py"
    file.write_text(
        f"from first_run.variants import variant\n\nop = variant({name!r}, '{form}', {is_tiny})\n"
    )
    return str(file)


def variant(name: str, form: str, is_tiny: bool) -> Op:
    op: Op = getattr(importlib.import_module(f"kernelgauge.suites.{name}"), name)
    if is_tiny:
        op = _tiny(op)
    if form == Form.DRAWN:
        return replace(op, cases=(), workloads=(), dry_runs=())
    if form == Form.FIRST_WORKLOAD:
        baselines = {
            name: rival if name == EAGER else _giving_up(rival)
            for name, rival in op.baselines.items()
        }
        return replace(op, workloads=op.workloads[:1], baselines=baselines)
    return op


def _giving_up(rival: Callable[..., Any]) -> Callable[..., Any]:
    from kernelgauge.model.options import DeclaredBaseline

    if isinstance(rival, DeclaredBaseline):
        return replace(rival, function=turns.giving_up(rival.function))
    return turns.giving_up(rival)


def _tiny(op: Op) -> Op:
    """For a rehearsal: one workload, no size over 16, and no baseline that compiles."""
    from kernelgauge.model.options import Size, holds

    ranges: dict[str, Any] = dict(op.params)
    within, cut = dict(op.workloads[0].params), dict(op.workloads[0].params)
    for name, size in op.params.items():
        if isinstance(size, Size):
            ranges[name] = replace(size, high=min(size.high, _TINY))
            within[name], cut[name] = min(cut[name], ranges[name].high), min(cut[name], _TINY)
    workload = replace(op.workloads[0], params=within if holds(op.where, within) else cut)
    baselines = {EAGER: op.baselines[EAGER]}
    return replace(
        op, params=ranges, workloads=(workload,), baselines=baselines, cases=(), dry_runs=()
    )
