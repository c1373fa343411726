"""Turn pytest-benchmark's JSON, saved or from --benchmark-json, into a run."""

import hashlib
import math
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.schema import MachineRecord, Note, Run, Timing

EXTRA_KEY = "kernelgauge"


@dataclass(frozen=True)
class _Extra:
    """What kernelgauge's own plugin puts in `extra_info`, which the format has no place for."""

    clock: str = "wall"
    subject: str = "kernel"
    gpu: str = ""
    processes: tuple[float, ...] = ()  # each one's median
    yardstick: tuple[float, ...] = ()
    flags: tuple[str, ...] = ()
    compared: bool = True


@dataclass(frozen=True)
class _Stats:
    data: tuple[float, ...] | None = None
    median: float | None = None
    mean: float | None = None
    q1: float | None = None
    q3: float | None = None
    min: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class _Benchmark:
    stats: _Stats
    name: str = ""
    fullname: str = ""
    extra_info: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Document:
    benchmarks: tuple[_Benchmark, ...]
    machine_info: dict[str, Any] = field(default_factory=dict)
    commit_info: dict[str, Any] | None = None
    datetime: str = ""


def recognises(document: object) -> bool:
    return (
        isinstance(document, dict)
        and isinstance(document.get("benchmarks"), list)
        and ("machine_info" in document or "commit_info" in document or "datetime" in document)
    )


def convert(raw: dict[str, Any], path: Path) -> Run:
    document = msgspec.convert(raw, _Document)
    timings, notes, gpu = [], [], ""
    for benchmark in document.benchmarks:
        name = benchmark.fullname or benchmark.name
        own = (benchmark.extra_info or {}).get(EXTRA_KEY)
        extra = msgspec.convert(own, _Extra) if isinstance(own, dict) else _Extra()
        gpu = gpu or extra.gpu
        samples = tuple((t,) for t in extra.processes) or (_samples(benchmark.stats),)
        if all(samples):
            timings.append(
                Timing(
                    op=name,
                    phase="",
                    subject=extra.subject,
                    clock=extra.clock,
                    samples=samples,
                    yardstick=extra.yardstick,
                    flags=extra.flags,
                    compared=extra.compared,
                )
            )
        else:
            notes.append(Note(level="unchecked", op=name, message="the file has no usable time"))
    info, commit = document.machine_info, document.commit_info or {}
    return Run(
        id=hashlib.sha256(_fingerprint(document)).hexdigest()[:12],
        time=_time(document, path),
        commit=git_name(commit.get("id")),
        branch=git_name(commit.get("branch")),
        dirty=bool(commit.get("dirty")),
        machine=machine_of(info, gpu),
        versions={"python": str(info["python_version"])} if "python_version" in info else {},
        timings=tuple(timings),
        notes=tuple(notes),
    )


def _samples(stats: _Stats) -> tuple[float, ...]:
    """A saved run has no raw samples; five numbers keep its least, its median and its spread."""
    middle = stats.mean if stats.median is None else stats.median
    low, high = stats.q1 or middle, stats.q3 or middle
    for samples in (stats.data or (), (stats.min or low, low, middle, high, stats.max or high)):
        if usable := tuple(t for t in samples if t and 0 < t < math.inf):
            return usable
    return ()


def _fingerprint(document: _Document) -> bytes:
    """Identify a run, alike in its saved file and in its --benchmark-json file."""
    results = [(test.fullname, test.name, test.stats.median) for test in document.benchmarks]
    return repr((document.machine_info.get("node"), results)).encode()


def machine_of(info: dict[str, Any], gpu: str) -> MachineRecord:
    cpu = info["cpu"] if isinstance(info.get("cpu"), dict) else {}
    names = (cpu.get("brand_raw"), cpu.get("brand"), info.get("processor"), info.get("machine"))
    count = cpu.get("count")
    # The same parts as in the name of the folder that pytest-benchmark saves to.
    python = ".".join(str(info.get("python_version", "")).split(".")[:2])
    runtime = (info.get("system"), info.get("python_implementation"), python)
    return MachineRecord(
        cpu=str(next(filter(None, names), "")),
        cores=count if isinstance(count, int) else 0,
        gpu=gpu,
        host=str(info.get("node") or ""),
        system=str(info.get("system") or ""),
        runtime=" ".join(str(part) for part in runtime if part) or "Python",
    )


def _time(document: _Document, path: Path) -> datetime:
    text = document.datetime or (document.commit_info or {}).get("time")
    try:
        return datetime.fromisoformat(str(text))
    except ValueError:
        raise ReportError(f"{path}: damaged: its datetime is {text!r}") from None


def git_name(value: object) -> str:
    return "" if value in (None, "unversioned", "unknown", "(unknown)") else str(value)
