"""Write the bundle of a real call. It holds a user's own data, so git is told to ignore it."""

import argparse
import sys
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Final

import torch

from kernelgauge.model.case import BUNDLE_SUFFIX, Case
from kernelgauge.model.errors import describe
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op
from kernelgauge.model.status import Failure
from kernelgauge.model.tree import leaves
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.repro.bundle import manifest_of, write_manifest
from kernelgauge.repro.calls import names
from kernelgauge.repro.calls.judging import CallVerdict, platform_for, sample_of
from kernelgauge.repro.calls.objects import ObjectEncoder
from kernelgauge.repro.calls.real_call import CallForm, RealCall
from kernelgauge.repro.calls.scripts import Script
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial

PRIVATE_FOLDER: Final = Path(".kernelgauge/private")  # No report or CI job takes files from here.
_MARK: Final = "real-"  # how the names of these bundles begin
_IGNORED: Final = f"{_MARK}*{BUNDLE_SUFFIX}"
# The options of `kg.op` that are stored as they are, and those that are records.
PLAIN_OPTIONS: Final = ("mutates", "clobbers", "steps", "select", "properties", "devices")
FLAG_OPTIONS: Final = ("contiguous_upstream", "must_launch")
_DATA: Final = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Tensor)


def save_failure(
    call: RealCall, verdict: CallVerdict, folder: Path | None = None, *, prefix: str = ""
) -> Failure:
    """The verdict's failure with its bundle, or with a line that says why there is none."""
    assert verdict.failure is not None
    platform = verdict.platform
    if not verdict.trial.is_on_a_gpu:  # The emulator's second opinion has found it.
        platform = replace(platform, device=torch.device("cpu"))
    return _saved(call, verdict.trial, verdict.failure, platform, folder or PRIVATE_FOLDER, prefix)


def save_finding(
    call: RealCall,
    finding: Finding,
    platform: Platform | None = None,
    folder: Path | None = None,
    *,
    prefix: str = "",
) -> Failure:
    """Like `save_failure`, for a finding that the caller has made while it watched the call."""
    platform = platform or platform_for(call)
    trial = Trial(sample_of(call, Case({}, call.dtype), platform.device), (finding,))
    failure = failure_of(trial, finding)
    failure = replace(failure, circumstances=(*call.context, *failure.circumstances))
    return _saved(call, trial, failure, platform, folder or PRIVATE_FOLDER, prefix)


def _saved(
    call: RealCall, trial: Trial, failure: Failure, platform: Platform, folder: Path, prefix: str
) -> Failure:
    failure, encode = replace(failure, has_real_data=True), ObjectEncoder()
    # The failure's message may have advice added, and the trial keeps its values under its own.
    own = (each for each in trial.findings if failure.finding.message.startswith(each.message))
    finding = next(own, failure.finding)
    try:
        manifest = manifest_of(call.op, trial, finding, platform, encode)
        kernels = sorted({launch.kernel for launch in trial.kernel.launches})
        manifest["call"] = _section_of(call, encode) | {"kernels": kernels}
        _keep_out_of_git(folder)
        path = write_manifest(manifest, encode, folder, _MARK + prefix)
    except Exception as error:  # The failure matters more than its bundle.
        reason = str(error) if isinstance(error, OSError) else describe(error)
        lines = (*failure.circumstances, f"no bundle was written: {reason}")
        return replace(failure, circumstances=lines)
    lines = failure.circumstances
    if encode.lost:
        lines += (f"the bundle cannot hold {encode.lost[0]}, so its replay may need --target",)
    return replace(failure, bundle=str(path.absolute()), circumstances=lines)


def _keep_out_of_git(folder: Path) -> None:
    file = folder / ".gitignore"
    if not file.exists():
        write_atomically(file, f"# These bundles hold real data.\n{_IGNORED}\n/.gitignore\n")
    elif _IGNORED.encode() not in (text := file.read_bytes()).splitlines():
        write_atomically(file, text + f"\n{_IGNORED}\n".encode())


def _section_of(call: RealCall, encode: ObjectEncoder) -> dict[str, Any]:
    declared = call.declared
    section: dict[str, Any] = {
        "form": str(call.form),
        "positional": list(call.positional),
        "autocast": encode(call.autocast),
        "copies_objects": call.copies_objects,
        "context": list(call.context),
    }
    if call.form is not CallForm.OP:
        section |= {
            "kernel": encode(declared.kernel),
            "reference": encode(declared.reference),
            "grid": encode(call.grid),
            "options": _options_of(declared, encode),
        }
    return section | {"script": _script_of(encode), "objects": encode.objects}


def _options_of(op: Op, encode: ObjectEncoder) -> dict[str, Any]:
    options = {name: encode(getattr(op, name)) for name in (*PLAIN_OPTIONS, *FLAG_OPTIONS)}
    return options | {
        "tolerance": {name: asdict(tolerance) for name, tolerance in op.tolerance.items()},
        "known": [[rule.reason, rule.kind, rule.output] for rule in op.known],
        "rejects": [encode([rule.error, rule.when]) for rule in op.rejects],
        "guarantees": list(op.guarantees),
        "batches": [[list(batch.inputs), batch.dim] for batch in op.batches],
    }


def _is_data(value: Any) -> bool:
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        value = vars(value)
    is_plain = type(value) in (list, tuple, dict) or isinstance(value, _DATA)
    return is_plain and all(isinstance(leaf, _DATA) for leaf in leaves(value).values())


def _script_of(encode: ObjectEncoder) -> dict[str, Any]:
    """What a replay needs of `__main__`: names, and the globals that only a run gives a value."""
    main = sys.modules["__main__"]
    data: dict[str, Any] = {}
    modules: dict[str, Any] = {}
    if encode.script_names and (file := names.file_of(main)):
        script, namespace = Script(Path(file)), vars(main)

        def is_at_hand(name: str) -> bool:
            if name not in namespace or name.startswith("__"):
                return False
            return isinstance(namespace[name], torch.nn.Module) or _is_data(namespace[name])

        wanted: set[str] = set()
        while wanted != encode.script_names:  # A stored module may bring further classes.
            wanted = set(encode.script_names)
            for name in sorted(script.needs(wanted, is_at_hand)[1]):
                if script.is_computed(name) and is_at_hand(name):
                    stored = modules if isinstance(namespace[name], torch.nn.Module) else data
                    stored[name] = encode(namespace[name])
    return {"names": sorted(encode.script_names), "globals": data, "modules": modules}
