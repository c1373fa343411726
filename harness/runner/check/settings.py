"""The options of a check, and their defaults from `[tool.kernelgauge]` in pyproject.toml."""

import difflib
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from kernelgauge.model.errors import UsageError


@dataclass(frozen=True)
class CheckSettings:
    device: str = "cpu"
    gpu: str = "h100"
    examples: int | None = None  # for each dtype; None: as many as the op's cost allows
    seed: int = 0
    dtypes: tuple[str, ...] | None = None
    time_budget: float | None = None  # seconds, for all of the search
    jobs: int = 1
    timeout: float = 120.0  # seconds for one call of a kernel
    bundles: Path = Path(".kernelgauge/bundles")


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
    "allow_unchecked": (bool,),
    "junit": (str,),
    "bundles": (str,),
    "history": (str,),
    "out": (str,),
}
_POSITIVE: Final = ("examples", "time_budget", "jobs", "timeout")
_PATHS: Final = ("junit", "bundles", "history", "out")


def resolve_device(device: str | None) -> str:
    """Either "cpu" or "cuda"."""
    if device not in (None, "auto", "cpu", "cuda"):
        raise UsageError(f"--device must be auto, cpu or cuda, not {device}")
    if device == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        why = "torch finds no GPU" if torch.version.cuda else "this torch is built without CUDA"
        raise UsageError(f"--device cuda: no GPU is available ({why}). --device cpu emulates one")
    return "cpu"


def project_defaults(start: Path) -> dict[str, Any]:
    """From the nearest pyproject.toml at or above `start`. Its paths count from its folder."""
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        return {}
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}") from None
    table = document.get("tool", {}).get("kernelgauge", {})
    if not isinstance(table, dict):
        raise UsageError(f"{file}: tool.kernelgauge must be a table")
    defaults = dict(_entry(file, key, value) for key, value in table.items())
    for key in defaults.keys() & _PATHS:
        defaults[key] = file.parent / defaults[key]
    if "targets" in defaults:
        beside = ((file.parent / one.partition("::")[0], one) for one in defaults["targets"])
        defaults["targets"] = [str(file.parent / one) if at.exists() else one for at, one in beside]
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
    return key, [value] if key == "dtype" and isinstance(value, str) else value
