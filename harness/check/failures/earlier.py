"""The cases in which an op failed before, from the bundles and the history that those runs left.

Each is built again by today's builder. So one that the declaration no longer allows is left out,
where its stored tensors would raise a false alarm.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Final

import torch

from kernelgauge.model.case import BUNDLE_SUFFIX, PLAIN, Case
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.repro.bundle import Bundle, read_bundle, stem_of, strategies_of
from kernelgauge.repro.codec import Decoder, Encoder, has_opaque, revive_params
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import Triage
from kernelgauge.trial.workloads.size_limits import is_grown

_NEWEST: Final = 8


def _case_today(op: Op, case: Case, strategies: Mapping[str, str]) -> Case | None:
    """The stored case with today's params, or None if the declaration no longer allows it."""
    if case.params.keys() != op.params.keys():
        return None
    params = revive_params(op, case.params)
    listed = {name: spec for name, spec in op.params.items() if isinstance(spec, Size | tuple)}
    if (
        has_opaque(params)
        or strategies != strategies_of(op)
        or case.guarantee not in (None, *op.guarantees)
        or any(params[name] not in spec for name, spec in listed.items())
        or not holds(op.where, params)
    ):
        return None
    if case.tuned_by and case.earlier_case:
        if (earlier := _case_today(op, case.earlier_case, strategies)) is None:
            return None
        changes = {name: earlier.params[name] for name in case.tuned_by.params}
        case = replace(case, tuned_by=replace(earlier, params=changes))
    upstream = (replace(spec, layout=PLAIN.layout) for spec in case.upstream)
    return replace(
        case, params=params, upstream=tuple(upstream) if op.contiguous_upstream else case.upstream
    )


def _bundled_case(op: Op, bundle: Bundle) -> Case | None:
    same_op = (bundle.op, Path(bundle.file).name) == (op.name, op.file.name)
    if not (same_op and bundle.sample.steps):
        return None
    return _case_today(op, bundle.sample.case, bundle.strategies)


def earlier_failures(
    op: Op, dtype: torch.dtype, folder: Path, found_on: str | None = None
) -> Iterator[Case]:
    """Newest first. A bundle that cannot be read is no reason to stop a check.

    Where two engines search at once, each takes the bundles that were `found_on` its own device.
    """
    written = {}
    with contextlib.suppress(OSError):
        written = {
            p: p.stat().st_mtime for p in folder.glob(f"{stem_of(op, dtype)}-*{BUNDLE_SUFFIX}")
        }
    seen = {repr(None)}
    for path in sorted(written, key=written.__getitem__, reverse=True)[:_NEWEST]:
        try:
            bundle = read_bundle(path)
            is_ours = found_on in (None, bundle.environment["device"])
            case = _bundled_case(op, bundle) if is_ours else None
        except (UsageError, OSError, RuntimeError, ValueError):  # or its params are tensors
            continue
        if case and repr(case) not in seen:
            seen.add(repr(case))
            yield case


def recipe_of(op: Op, trial: Trial) -> str:
    """The trial's case as JSON, which a history keeps. Empty if a param is a tensor.

    It is also empty for a grown workload, since every check finds the limits anew.
    """
    if is_grown(op, trial):
        return ""
    encode = Encoder()
    recipe = {
        "case": encode.case(op, trial.sample.case),
        "strategies": strategies_of(op),
        "is_dry": not trial.sample.steps,
    }
    return "" if encode.memories else json.dumps(recipe, separators=(",", ":"))


class OpenFindings:
    """The findings that a history holds for an op. Each is fixed once its own case has passed."""

    def __init__(self, op: Op, dtype: torch.dtype, recipes: Iterable[str]) -> None:
        self.cases: list[Case] = []  # those within the ranges; workloads run anyway
        self.cleared: list[str] = []  # the recipes of those that have now passed
        self._recipes: dict[tuple[str, bool], list[str]] = {}
        for recipe in recipes:
            with contextlib.suppress(UsageError, KeyError, TypeError, ValueError, IndexError):
                stored = json.loads(recipe)
                case = Decoder([], {}, torch.device("cpu")).case(stored["case"])
                today = None if stored["is_dry"] else _case_today(op, case, stored["strategies"])
                if today is not None and today.dtype == dtype:
                    self.cases.append(today)
                case = today or replace(case, params=revive_params(op, case.params))
                self._recipes.setdefault((repr(case), stored["is_dry"]), []).append(recipe)

    def note(self, trial: Trial, verdict: Triage) -> None:
        if self._recipes and not (verdict.new or verdict.unchecked or trial.guarantee_untested):
            self.cleared += self._recipes.pop((repr(trial.sample.case), not trial.sample.steps), [])
