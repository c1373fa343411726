"""What the builds of extensions share with the tools that follow their sources."""

import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Final

NATIVE_SOURCES: Final = frozenset(
    {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".hip", ".inc", ".inl"}
)

BUILD_EVENT: Final = "kernelgauge-build"
"""An audit event for each source file that an extension needs, whether or not it is compiled anew.

Its arguments are a text with the file's settings, and the paths that the compiler reads or tries.
"""


class SourceRedirect(ABC):
    """A finder on `sys.meta_path` that takes code from another commit, and C++ sources with it."""

    @abstractmethod
    def source_for(self, path: Path) -> Path:
        """The file or the folder to build from, in place of this one."""


def redirected(path: Path) -> Path:
    for finder in sys.meta_path:
        if isinstance(finder, SourceRedirect):
            return finder.source_for(path)
    return path
