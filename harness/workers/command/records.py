"""The files by which the command's processes tell us what they saw."""

import contextlib
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def keep(folder: Path, record: object) -> None:
    """Write the record at once, since the process may be killed. It may outlive the folder too."""
    file = folder / f"{os.getpid()}.seen"
    with contextlib.suppress(FileNotFoundError), file.open("ab") as stream:
        stream.write(pickle.dumps(record))


def kept_in(folder: Path) -> Iterator[Any]:
    for file in sorted(folder.glob("*.seen")):
        with file.open("rb") as stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(stream)
