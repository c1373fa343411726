"""Waivers: changes that are meant. They are stored in two kinds of file.

`compare --waive` writes a level, to commit with the change. `accept` names a run of a history,
and is kept with that history. Each file has a name of its own, so two branches never conflict.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Final, TypeVar

import msgspec

from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.runfile import read_json, require_version, save
from kernelgauge.reports.store.series import Series

FOLDER: Final = "kernelgauge-waivers"
VERSION: Final = 1  # of both formats

_Moment = Annotated[datetime, msgspec.Meta(tz=True)]
_Reason = Annotated[str, msgspec.Meta(pattern=r"\S")]


@dataclass(frozen=True)
class Waiver:
    """An intended change. With no level and no run, it marks the series as no longer measured."""

    series: str  # its name
    reason: str
    hardware: str = ""  # for a time; a cost's level holds on any hardware
    level: float | None = None  # the worst figure that the series may have
    run_time: datetime | None = None  # the run whose figure, or lack of one, is meant


@dataclass(frozen=True, kw_only=True)
class _LevelFile:
    format: str = "kernelgauge-waiver"
    version: int = VERSION
    reason: _Reason
    levels: dict[str, float]  # by the name of a series
    removed: tuple[str, ...] = ()  # the names of series that are no longer measured
    hardware: str = ""  # where the times among the levels were taken


@dataclass(frozen=True)
class _AcceptedRun:
    series: dict[str, str]
    hardware: str
    run_time: _Moment


@dataclass(frozen=True, kw_only=True)
class _RunFile:
    format: str = "kernelgauge-acceptance"
    version: int = VERSION
    time: _Moment
    reason: _Reason
    accepted: tuple[_AcceptedRun, ...]


_File = TypeVar("_File", _LevelFile, _RunFile)


def _read(path: Path, kind: type[_File]) -> _File:
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != kind.format:
        raise ReportError(f"{path}: not a {kind.format.replace('-', ' ')}")
    require_version(document, VERSION, path)
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise ReportError(f"{path}: damaged: {error}") from None


def _write(path: Path, document: _LevelFile | _RunFile) -> Path:
    save(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    return path


def read_committed(folder: Path) -> list[Waiver]:
    """A file that cannot be read is an error, since it was written to change a verdict."""
    waivers = []
    for path in sorted(folder.glob("*.json")):
        file = _read(path, _LevelFile)
        levels = [*file.levels.items(), *((name, None) for name in file.removed)]
        waivers += [Waiver(name, file.reason, file.hardware, level) for name, level in levels]
    return waivers


def read_accepted(folder: Path, skipped: list[str]) -> list[Waiver]:
    """As elsewhere in a history, a file that cannot be read gets a sentence in `skipped`."""
    waivers = []
    for path in sorted(folder.glob("*.json")):
        try:
            file = _read(path, _RunFile)
        except ReportError as error:
            skipped.append(str(error))
            continue
        for entry in file.accepted:
            series = Series(*(entry.series.get(name, "") for name in Series._fields))
            waivers.append(Waiver(series.name, file.reason, entry.hardware, None, entry.run_time))
    return waivers


def write_committed(
    folder: Path, reason: str, hardware: str, levels: Mapping[Series, float | None]
) -> Path:
    """Write a waiver for one op's series. A level of None marks one that is no longer measured."""
    op = next(iter(levels)).op
    stem = re.sub(r"\W+", "_", op, flags=re.ASCII).strip("_")[:60] or "op"
    file = _LevelFile(
        reason=reason,
        levels={series.name: level for series, level in levels.items() if level is not None},
        removed=tuple(series.name for series, level in levels.items() if level is None),
        hardware=hardware,
    )
    return _write(folder / f"{stem}-{secrets.token_hex(4)}.json", file)


def write_accepted(folder: Path, reason: str, runs: Iterable[tuple[Series, str, datetime]]) -> Path:
    """Each series comes with its hardware, and the time of the run that is accepted."""
    now = datetime.now(UTC)
    entries = [_AcceptedRun(series._asdict(), hardware, time) for series, hardware, time in runs]
    file = _RunFile(time=now, reason=reason, accepted=tuple(entries))
    return _write(folder / f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}.json", file)
