"""Say whose code a file, a frame or a module is, and find the user's line on the stack.

Only where a package is installed counts, since a library may have a folder named `triton` too.
"""

import functools
import importlib.util
import os
import sys
import sysconfig
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Final

from kernelgauge.model.findings import SourceLine

_LIBRARIES: Final = ("torch", "triton", "hypothesis")
_INSTALLED: Final = ("site-packages", "dist-packages")  # these may lie among Python's own files

# These parts of the package are checked like a user's code.
BUNDLED_PACKAGES: Final = ("kernels", "reference", "suites")
# These parts of the harness call users' code. The others are called by it, or by torch for it.
CALLERS_OF_OPS: Final = ("call", "workers", "trial", "repro", "check", "bench", "tools")


class Owner(Enum):
    USER = auto()  # an op, its reference or its declaration, and any library that they call
    GENERATED = auto()  # code with no file, such as an FX graph or what `python -c` runs
    LIBRARY = auto()  # Python, torch, Triton or Hypothesis
    HARNESS = auto()  # a part that runs inside a user's call, such as the fake GPU or the oracle
    CALLER_OF_OPS = auto()  # a part of the harness that makes such calls


def _prefixes(*folders: Path, ending: str = os.sep) -> tuple[str, ...]:
    """How the paths of the folders' files begin, with links followed and as they are."""
    spellings = [*folders, *(folder.resolve() for folder in folders)]
    return tuple(f"{folder}{ending}" for folder in spellings)


@functools.cache
def _owners_by_prefix() -> list[tuple[tuple[str, ...], Owner]]:
    """The first entry that matches a path decides."""
    harness, python = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    harness_folders = [harness, Path(__file__).resolve().parents[1]]
    callers = [folder / name for folder in harness_folders for name in CALLERS_OF_OPS]
    libraries = []
    for name in _LIBRARIES:
        spec = importlib.util.find_spec(name)  # This does not import the package.
        if spec is not None and spec.origin is not None:
            libraries.append(Path(spec.origin).parent)
    return [
        (_prefixes(*(harness / name for name in BUNDLED_PACKAGES)), Owner.USER),
        (_prefixes(*callers) + _prefixes(*callers, ending=".py"), Owner.CALLER_OF_OPS),
        (_prefixes(*harness_folders), Owner.HARNESS),
        (_prefixes(*libraries), Owner.LIBRARY),
        (_prefixes(*(python / name for name in _INSTALLED)), Owner.USER),
        ((*_prefixes(python), "<frozen"), Owner.LIBRARY),
        (("<",), Owner.GENERATED),
    ]


@functools.cache
def owner_of(file: str) -> Owner:
    """Whose code a file holds. For a frame, pass its `f_code.co_filename`."""
    for prefixes, owner in _owners_by_prefix():
        if file.startswith(prefixes):
            return owner
    return Owner.USER


def is_users_file(file: str) -> bool:
    """Whether the code of this file belongs to an op, its reference or its declaration."""
    return owner_of(file) in (Owner.USER, Owner.GENERATED)


def is_harness(module: str) -> bool:
    """Whether a module of this name is the harness's, at this commit or at any other."""
    package, _, rest = module.partition(".")
    return package == "kernelgauge" and rest.partition(".")[0] not in BUNDLED_PACKAGES


def users_line(*, skips_generated: bool = False) -> SourceLine | None:
    """The innermost line of the user's on the stack, inside the call that the harness has made.

    There is none while the harness works for itself, or while autograd runs its own formulas.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if owner is Owner.CALLER_OF_OPS:
            return None
        if owner is Owner.USER or (owner is Owner.GENERATED and not skips_generated):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
