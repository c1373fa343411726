"""Tell a bundle from any other file, quickly and without torch."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from safetensors import SafetensorError

from kernelgauge.model.errors import UsageError

FORMAT: Final = "kernelgauge-bundle"
VERSION: Final = 2  # the newest, which only the bundles of real calls need
MOST_BYTES: Final = 1 << 30
MOST_HEADER_BYTES: Final = 1 << 25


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
    foreign = UsageError(f"{path} is not a kernelgauge bundle" + ("" if size else ": it is empty"))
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
