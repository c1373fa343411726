"""Waivers: regressions that a change brings on purpose. Each is a file, committed with it."""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Final

import msgspec

from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.runfile import read_json, require_version, save

FOLDER: Final = "kernelgauge-waivers"
FORMAT: Final = "kernelgauge-waiver"
VERSION: Final = 1


@dataclass(frozen=True, kw_only=True)
class Waiver:
    format: str = FORMAT
    version: int = VERSION
    reason: Annotated[str, msgspec.Meta(pattern=r"\S")]
    levels: dict[str, float]  # by the name of a series: the worst figure that it may have
    hardware: str = ""  # that its times are of


def read_waivers(folder: Path) -> dict[Path, Waiver]:
    """One that cannot be read is an error: it was written to change a verdict."""
    waivers = {}
    for path in sorted(folder.glob("*.json")):
        document = read_json(path)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ReportError(f"{path}: not a kernelgauge waiver")
        require_version(document, VERSION, path)
        try:
            waivers[path] = msgspec.convert(document, Waiver)
        except msgspec.ValidationError as error:
            raise ReportError(f"{path}: damaged: {error}") from None
    return waivers


def write_waiver(folder: Path, op: str, waiver: Waiver) -> Path:
    """Under a name of its own, so that two branches never conflict."""
    stem = re.sub(r"\W+", "_", op, flags=re.ASCII).strip("_")[:60] or "op"
    path = folder / f"{stem}-{secrets.token_hex(4)}.json"
    save(path, msgspec.json.format(msgspec.json.encode(waiver)) + b"\n")
    return path
