"""Tell the user's files from those of Python, torch, Triton and the harness.

Only where a package is installed counts, since a library may have a folder named `triton` too.
"""

import functools
import importlib.util
import os
import sysconfig
from pathlib import Path
from typing import Final

_LIBRARIES: Final = ("torch", "triton", "hypothesis")
_BUNDLED: Final = ("kernels", "reference", "suites")  # these are checked like a user's code
_INSTALLED: Final = ("site-packages", "dist-packages")  # these may lie among Python's own files


def _prefixes(*folders: Path) -> tuple[str, ...]:
    """How the paths of the folders' files begin, with links followed and as they are."""
    spellings = [*folders, *(folder.resolve() for folder in folders)]
    return tuple(f"{folder}{os.sep}" for folder in spellings)


@functools.cache
def _owners() -> list[tuple[tuple[str, ...], bool]]:
    """Prefixes of paths, each with whether those are the user's. The first that matches decides."""
    harness, python = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    libraries = [harness, Path(__file__).resolve().parents[1]]
    for name in _LIBRARIES:
        spec = importlib.util.find_spec(name)  # This does not import the package.
        if spec is not None and spec.origin is not None:
            libraries.append(Path(spec.origin).parent)
    return [
        (_prefixes(*(harness / name for name in _BUNDLED)), True),
        (_prefixes(*libraries), False),
        (_prefixes(*(python / name for name in _INSTALLED)), True),
        ((*_prefixes(python), "<frozen"), False),
    ]


@functools.cache
def is_users_file(file: str) -> bool:
    """Whether the code of this file belongs to an op, its reference or its declaration."""
    for prefixes, is_users in _owners():
        if file.startswith(prefixes):
            return is_users
    return True
