"""Remember what came of compiling a unit, for as long as no file that it read has changed."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

import msgspec

from kernelgauge.bridge.cuda.build.tools import CompileFailure
from kernelgauge.bridge.cuda.build.unit import Reader, Unit
from kernelgauge.bridge.libdevice import KEPT_AS_CALLS
from kernelgauge.engines.core.native import cache_folder, digest_of, locked

_VERSION: Final = "1"  # Raise it when the same unit would be built differently.
_ABSENT: Final = ""


class Refusal(Exception):
    """The unit is right as far as is known, but the emulator cannot have it."""


class UnitRecord(msgspec.Struct):
    users_files: dict[str, str]  # the digest of each; some must still be absent
    installed_files: dict[str, str]  # the size and time of each
    objects: list[str] = []
    compile_error: str | None = None
    refusal: str | None = None


def content_stamp(file: str | Path) -> str:
    try:
        return digest_of(Path(file).read_bytes())
    except OSError:
        return _ABSENT


@functools.cache
def _installed_stamp(file: str) -> str:
    """There are thousands, so a process looks at each only once, as it imports torch only once."""
    try:
        status = Path(file).stat()
    except OSError:
        return _ABSENT
    return f"{status.st_size} {status.st_mtime_ns}"


def _with_rivals(files: Iterable[str], unit: Unit) -> set[str]:
    """The files, and the paths at which a new header would be found in place of one of them."""
    paths = [Path(os.path.normpath(file)) for file in files]
    folders = [unit.source.parent, *unit.include_folders]
    names = {path.relative_to(at) for path in paths for at in folders if path.is_relative_to(at)}
    return {*files, *(str(folder / name) for folder in folders for name in names)}


def _current_record(path: Path) -> UnitRecord | None:
    try:
        record = msgspec.msgpack.decode(path.read_bytes(), type=UnitRecord)
    except (OSError, msgspec.DecodeError):
        return None
    is_current = (
        all(content_stamp(file) == stamp for file, stamp in record.users_files.items())
        and all(_installed_stamp(file) == stamp for file, stamp in record.installed_files.items())
        and all(map(os.path.exists, record.objects))
    )
    return record if is_current else None


def _changed_since(file: str, moment_ns: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(file).stat().st_ctime_ns > moment_ns
    return False


class RecordedUnit:
    def __init__(self, unit: Unit, toolchain: str) -> None:
        self.unit = unit
        key = digest_of(_VERSION, toolchain, *KEPT_AS_CALLS, repr(unit), content_stamp(unit.source))
        self._path = cache_folder("cuda", "units") / key
        self._record = _current_record(self._path)

    @property
    def is_current(self) -> bool:
        return self._record is not None

    def record(self, compile_unit: Callable[[Reader], list[Path]]) -> UnitRecord:
        """A failure is kept too, or every worker would wait for it again at every call."""
        if self._record is None:
            with locked(self._path):
                self._record = _current_record(self._path) or self._compile(compile_unit)
        return self._record

    def _compile(self, compile_unit: Callable[[Reader], list[Path]]) -> UnitRecord:
        started = time.time_ns()
        reader, record = Reader(self.unit), UnitRecord({}, {})
        try:
            record.objects = list(map(str, compile_unit(reader)))
        except CompileFailure as failure:
            if not reader.is_complete:  # It is not known which new file would mend it.
                raise
            record.compile_error = str(failure)
        except Refusal as refusal:
            record.refusal = str(refusal)
        users = set(filter(reader.is_users, reader.files))
        record.users_files = {file: content_stamp(file) for file in _with_rivals(users, self.unit)}
        record.installed_files = {file: _installed_stamp(file) for file in reader.files - users}
        # An edit during the build may or may not have been compiled.
        if not any(_changed_since(file, started) for file in record.users_files):
            draft = self._path.with_suffix(".draft")
            draft.write_bytes(msgspec.msgpack.encode(record))
            draft.replace(self._path)
        return record
