"""Read and write run files."""

import codecs
import json
import secrets
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from kernelgauge.reports.store import pytest_benchmark
from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.reports.store.repeats import RepeatDecoder
from kernelgauge.reports.store.schema import FORMAT, VERSION, Run

StrPath = str | PathLike[str]


def write_run(run: Run, path: StrPath) -> None:
    """Write `run` as JSON, whole or not at all."""
    data = msgspec.json.encode(run, enc_hook=_plain)
    try:
        msgspec.json.decode(data, type=Run)
    except msgspec.ValidationError as error:
        raise ReportError(f"{path}: the run would not read back: {error}") from None
    save(Path(path), data + b"\n")


def record(run: Run, history: StrPath) -> Path:
    """Add `run` to a history under a unique name, so that concurrent writers do not collide."""
    path = Path(history) / f"{run.time.astimezone(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}.json"
    write_run(run, path)
    return path


def read_run(path: StrPath, decoder: RepeatDecoder | None = None) -> Run:
    """Read a run file or pytest-benchmark's JSON. Raises ReportError for anything else.

    To read many files fast, pass the same `decoder` for each.
    """
    path = Path(path)
    data = _read_bytes(path)
    with suppress(msgspec.DecodeError, ValueError, OverflowError, RecursionError):
        header, lists = (decoder or RepeatDecoder()).decode(data)
        if header.get("format") == FORMAT:
            return _in_utc(replace(_native(header, path), **lists))
    # This way is slower, but reads every kind of file and says exactly what is wrong with one.
    document = _parse(data, path)
    try:
        if isinstance(document, dict) and document.get("format") == FORMAT:
            return _in_utc(_native(document, path))
        if pytest_benchmark.recognises(document):
            return _in_utc(pytest_benchmark.convert(document, path))
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        raise ReportError(f"{path}: damaged: {error}") from None
    raise ReportError(f"{path}: neither a kernelgauge run file nor pytest-benchmark's JSON")


def read_json(path: Path) -> Any:
    return _parse(_read_bytes(path), path)


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ReportError(f"{path}: {error.strerror}") from None


def _parse(data: bytes, path: Path) -> Any:
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        raise ReportError(f"{path}: the file is empty")
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(data)
    try:  # slower, but takes a BOM and the NaN that Python's own encoder writes
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path}: not valid JSON: {error}") from None


def save(path: Path, content: str | bytes) -> None:
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")  # file names need not be Unicode
    try:
        write_atomically(path, content)
    except OSError as error:
        raise ReportError(f"cannot write {path}: {error.strerror}") from None


def require_version(document: dict[str, Any], supported: int, path: Path) -> None:
    version = document.get("version")
    if not isinstance(version, int) or version < 1:
        raise ReportError(f"{path}: damaged: the version is {version!r}")
    if version > supported:
        raise ReportError(
            f"{path}: written by a newer kernelgauge (format version {version}; "
            f"this one reads up to {supported}): upgrade kernelgauge"
        )


def _native(document: dict[str, Any], path: Path) -> Run:
    require_version(document, VERSION, path)
    for name in ("id", "time"):  # their defaults are for new runs
        if name not in document:
            raise ReportError(f"{path}: damaged: the run has no {name}")
    return msgspec.convert(document, Run)


def _in_utc(run: Run) -> Run:
    """A time with no zone is UTC, as pytest-benchmark wrote it before 5.0."""
    return replace(run, time=run.time.replace(tzinfo=run.time.tzinfo or UTC).astimezone(UTC))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
