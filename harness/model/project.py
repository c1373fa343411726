"""Defaults for the commands and for pytest, from `[tool.kernelgauge]` in pyproject.toml."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, Final

from kernelgauge.model.errors import UsageError

_KEYS: Final[dict[str, tuple[type, ...]]] = {
    "targets": (list,),
    "device": (str,),
    "gpu": (str,),
    "examples": (int,),
    "seed": (int,),
    "dtype": (list, str),
    "time_budget": (int, float),
    "jobs": (int,),
    "timeout": (int, float),
    "memory_cap": (int, float),
    "sanitize": (bool,),
    "strict": (bool,),
    "allow_unchecked": (bool,),
    "junit": (str,),
    "bundles": (str,),
    "history": (str,),
    "out": (str,),
    "gate": (dict,),  # which the reports read
}
_POSITIVE: Final = ("examples", "time_budget", "jobs", "timeout")
_PATHS: Final = ("junit", "bundles", "history", "out")


def project_file(start: Path) -> Path | None:
    """The nearest pyproject.toml at or above `start`."""
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next((file for file in files if file.is_file()), None)


def project_table(file: Path | None) -> dict[str, Any]:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}") from None
    table = document.get("tool", {}).get("kernelgauge", {})
    if not isinstance(table, dict):
        raise UsageError(f"{file}: tool.kernelgauge must be a table")
    return table


def project_defaults(start: Path) -> dict[str, Any]:
    """Its paths count from the file's folder."""
    if (file := project_file(start)) is None:
        return {}
    defaults = dict(_entry(file, key, value) for key, value in project_table(file).items())
    for key in defaults.keys() & _PATHS:
        defaults[key] = file.parent / defaults[key]
    if "targets" in defaults:
        beside = (
            (file.parent / target.partition("::")[0], target) for target in defaults["targets"]
        )
        defaults["targets"] = [
            str(file.parent / target) if at.exists() else target for at, target in beside
        ]
    return defaults


def _entry(file: Path, written: str, value: Any) -> tuple[str, Any]:
    key = written.replace("-", "_")
    key = "dtype" if key == "dtypes" else key
    place = f"{file}: [tool.kernelgauge] {written}"
    if key not in _KEYS:
        names = [name.replace("_", "-") for name in _KEYS]
        close = difflib.get_close_matches(written, names, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(names)}"
        raise UsageError(f"{place} is not a setting; {hint}")
    if type(value) not in _KEYS[key]:
        wanted = " or ".join(kind.__name__ for kind in _KEYS[key])
        raise UsageError(f"{place} must be {wanted}, not {value!r}")
    if isinstance(value, list) and not all(isinstance(item, str) for item in value):
        raise UsageError(f"{place} must hold strings, not {value!r}")
    if key in _POSITIVE and not value > 0:
        raise UsageError(f"{place} must be above 0, not {value!r}")
    if key == "memory_cap" and not 0 <= value < float("inf"):
        raise UsageError(f"{place} must be 0 or more, not {value!r}")
    return key, [value] if key == "dtype" and isinstance(value, str) else value
