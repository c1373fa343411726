"""One zip file that holds a whole run. It is read into memory, and never unpacked onto a disk."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Final

MOST_BYTES: Final = 16_000_000  # under a limit of 16 MiB, and of 16 MB too
MOST_UNPACKED_BYTES: Final = 512 << 20
_ENTRY_BYTES: Final = 128  # at most, for one member's two headers without its name
_PLAIN_NAME: Final = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class ArchiveError(Exception):
    """The archive cannot be used. The message says why, and names the file."""


def is_plain(name: str) -> bool:
    """Whether any unzip program would keep a member of this name inside its target folder."""
    return _PLAIN_NAME.fullmatch(name) is not None


def packed_size(name: str, content: bytes) -> int:
    """An upper bound on what one member adds to the archive."""
    return _ENTRY_BYTES + 2 * len(name) + len(zlib.compress(content))


def read_archive(path: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MOST_UNPACKED_BYTES:
                raise ValueError(f"it would unpack to over {MOST_UNPACKED_BYTES >> 20} MiB")
            for member in members:
                if not is_plain(member.filename):
                    raise ValueError(f"it has a member named {member.filename!r}")
            return {member.filename: archive.read(member) for member in members}
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ArchiveError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # The zip module raises a dozen types on damaged input.
        raise ArchiveError(f"{path} is damaged: {error}") from None


def write_archive(path: Path, members: Mapping[str, bytes]) -> None:
    """A kill in mid-write leaves the old archive as it was."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
                    for name, content in members.items():
                        archive.writestr(name, content)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ArchiveError(f"cannot write {path}: {error.strerror}") from None
