"""Build the harness's own C++ on first use, and keep it by content in the user's cache folder.

Processes share each build: one makes it while the others wait on a lock, which the system releases
however its holder ends. A file appears under its final name only once it is whole.
"""

import contextlib
import fcntl
import functools
import hashlib
import math
import os
import platform
import re
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final

from kernelgauge.model.errors import Unsupported
from kernelgauge.model.pauses import own_work

_DEFAULT_FLAGS: Final = ("-std=c++20", "-O2", "-fPIC")
_QUOTED_INCLUDE: Final = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def digest_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()[:24]


def cache_folder(*names: str) -> Path:
    """A folder of the user's cache, or of a private temporary one if that cannot be written."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
    folder = home.joinpath("kernelgauge", *names)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    private = Path(tempfile.gettempdir(), f"kernelgauge-cache-{os.getuid()}")
    with contextlib.suppress(OSError):
        private.mkdir(mode=0o700, exist_ok=True)
        if private.lstat().st_uid == os.getuid():
            private.joinpath(*names).mkdir(parents=True, exist_ok=True)
            return private.joinpath(*names)
    raise Unsupported(f"builds cannot be kept in {folder}: set XDG_CACHE_HOME to a writable folder")


@contextlib.contextmanager
def building() -> Iterator[None]:
    """A build counts neither against a kernel's timeout, nor against the cap on its memory."""
    cap, most = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    try:
        with own_work(math.inf):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, most))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock of `path`, and hold it for a build."""
    with building(), path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Return `path`. If it is missing, `make` is given a path at which to write its draft."""
    if not path.exists():
        with locked(path):
            if not path.exists():
                # The compiler of a killed process may still be writing to an earlier draft.
                prefix = f".{path.name}.draft-"
                for abandoned in path.parent.glob(f"{prefix}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as drafts:
                    make(Path(drafts, path.name))
                    Path(drafts, path.name).replace(path)
    return path


def find_compiler() -> list[str]:
    """The command of the C++ compiler: that in `CXX`, or else the first one on PATH."""
    for command in (shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]):
        if command and (program := shutil.which(command[0])):
            return [program, *command[1:]]
    raise Unsupported(
        "CUDA C++ is checked on a CPU with the help of a C++ compiler, and none is on PATH: "
        "install g++, or set CXX"
    )


@functools.cache
def compiler_identity(*command: str) -> str:
    """What tells one compiler's output from another's."""
    version = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
    return f"{platform.machine()} {command[1:]} {version}"


def _included_by(source: Path, headers: Sequence[Path]) -> list[Path]:
    """The source, and those of the headers whose names it includes, directly or not."""
    files = [source]
    for file in files:  # The list grows meanwhile.
        names = {
            Path(os.fsdecode(name)).name for name in _QUOTED_INCLUDE.findall(file.read_bytes())
        }
        files += [header for header in headers if header.name in names and header not in files]
    return files


def _run_compiler(name: str, command: Sequence[str], output: Path) -> None:
    done = subprocess.run(
        [*command, "-o", output], capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        raise Unsupported(
            f"{command[0]} could not build kernelgauge's library {name}, which takes a compiler "
            f"of C++20 (CXX names another):\n{done.stderr.strip()}"
        )


def build_library(
    name: str,
    sources: Sequence[Path],
    flags: Sequence[str] = (),
    *,
    headers: Sequence[Path] = (),
    link_flags: Sequence[str] = (),
) -> Path:
    """Return the shared library of these sources.

    `headers` are the package's other files that the build reads. An object is made again when its
    source or a header that it includes changes, and the library also when any other of them does.
    `flags` follow the defaults, and `KERNELGAUGE_CXXFLAGS` follows them.
    """
    compiler = find_compiler()
    extra_flags = shlex.split(os.environ.get("KERNELGAUGE_CXXFLAGS", ""))
    command = [*compiler, *_DEFAULT_FLAGS, *flags, *extra_flags]
    package = os.path.commonpath([file.parent for file in (*sources, *headers)])

    def key(arguments: Sequence[str], files: Sequence[Path]) -> str:
        wherever_installed = [argument.replace(package, "") for argument in arguments]
        contents = [file.read_bytes() for file in files]
        return digest_of(compiler_identity(*compiler), *wherever_installed, *contents)

    folder = cache_folder("native")
    objects = {
        source: folder / f"{source.stem}-{key(command, _included_by(source, headers))}.o"
        for source in sources
    }

    def link(draft: Path) -> None:
        print(f"kernelgauge: building its library {name}, which is then kept", file=sys.stderr)
        for source, path in objects.items():
            made_once(path, functools.partial(_run_compiler, name, [*command, "-c", str(source)]))
        _run_compiler(name, [*command, "-shared", *map(str, objects.values()), *link_flags], draft)

    library_key = key([*command, *link_flags], [*sources, *sorted(headers)])
    return made_once(folder / f"lib{name}-{library_key}.so", link)
