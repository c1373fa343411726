"""Which ops may read a file that changed, though none of the few cases that were tried did."""

from collections.abc import Collection, Set
from pathlib import Path
from typing import Final

from kernelgauge.model.native_sources import NATIVE_SOURCES
from kernelgauge.tools.changed.accesses import FileAccess, FileUse, compiled_files
from kernelgauge.workers.file_uses import is_data

_READERS: Final = {
    *("open", "read_text", "read_bytes", "loadtxt", "fromfile", "load_file", "read_csv"),
    *("exists", "is_file", "isfile", "listdir", "scandir", "iterdir", "glob", "rglob"),
}


def beside_code(paths: Collection[Path], modules: Collection[Path]) -> Path | None:
    """Native code may read such a file, unseen."""
    folders = {module.parent for module in modules} - {Path()}
    for path in paths:
        if is_data(path) and not folders.isdisjoint(path.parents):
            return path
    return None


def named(paths: Collection[Path], words: Set[str]) -> Path | None:
    """A file whose name an op's code holds, or data in a folder whose name it holds."""
    for path in paths:
        if path.name in words or (is_data(path) and not words.isdisjoint(path.parts)):
            return path
    return None


def unbuilt_source(accesses: Collection[FileAccess], words: Set[str]) -> str | None:
    """A C++ file that an op's code names and no case has built, so that its headers are unknown."""
    built = {path.name for path in compiled_files(accesses)}
    names = (word for word in words if Path(word).suffix in NATIVE_SOURCES)
    return min((name for name in names if name not in built), default=None)


def near_accesses(
    paths: Collection[Path], accesses: Collection[FileAccess], words: Set[str]
) -> Path | None:
    """Data in a top-level folder where an op has looked for other data, as by a computed name.

    If its code can read files and no case did, the place is unknown, so all data counts.
    """
    tops = set()
    for access in accesses:
        if access.use is FileUse.LIST:
            tops.add(access.path.parts[:1])
        elif access.use is FileUse.COMPILE:
            continue
        elif access.found != "folder" and access.path.suffix != ".py":
            tops.add(access.path.parent.parts[:1])
    anywhere = not tops and not words.isdisjoint(_READERS)
    for path in paths:
        if is_data(path) and (anywhere or path.parent.parts[:1] in tops):
            return path
    return None
