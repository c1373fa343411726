"""Keep lowered kernels in Triton's cache folder, so that the front end runs once for each."""

import contextlib
import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.runtime.cache import get_cache_manager

from kernelgauge.bridge.triton import annotations, lowering
from kernelgauge.bridge.triton.child import COMPILE_LIMIT_S
from kernelgauge.bridge.triton.description import describe
from kernelgauge.bridge.triton.lowering import SCHEDULING_OPTIONS, Lowered
from kernelgauge.model.gpus import Gpu
from kernelgauge.model.pauses import own_work

_FILE_NAME = "kernelgauge-ttir.json"


def lower_cached(source: Any, backend: Any, options: Any, gpu: Gpu) -> Lowered:
    """`lowering.lower`, from disk if it has been done before and the kernel can be described."""
    if (description := describe(source)) is None:
        return _lower(source, backend, options, gpu)
    settings = vars(options)
    shared = {name: settings[name] for name in sorted(settings.keys() - SCHEDULING_OPTIONS)}
    kernel = (toolchain(), description)
    any_schedule, this_schedule = digest(kernel, shared), digest(kernel, settings)
    lowered = _read(any_schedule) or _read(this_schedule)
    if lowered is None:
        lowered = _lower(source, backend, options, gpu)
        key = this_schedule if lowered.reads_scheduling else any_schedule
        with contextlib.suppress(OSError):  # a read-only cache costs only time
            get_cache_manager(key).put(json.dumps(asdict(lowered)), _FILE_NAME, binary=False)
    return lowered


def _lower(source: Any, backend: Any, options: Any, gpu: Gpu) -> Lowered:
    with own_work(COMPILE_LIMIT_S):
        return lowering.lower(source, backend, options, gpu)


def _read(key: str) -> Lowered | None:
    try:
        path = get_cache_manager(key).get_file(_FILE_NAME)
        return Lowered(**json.loads(Path(path).read_text())) if path else None
    except (OSError, ValueError, TypeError):
        return None


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def toolchain() -> str:
    """A cache key for Triton and our front end.

    Triton's own key hashes its whole library, which takes a second in every process.
    """
    library = Path(libtriton.__file__).stat()
    ours = [Path(str(module.__file__)).read_bytes() for module in (lowering, annotations)]
    return digest(triton.__version__, triton.__file__, library.st_size, library.st_mtime_ns, ours)
