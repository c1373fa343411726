"""Run a bundle against today's code."""

import importlib.util
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import private_copy
from kernelgauge.generate.sizes import around
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.model.options import Size, holds
from kernelgauge.runner.check.results import Failure
from kernelgauge.runner.check.search import FALLBACK
from kernelgauge.runner.process import pool, targets
from kernelgauge.runner.repro.bundle import Bundle, read_bundle, sample_for
from kernelgauge.runner.repro.codec import has_opaque, revive_params
from kernelgauge.runner.trial.failures import failure_of
from kernelgauge.runner.trial.run import Platform, Trial, run_trial
from kernelgauge.runner.trial.workloads import check_workload

_NEARBY_S: Final = 20.0


@dataclass
class Replay:
    failures: list[Failure]
    unchecked: str | None
    margin: float
    nearby: dict[str, list[str]] = field(default_factory=dict)  # "passes" and "fails"


def find_source(bundle: Bundle, path: Path) -> Path:
    """The file that declares the bundle's op, on this machine. Nothing is imported to find it."""
    relative = Path(bundle.relative_file)
    places = [relative, Path(bundle.file), *(at / relative for at in path.absolute().parents)]
    package, *inner = bundle.module.split(".")
    spec = importlib.util.find_spec(package) if package.isidentifier() and inner else None
    if bundle.module.startswith(f"{targets.BUNDLED}."):
        spec, inner = importlib.util.find_spec(targets.BUNDLED), inner[1:]
    folders = spec.submodule_search_locations or () if spec else ()
    places += [Path(folder, *inner).with_suffix(".py") for folder in folders]
    for place in [*places, Path(relative.name), path.parent / relative.name]:
        if place.suffix == ".py" and place.is_file():
            return place.resolve()
    raise UsageError(
        f"op {bundle.op} was declared in {bundle.file}, which is not on this machine. "
        "Run this from the project's root, or name the file with --target FILE"
    )


def rerun(op: Op, bundle: Bundle, stage: Platform) -> Trial:
    """Call this inside `stage.host(op)`."""
    if not bundle.sample.steps:
        case = bundle.sample.case
        return check_workload(op, replace(case, params=revive_params(op, case.params)), stage)
    sample = sample_for(op, bundle, stage.device)
    trial = run_trial(op, sample, stage)
    if not trial.findings and sample.earlier and not sample.case.second_call:
        second = replace(sample, case=replace(sample.case, second_call=True))
        trial = again if (again := run_trial(op, second, stage)).findings else trial
    return _with_fallback(trial, bundle)


def _with_fallback(trial: Trial, bundle: Bundle) -> Trial:
    if bundle.finding.kind is Kind.FALLBACK and trial.falls_back:
        trial.findings.append(FALLBACK)
    return trial


def _neighbours(op: Op, case: Case, blocks: frozenset[int]) -> Iterator[tuple[str, Case]]:
    """Cases that differ in one thing."""
    plain = Case(case.params, case.dtype)
    for label, field_name in (
        ("a plain upstream gradient", "upstream"),
        ("nothing frozen", "frozen"),
        ("a gradient for every result", "unused"),
        ("a warm autotuner", "first_call"),
        ("no call before", "second_call"),
        ("the first autotune config", "config"),
    ):
        yield label, replace(case, **{field_name: getattr(plain, field_name)})
    for label, change in (("contiguous inputs", "layout"), ("normal values", "values")):
        looks = tuple(replace(look, **{change: getattr(PLAIN, change)}) for look in case.looks)
        yield label, replace(case, looks=looks)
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


def _nearby(op: Op, bundle: Bundle, case: Case, stage: Platform) -> dict[str, list[str]]:
    verdicts: dict[str, list[str]] = {"passes": [], "fails": []}
    if has_opaque(dict(case.params)) or set(case.params) != set(op.params):
        return verdicts
    deadline = time.monotonic() + _NEARBY_S
    for label, other in _neighbours(op, case, bundle.blocks):
        if repr(other) == repr(case) or not holds(op.where, other.params):
            continue
        if time.monotonic() > deadline:
            break
        try:
            trial = run_trial(op, build_sample(op, other, stage.device), stage, closest=1)
        except UsageError:
            continue
        if not trial.unchecked and not (trial.empty and not trial.findings):
            verdicts["fails" if _with_fallback(trial, bundle).findings else "passes"].append(label)
    return verdicts


def replay(order: tuple[Path, OpRef, Platform], beat: pool.Progress = lambda _: None) -> Replay:
    path, ref, stage = order
    op, bundle = targets.load(ref), read_bundle(path, stage.device)
    beat(None)
    with stage.host(op):
        trial = rerun(op, bundle, stage)
        failures = [failure_of(op, trial, finding, stage, None) for finding in trial.findings]
        result = Replay(failures, trial.unchecked, trial.margin)
        if failures and bundle.sample.steps:
            result.nearby = _nearby(op, bundle, trial.sample.case, stage)
    return result


def debug(path: Path, ref: OpRef, stage: Platform) -> None:
    """Open pdb where the kernel raised, or else with the case's tensors in hand."""
    import pdb

    op, bundle = targets.load(ref), read_bundle(path, stage.device)
    with stage.host(op):
        trial = rerun(op, bundle, stage)
        if trial.error is not None and trial.findings and trial.findings[0].kind is Kind.EXCEPTION:
            pdb.post_mortem(trial.error.__traceback__)
            return
        names: dict[str, object] = {"torch": torch, "kernel": op.kernel, "reference": op.reference}
        if trial.sample.steps:
            names["inputs"] = private_copy(trial.sample.steps[0])
            names["upstream"] = {name: grad for (_, name), grad in trial.sample.upstream.items()}
        if seen := next(iter(trial.mismatches.values()), bundle.seen):
            names |= {"actual": seen.actual, "expected": seen.expected, "allowed": seen.allowed}
        print(f"In scope: {', '.join(names)}. Try: debug kernel(**inputs)")
        pdb.run("pass", names)
