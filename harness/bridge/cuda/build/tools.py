"""Run compilers, no more at once than the machine has room for, and word their failures."""

import contextlib
import fcntl
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final

from kernelgauge.engines.core.native import cache_folder
from kernelgauge.model.errors import NoMemory, Unsupported

_BYTES_PER_COMPILER: Final = 3 * 2**30  # g++ takes about that for all of torch's headers
_MOST_LINES: Final = 12
_DIAGNOSTIC: Final = re.compile(
    r"\b([Ee]rror|fatal)( #[\w-]+)? *:|: (multiple definition|undefined reference|cannot find) "
)
_NO_MEMORY: Final = re.compile(r"Killed signal|out of memory|memory exhausted|bad_alloc")
_BROKEN_TOOL: Final = re.compile(r"No space left|quota exceeded|[Ii]nternal (compiler )?error")
_LIBRARY_NAME: Final = re.compile(r"(?i)\b(cublas|curand|cusparse|cusolver|cudnn|cufft|nccl|nvrtc)")
_UNDECLARED: Final = re.compile(
    r"No such file|file not found|is undefined|not (been )?declared|does not name|undeclared"
)


class CompileFailure(RuntimeError):
    """The user's code does not compile. Torch raises a RuntimeError for that too."""


def read_text(path: Path) -> str:
    """A source may have any encoding, and `write_text` gives back the same bytes."""
    return path.read_bytes().decode(errors="surrogateescape")


def write_text(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="surrogateescape"))


def compilers_at_once() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_COMPILER))


@contextlib.contextmanager
def compiler_slot() -> Iterator[None]:
    """Wait for one of the slots that all of the user's processes share."""
    while True:
        for slot in range(compilers_at_once()):
            with (cache_folder("cuda", "slots") / f"{os.uname().nodename}-{slot}").open(
                "w"
            ) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield
                return
        time.sleep(0.2)


def _failure(program: str, code: int, output: str) -> Exception:
    """A failure that is the machine's, and not the code's, leaves the op unchecked."""
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [number for number, line in enumerate(lines) if _DIAGNOSTIC.search(line)]
    excerpt = "\n".join(lines[errors[0] :][:_MOST_LINES] if errors else lines[-_MOST_LINES:])
    if code == -9 or _NO_MEMORY.search(output):
        return NoMemory(f"{program} ran out of memory")
    if code < 0 or not errors or _BROKEN_TOOL.search(output):
        return Unsupported(f"{program} ended with status {code}: {excerpt}")
    first = lines[errors[0]]
    complaint = _DIAGNOSTIC.split(first, maxsplit=1)[-1]
    if "Python.h" in complaint:
        return Unsupported("an extension is built with Python's headers: install python3-dev")
    if (library := _LIBRARY_NAME.search(complaint)) and _UNDECLARED.search(complaint):
        name = library[1].lower()
        return Unsupported(
            f"the code needs the headers of {name}, which are not installed: {first}"
        )
    return CompileFailure(excerpt)


def run(
    command: Sequence[str | Path], folder: Path, environment: Mapping[str, str] | None = None
) -> str:
    """Return all that the tool printed."""
    settings = {**os.environ, **(environment or {}), "LC_ALL": "C"}
    program = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise Unsupported(f"{program} cannot be run: {error.strerror}") from None
    output = done.stdout.decode(errors="surrogateescape")
    if done.returncode != 0:
        raise _failure(program, done.returncode, done.stdout.decode(errors="replace"))
    return output
