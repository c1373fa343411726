"""Tell whether a file has changed, and which files are worth a look."""

import os
import re
import stat
import zlib
from pathlib import Path
from typing import Final

from kernelgauge.model.native_sources import NATIVE_SOURCES
from kernelgauge.workers.file_uses import CACHES

ABSENT: Final = "absent"
FOLDER: Final = "folder"
# Hidden files; editors' backups, swap files and probes; logs, core dumps, bundles and bytecode.
_NO_INPUT: Final = re.compile(
    r"\..*|.*~|#.*#|4913|sed\w{6}|.*___jb_\w+___|core(\.\d+)?"
    r"|.*\.(sw[a-p]|swx|kate-swp|crswap|tmp|bak|orig|log|kgb|pyc)|.*\.tmp\.[\w.]+",
    re.DOTALL,
)


def is_ignored(name: str) -> bool:
    """Whether a file or folder of this name counts only once an op is seen to use it."""
    return name in CACHES or _NO_INPUT.fullmatch(name) is not None


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_source(path: Path) -> bool:
    return path.suffix == ".py" or path.suffix in NATIVE_SOURCES or path.name == "pyproject.toml"


def stamp_of(path: str) -> str:
    """A text that each save changes, even one that keeps the size and sets the time back."""
    try:
        status = os.stat(path)  # noqa: PTH116 (thousands are polled, and a Path is slow to make)
    except (OSError, ValueError):
        return ABSENT
    if stat.S_ISDIR(status.st_mode):
        return FOLDER
    if not stat.S_ISREG(status.st_mode):
        return "stream"
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def listing_of(folder: str) -> str:
    """A stamp of the names in a folder."""
    try:
        names = sorted(path.name for path in Path(folder).iterdir() if not is_ignored(path.name))
    except (OSError, ValueError):
        return ABSENT
    return str(zlib.crc32(os.fsencode("/".join(names))))
