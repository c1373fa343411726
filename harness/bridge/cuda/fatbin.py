"""Read the PTX out of a fatbin, which nvcc puts into each object file that holds kernels."""

import ctypes
import struct
from typing import Final

from kernelgauge.model.errors import Unsupported

_MAGIC: Final = 0xBA55ED50
_HEADER: Final = struct.Struct("<I2xHQ")  # the magic, its own size, and the size of all entries
_ENTRY: Final = struct.Struct("<H2xIQ24xQ")  # the kind, its own size, the payload's size, flags
_PTX: Final = 1
_COMPRESSED: Final = 0x2000 | 0x8000  # with LZ4, or with Zstandard


def _read(layout: struct.Struct, address: int) -> tuple[int, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))


def ptx_in(fatbin: int, kernel: str) -> str:
    """The first PTX of the fatbin at that address. `kernel` is named if there is none."""
    magic, header_size, entries_size = _read(_HEADER, fatbin)
    entry = fatbin + header_size
    end = entry + entries_size
    while magic == _MAGIC and entry < end:
        kind, entry_size, payload_size, flags = _read(_ENTRY, entry)
        if kind == _PTX and not flags & _COMPRESSED:
            payload = ctypes.string_at(entry + entry_size, payload_size)
            return payload.rstrip(b"\0").decode(errors="replace")
        entry += max(entry_size + payload_size, 1)
    raise Unsupported(
        f"the binary of {kernel} holds no plain PTX, and the emulator cannot run machine code"
    )
