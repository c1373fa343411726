"""A bundle: one safetensors file that holds a failing case. docs/repro.md has the format."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from platform import python_version
from typing import Any, Final

import safetensors
import safetensors.torch
import torch

import kernelgauge
from kernelgauge.generate.build import build_earlier, build_sample
from kernelgauge.judge.comparison import Comparison
from kernelgauge.model import sanitizer
from kernelgauge.model.case import BUNDLE_SUFFIX, Sample, TensorSpec
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import SANITIZER, Cause, Finding, Kind, SourceLine
from kernelgauge.model.op import Op, dtype_name, without_addresses
from kernelgauge.model.options import Size
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.repro.bundle_header import (
    FORMAT,
    MOST_BYTES,
    MOST_HEADER_BYTES,
    VERSION,
    damage_refused,
    read_manifest,
)
from kernelgauge.repro.codec import (
    Decoder,
    Encoder,
    has_opaque,
    named_dtype,
    revive_inputs,
    revive_params,
)
from kernelgauge.trial.calls.earlier_tuning import borrowed_configs
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.workers.sources import as_at_home

_ENVIRONMENT: Final = ("device", "card", "gpu", "python", "torch", "triton", "kernelgauge")
_CALL_KEYS: Final = ("form", "context", "objects")  # These are read before any replay.


@dataclass(frozen=True)
class StoredCall:
    """What the bundle of a real call has besides. `calls.loading` makes the call from it."""

    section: Mapping[str, Any]  # the manifest's `call`
    inputs: Any  # as JSON, since the objects among them take imports to decode
    decode: Decoder


@dataclass(frozen=True)
class Bundle:
    op: str
    file: str  # where the op was declared, on the machine that found the failure
    relative_file: str  # the same, from that run's working directory
    module: str
    finding: Finding
    sample: Sample  # It has no steps if a dry run found the failure.
    seen: Comparison | None  # the result that was wrong
    blocks: frozenset[int]
    configs: Mapping[str, str]  # the autotune config that each kernel ran with
    any_config: frozenset[str]  # the kernels whose config the failure does not need
    environment: Mapping[str, str]
    strategies: Mapping[str, str]  # see `strategies_of`
    needs_bands: bool = False  # Only guard bands show the failure.
    needs_card: bool = False  # A GPU found it, and the emulator is not known to show it.
    borrowed: tuple[str, ...] = ()  # see `borrowed_configs`
    call: StoredCall | None = None  # set if the inputs are a user's real data

    @property
    def device(self) -> str:
        """The device on which the failure was found. A dry run is always on the CPU."""
        return self.environment["device"] if self.sample.steps else "cpu"

    @property
    def is_of_an_op(self) -> bool:
        """Whether a declaration has its code. Other real calls name theirs themselves."""
        return self.call is None or self.call.section["form"] == "op"

    def dtype_in(self, op: Op) -> torch.dtype:
        """The dtype whose search runs it, if it is among the op's `cases`."""
        own = self.sample.case.dtype
        return own if own in op.dtypes else op.dtypes[0]


def _environment(platform: Platform) -> dict[str, str]:
    on_gpu = platform.device.type == "cuda"
    return {
        "device": platform.device.type,
        "card": torch.cuda.get_device_name() if on_gpu else "",
        "gpu": platform.gpu,
        "python": python_version(),
        "torch": str(torch.__version__),
        "triton": metadata.version("triton"),
        "kernelgauge": kernelgauge.__version__,
    }


def _checksum(memories: Mapping[str, torch.Tensor]) -> int:
    total = 0
    for key in sorted(memories):
        total = zlib.crc32(memories[key].numpy().data, total)
    return total


def _stem(op: str, dtype: str) -> str:
    name = re.sub(r"[^\w.]+", "_", op, flags=re.ASCII)[:60].lstrip(".")
    return f"{name}-{dtype}"


def stem_of(op: Op, dtype: torch.dtype) -> str:
    """How the names of an op's bundles begin."""
    return _stem(op.name, dtype_name(dtype))


def strategies_of(op: Op) -> dict[str, str]:
    """The text of each param that is a Hypothesis strategy, to tell later if it has changed."""
    specs = op.params.items()
    return {k: without_addresses(repr(v)) for k, v in specs if not isinstance(v, Size | tuple)}


def write_bundle(
    op: Op, trial: Trial, finding: Finding, platform: Platform, folder: Path, prefix: str = ""
) -> Path:
    encode = Encoder()
    return write_manifest(manifest_of(op, trial, finding, platform, encode), encode, folder, prefix)


def manifest_of(
    op: Op, trial: Trial, finding: Finding, platform: Platform, encode: Encoder
) -> dict[str, Any]:
    sample, seen = trial.sample, trial.outputs.mismatches.get(finding)
    source, is_from_a_gpu = finding.source, platform.is_hardware and bool(sample.steps)
    return {
        "op": op.name,
        "file": str(op.file),
        "relative_file": os.path.relpath(op.file),
        "module": op.module,
        "finding": {
            "kind": str(finding.kind),
            "message": finding.message,
            "subject": finding.subject,
            "source": source and [source.file, source.line],
            "step": finding.step,
            "cause": finding.cause,
            "needs_sanitizer": finding.needs_sanitizer,
            "sanitizer_tool": finding.sanitizer_tool,
        },
        "case": encode.case(op, sample.case),
        "steps": [encode(inputs) for inputs in sample.steps],
        "earlier": encode(sample.earlier),
        "upstream": [[step, name, encode(grad)] for (step, name), grad in sample.upstream.items()],
        "looks": {path: [spec.values, spec.layout] for path, spec in sample.specs.items()},
        "seen": seen
        and {
            "name": seen.name,
            "needs_exact_run": seen.needs_exact_run,
            "needs_judge": seen.needs_judge,
            "dtype": dtype_name(seen.dtype),
            "tensors": encode([seen.actual, seen.expected, seen.allowed, seen.ratio]),
        },
        "strategies": strategies_of(op),
        "needs_bands": trial.needs_bands,
        "needs_card": is_from_a_gpu and not (seen and seen.emulator_agrees),
        "blocks": sorted(trial.blocks),
        "configs": trial.configs,
        "borrowed": list(borrowed_configs(trial)),
        "any_config": sorted(trial.any_config),
        "environment": _environment(platform),
    }


def write_manifest(manifest: Mapping[str, Any], encode: Encoder, folder: Path, prefix: str) -> Path:
    """Write the bundle, with the tensors that `encode` has met."""
    manifest = {**manifest, "views": encode.views, "checksum": _checksum(encode.memories)}
    text = as_at_home(json.dumps(manifest))
    header = {
        "format": FORMAT,
        "version": str(VERSION if "call" in manifest else 1),
        "manifest": text,
    }
    content = safetensors.torch.save(encode.memories, header)
    if len(content) > MOST_BYTES or len(text) > MOST_HEADER_BYTES // 2:
        raise OSError(f"it would take {len(content) >> 20:,} MiB")
    stem = _stem(manifest["op"], manifest["case"]["dtype"])
    name = f"{prefix}{stem}-{zlib.crc32(text.encode()):08x}{BUNDLE_SUFFIX}"
    write_atomically(folder / name, content)
    return folder / name


def read_bundle(path: Path, device: torch.device | None = None) -> Bundle:
    """Reading runs no code from the bundle. A file that is no bundle raises UsageError."""
    manifest = read_manifest(path)
    with damage_refused(path):
        memories = safetensors.torch.load(path.read_bytes())
        if any(memory.dtype != torch.uint8 for memory in memories.values()):
            raise ValueError("its memory is not bytes")
        if _checksum(memories) != manifest["checksum"]:
            raise ValueError("its tensors do not match their checksum")
        return _decode(manifest, memories, device or torch.device("cpu"))


def _sanitizer_tool(finding: Mapping[str, Any]) -> str:
    if "sanitizer_tool" in finding:
        tool = finding["sanitizer_tool"]
        if tool not in ("", *sanitizer.TOOLS):
            raise ValueError(f"{tool!r} is no tool of {SANITIZER}")
        return tool
    # Older bundles name the tool only in their message, and the oldest have neither key.
    message = str(finding["message"])
    if not finding.get("needs_sanitizer", message.startswith(SANITIZER)):
        return ""
    for tool in sanitizer.TOOLS:
        if message.startswith(f"{SANITIZER}'s {tool}"):
            return tool
    return sanitizer.MEMORY_TOOL


def _decode(
    manifest: dict[str, Any], memories: Mapping[str, torch.Tensor], device: torch.device
) -> Bundle:
    environment = {key: str(manifest["environment"][key]) for key in _ENVIRONMENT}
    decode = Decoder(manifest["views"], memories, device, environment["device"])
    found, seen = manifest["finding"], manifest["seen"]
    cause = Cause(found["cause"]) if found.get("cause") else None
    if seen:
        exactly, judged = bool(seen.get("needs_exact_run")), bool(seen.get("needs_judge"))
        seen = Comparison(seen["name"], named_dtype(seen["dtype"]), *decode(seen["tensors"]))
        seen = replace(seen, cause=cause, needs_exact_run=exactly, needs_judge=judged)
    call = None
    if "call" in manifest:
        section = {key: manifest["call"][key] for key in _CALL_KEYS} | manifest["call"]
        call = StoredCall(section, manifest["steps"][0], decode)
    return Bundle(
        call=call,
        op=str(manifest["op"]),
        file=str(manifest["file"]),
        relative_file=str(manifest["relative_file"]),
        module=str(manifest["module"]),
        finding=Finding(
            Kind(found["kind"]),
            str(found["message"]),
            str(found["subject"]),
            found["source"] and SourceLine(*found["source"]),
            found["step"],
            cause,
            _sanitizer_tool(found),
        ),
        sample=Sample(
            decode.case(manifest["case"]),
            [dict(decode(inputs)) for inputs in manifest["steps"]],
            decode(manifest["earlier"]),
            {(int(step), str(name)): decode(grad) for step, name, grad in manifest["upstream"]},
            {path: TensorSpec(*pair) for path, pair in manifest["looks"].items()},
        ),
        seen=seen,
        blocks=frozenset(map(int, manifest["blocks"])),
        configs=dict(manifest["configs"]),
        any_config=frozenset(map(str, manifest.get("any_config", ()))),
        borrowed=tuple(map(str, manifest.get("borrowed", ()))),
        environment=environment,
        strategies=dict(manifest.get("strategies", {})),
        needs_bands=bool(manifest.get("needs_bands")),
        needs_card=bool(
            manifest.get("needs_card", environment["device"] == "cuda" and manifest["steps"])
        ),
    )


def sample_for(op: Op, bundle: Bundle, device: torch.device) -> Sample:
    """The stored sample, ready to run. The builder is called only for what could not be stored."""
    stored = bundle.sample
    case = replace(stored.case, params=revive_params(op, stored.case.params))
    if case.tuned_by:
        changes = revive_params(op, case.tuned_by.params)
        case = replace(case, tuned_by=replace(case.tuned_by, params=changes))
    if not has_opaque([stored.steps, stored.earlier]):
        return replace(stored, case=case)
    if has_opaque(dict(case.params)):
        raise UsageError(f"the bundle's params are no longer among those of op {op.name}")
    rebuilt = build_sample(replace(op, steps=len(stored.steps)), case, device)
    earlier = stored.earlier and revive_inputs(stored.earlier, build_earlier(op, case, device))
    return replace(
        stored, case=case, steps=revive_inputs(stored.steps, rebuilt.steps), earlier=earlier
    )
