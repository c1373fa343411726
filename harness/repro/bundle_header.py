"""Tell a bundle from a dump and from any other file, quickly and without torch."""

import contextlib
import json
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, Final

from safetensors import SafetensorError

from kernelgauge.model.case import BUNDLE_SUFFIX
from kernelgauge.model.errors import UsageError

FORMAT: Final = "kernelgauge-bundle"
VERSION: Final = 2  # the newest, which only the bundles of real calls need
MOST_BYTES: Final = 1 << 30
MOST_HEADER_BYTES: Final = 1 << 25
_PICKLE_STARTS: Final = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class FileKind(Enum):
    BUNDLE = auto()  # or any file that is no dump, which `read_manifest` then refuses
    PICKLE = auto()  # what `torch.save` writes, in a zip archive or in its older format
    SAFETENSORS = auto()


def kind_of(path: Path) -> FileKind:
    """Told from the first bytes, since people give these files all kinds of suffix."""
    if not path.is_file():
        return FileKind.BUNDLE
    with path.open("rb") as stream:
        start = stream.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] == b"{" and length <= MOST_HEADER_BYTES:
            is_ours = FORMAT.encode() in stream.read(length) or path.suffix == BUNDLE_SUFFIX
            return FileKind.BUNDLE if is_ours else FileKind.SAFETENSORS
    return FileKind.PICKLE if start.startswith(_PICKLE_STARTS) else FileKind.BUNDLE


@contextlib.contextmanager
def damage_refused(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UsageError(f"{path} is damaged: {error} is missing") from None
    except (
        IndexError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        SafetensorError,
    ) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def read_manifest(path: Path) -> dict[str, Any]:
    """Reads the header alone, so that a refusal is quick however large the file."""
    if not path.is_file():
        raise UsageError(f"{path} is a folder" if path.is_dir() else f"no such bundle: {path}")
    size = path.stat().st_size
    if size > MOST_BYTES:
        raise UsageError(f"{path} is too large for a bundle: {size >> 20:,} MiB, over 1,024")
    ending = ", nor what torch.save or safetensors writes" if size else ": it is empty"
    if kind_of(path) is not FileKind.BUNDLE or (path.suffix == BUNDLE_SUFFIX and size):
        ending = ""
    foreign = UsageError(f"{path} is not a kernelgauge bundle{ending}")
    with path.open("rb") as stream:
        length, opening = int.from_bytes(stream.read(8), "little"), stream.read(1)
        if opening != b"{" or length >= 1 << 56:
            raise foreign
        if length > MOST_HEADER_BYTES:
            raise UsageError(f"{path} is refused: its header claims {length:,} bytes, too large")
        if length > size - 8:
            raise UsageError(f"{path} is truncated: it ends inside its header")
        try:
            header = json.loads(opening + stream.read(length - 1))
            about = header.pop("__metadata__")
            if about["format"] != FORMAT:
                raise foreign
        except (ValueError, KeyError, TypeError, RecursionError):
            raise foreign from None
    with damage_refused(path):
        if (version := int(about["version"])) > VERSION:
            raise UsageError(
                f"{path} has bundle format version {version}, from a newer kernelgauge. "
                f"This one reads up to version {VERSION}: upgrade kernelgauge"
            )
        whole = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if size < whole:
            raise UsageError(f"{path} is truncated: it has {size:,} of {whole:,} bytes")
        return dict(json.loads(about["manifest"]))
