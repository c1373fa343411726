"""The user's files on their way to a node, where they keep their paths below a folder of ours."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.model.case import BUNDLE_SUFFIX
from kernelgauge.model.errors import UsageError
from kernelgauge.workers.scratch import scratch_folder
from kernelgauge.workers.sources import Sources

_NEVER_SHIPPED: Final = {"__pycache__", "node_modules", "site-packages"}
_LARGEST_FILE: Final = 32 << 20  # but for a module that was imported
_MOST_BYTES: Final = 512 << 20
_KEPT_S: Final = 7 * 24 * 3600  # on a node, since its last use. Caches go by these paths
_VARIABLES: Final = ("KERNELGAUGE_", "TRITON_", "PYTORCH_", "TORCH")
_OF_THE_MACHINE: Final = ("_DIR", "_HOME", "_PATH")


@dataclass(frozen=True)
class Shipment:
    sources: Sources
    files: Mapping[Path, bytes]
    digest: str
    cwd: Path
    variables: Mapping[str, str]
    bundle_folder: Path
    bundles: Mapping[str, bytes]  # of earlier failures, by name, the oldest first


def _files_in(folder: Path) -> Iterator[Path]:
    for at, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if not (name.startswith(".") or name in _NEVER_SHIPPED)
            and not Path(at, name, "pyvenv.cfg").exists()
        ]
        for file in (Path(at, name) for name in names if not name.startswith(".")):
            if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
                yield file


def pack(sources: Sources, bundle_folder: Path) -> Shipment:
    files: dict[Path, bytes] = {file: file.read_bytes() for file in sources.modules}
    size = 0
    for folder in sources.folders:
        for file in _files_in(folder):
            with contextlib.suppress(PermissionError):
                size += len(files.setdefault(file, file.read_bytes()))
            if size > _MOST_BYTES:
                raise UsageError(
                    f"--ray: {folder} holds over {_MOST_BYTES >> 20} MiB, too much to ship. Move "
                    "the data out of it, or into a folder whose name begins with a dot"
                )
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(bytes(file) + hashlib.sha256(files[file]).digest())
    earlier = sorted(bundle_folder.glob(f"*{BUNDLE_SUFFIX}"), key=lambda file: file.stat().st_mtime)
    return Shipment(
        sources,
        files,
        digest.hexdigest()[:16],
        Path.cwd(),
        {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_VARIABLES) and not name.endswith(_OF_THE_MACHINE)
        },
        bundle_folder,
        {file.name: file.read_bytes() for file in earlier if file.stat().st_size <= _LARGEST_FILE},
    )


def unpack(shipment: Shipment) -> Path:
    """Return the folder that stands for `/`. The workers of a node share it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
    mirror = cache / "kernelgauge" / "fleet" / shipment.digest
    if not mirror.exists():
        mirror.parent.mkdir(parents=True, exist_ok=True)
        for old in mirror.parent.iterdir():
            with contextlib.suppress(OSError):
                if old.stat().st_mtime < time.time() - _KEPT_S:
                    shutil.rmtree(old)
        with scratch_folder(mirror.parent) as scratch:
            (draft := scratch / "draft").mkdir(mode=0o700)
            for file, content in shipment.files.items():
                (copy := Path(f"{draft}{file}")).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
            with contextlib.suppress(OSError):  # another worker was first
                draft.rename(mirror)
    mirror.touch()
    Path(f"{mirror}{shipment.cwd}").mkdir(parents=True, exist_ok=True)
    return mirror
