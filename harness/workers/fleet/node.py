"""What a Ray worker does: one job, through the same pool as at home, so a crash is a finding."""

import contextlib
import io
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgauge.model.errors import describe
from kernelgauge.model.findings import Kind
from kernelgauge.workers import pool
from kernelgauge.workers.fleet.shipment import Shipment, unpack
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.scratch import scratch_folder
from kernelgauge.workers.sources import MIRROR

_BATCH_S = 0.5  # a search reports each case, and Ray takes milliseconds for each message


@dataclass(frozen=True)
class Ended:
    result: Any
    bundles: Mapping[str, bytes]  # those that the job wrote, by name


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with `change` applied to each text and path in it, however deep."""
    changed: list[str | Path] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, str | Path) and (new := change(str(item))) != str(item):
                changed.append(Path(new) if isinstance(item, Path) else new)
                return len(changed) - 1
            return None

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> str | Path:
            return changed[index]

    Writer(stream := io.BytesIO()).dump(value)
    return Reader(io.BytesIO(stream.getvalue())).load()


@contextlib.contextmanager
def _settled(shipment: Shipment, mirror: Path) -> Iterator[None]:
    """Ray gives this process to other jobs later, so all is put back."""
    path, environment = list(sys.path), dict(os.environ)
    sys.path[:0] = [f"{mirror}{folder}" for folder in shipment.sources.import_path]
    os.environ.update({**shipment.variables, MIRROR: str(mirror)})
    try:
        with contextlib.chdir(f"{mirror}{shipment.cwd}"):
            yield
    finally:
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environment)


def _batches(work: Callable[..., Any], job: Any, options: Mapping[str, Any]) -> Iterator[list[Any]]:
    """The job's progress, and last of all `Ended`."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run() -> None:
        try:
            result = pool.run_one(
                work, job, on_progress=lambda _, message: messages.put(message), **options
            )
        except Exception as error:
            result = Lost(Kind.EXCEPTION, describe(error))
        messages.put(Ended(result, {}))

    (thread := threading.Thread(target=run, daemon=True)).start()
    while thread.is_alive() or not messages.empty():
        thread.join(_BATCH_S)
        if batch := [messages.get() for _ in range(messages.qsize())]:
            yield batch


def serve(
    shipment: Shipment, work: Callable[..., Any], job: Any, options: Mapping[str, Any]
) -> Iterator[list[Any]]:
    mirror, home = unpack(shipment), shipment.bundle_folder
    with scratch_folder() as folder, _settled(shipment, mirror):
        scratch = str(folder / "bundles")
        Path(scratch).mkdir()
        for age, (name, content) in enumerate(shipment.bundles.items()):
            Path(scratch, name).write_bytes(content)
            os.utime(Path(scratch, name), (age, age))

        def outward(text: str) -> str:
            if text == str(home):
                return scratch
            return f"{mirror}{text}" if Path(text) in shipment.files else text

        def homeward(text: str) -> str:
            return text.replace(scratch, str(shipment.cwd / home)).replace(str(mirror), "")

        for sent in _batches(work, _with_paths(job, outward), options):
            batch = _with_paths(sent, homeward)
            if isinstance(batch[-1], Ended):
                files = Path(scratch).iterdir()
                new = (file for file in files if file.stat().st_mtime >= len(shipment.bundles))
                batch[-1] = Ended(batch[-1].result, {file.name: file.read_bytes() for file in new})
            yield batch
