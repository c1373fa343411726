"""Regressions that a user has accepted. Each acceptance is a file of its own in the history."""

import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec

from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.history import ACCEPTED_FOLDER
from kernelgauge.reports.store.runfile import read_json, require_version, save
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.store.series import Series
from kernelgauge.reports.verdicts.outcome import Row

FORMAT = "kernelgauge-acceptance"
VERSION = 1

Moment = Annotated[datetime, msgspec.Meta(tz=True)]


@dataclass(frozen=True)
class _Entry:
    series: dict[str, str]
    hardware: str
    run_time: Moment  # the level of this run is accepted, and nothing worse


@dataclass(frozen=True, kw_only=True)
class _Acceptance:
    format: str = FORMAT
    version: int = VERSION
    time: Moment
    reason: Annotated[str, msgspec.Meta(min_length=1)]
    accepted: tuple[_Entry, ...]


@dataclass(frozen=True)
class Acceptances:
    latest: dict[tuple[Series, str], tuple[datetime, str]] = field(default_factory=dict)

    def find(self, series: Series, hardware: str, runs: Sequence[Run]) -> tuple[int, str] | None:
        """Which of the series' runs was accepted, and why."""
        if (series, hardware) not in self.latest:
            return None
        time, reason = self.latest[series, hardware]
        index = bisect_right(runs, time, key=lambda run: run.time) - 1
        return (index, reason) if index >= 0 else None


def load_acceptances(history: Path, skipped: list[str]) -> Acceptances:
    entries = []
    for path in sorted((history / ACCEPTED_FOLDER).glob("*.json")):
        try:
            acceptance = _read(path)
        except ReportError as error:
            skipped.append(str(error))
            continue
        for entry in acceptance.accepted:
            series = Series(*(entry.series.get(name, "") for name in Series._fields))
            entries.append(((series, entry.hardware), (entry.run_time, acceptance.reason)))
    return Acceptances(dict(sorted(entries, key=lambda entry: entry[1][0])))


def accept(history: Path, rows: Iterable[Row], reason: str) -> Path:
    """Make the present level of each row the one that later runs are held to."""
    entries = tuple(
        _Entry(row.series._asdict(), row.hardware, row.trend.runs[-1].time)
        for row in rows
        if row.trend
    )
    now = datetime.now(UTC)
    path = history / ACCEPTED_FOLDER / f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}.json"
    document = msgspec.json.encode(_Acceptance(time=now, reason=reason, accepted=entries))
    save(path, msgspec.json.format(document) + b"\n")
    return path


def _read(path: Path) -> _Acceptance:
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ReportError(f"{path}: not a kernelgauge acceptance")
    require_version(document, VERSION, path)
    try:
        return msgspec.convert(document, _Acceptance)
    except msgspec.ValidationError as error:
        raise ReportError(f"{path}: damaged: {error}") from None
