"""Decode run files fast, by decoding a record only the first time that its text is seen.

Nearly all of a run file is costs, limits and sources that are the same as the night before.
"""

from typing import Any, get_args, get_type_hints

import msgspec

from kernelgauge.reports.store.schema import Run

# The memory of texts is emptied at this size, in case a history's records do not repeat.
MOST_TEXTS = 100_000

_TYPES = get_type_hints(Run)
_REPEATING = ("costs", "limits", "sources", "checks", "notes")
_HEADER = [name for name in _TYPES if name not in (*_REPEATING, "timings")]
_Outline = msgspec.defstruct(
    "_Outline",
    [
        *((name, Any, msgspec.UNSET) for name in _HEADER),
        *((name, tuple[msgspec.Raw, ...], ()) for name in _REPEATING),
        ("timings", _TYPES["timings"], ()),
    ],
)


class _Records(dict[bytes, Any]):
    """The records of one type, by their JSON text. They are frozen, so runs can share them."""

    def __init__(self, kind: type) -> None:
        self._decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(kind)

    def __missing__(self, text: bytes) -> Any:
        if len(self) >= MOST_TEXTS:
            self.clear()
        record = self[text] = self._decoder.decode(text)
        return record


class RepeatDecoder:
    def __init__(self) -> None:
        self._records = {name: _Records(get_args(_TYPES[name])[0]) for name in _REPEATING}

    def decode(self, data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
        """A run's other fields as plain JSON, and its lists of records. May raise ValueError."""
        if not data.isascii():
            data.decode()  # msgspec does not notice bad UTF-8 in the text that it skips
        outline = msgspec.structs.asdict(msgspec.json.decode(data, type=_Outline))
        header = {name: outline[name] for name in _HEADER if outline[name] is not msgspec.UNSET}
        lists = {"timings": outline["timings"]}
        for name, records in self._records.items():
            lists[name] = tuple(map(records.__getitem__, map(bytes, outline[name])))
        return header, lists
