"""Keep lowered kernels in Triton's cache folder, so that the front end runs once for each."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import triton
from triton._C import libtriton
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITCallable

from kernelgauge.bridge.triton import annotations, frontend
from kernelgauge.bridge.triton.frontend import SCHEDULING_OPTIONS, Lowered

_FILE_NAME = "kernelgauge-ttir.json"


def lower_cached(source: Any, backend: Any, options: Any) -> Lowered:
    """`frontend.lower`, from disk if it has been done before."""
    settings = vars(options)
    shared = {name: settings[name] for name in sorted(settings.keys() - SCHEDULING_OPTIONS)}
    constants = [(path, *_describe(value, set())) for path, value in source.constants.items()]
    kernel = (toolchain(), *_describe(source.fn, set()), source.signature, constants)
    any_schedule, this_schedule = digest(kernel, shared), digest(kernel, settings)
    lowered = _read(any_schedule) or _read(this_schedule)
    if lowered is None:
        lowered = frontend.lower(source, backend, options)
        key = this_schedule if lowered.reads_scheduling else any_schedule
        with contextlib.suppress(OSError):  # a read-only cache costs only time
            get_cache_manager(key).put(json.dumps(asdict(lowered)), _FILE_NAME, binary=False)
    return lowered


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
    ours = [Path(str(module.__file__)).read_bytes() for module in (frontend, annotations)]
    return digest(triton.__version__, triton.__file__, library.st_size, library.st_mtime_ns, ours)


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    """Describe, for a cache key, everything that a value can contribute to the TTIR.

    Triton's own key leaves out file names, which findings quote, and globals that are dtypes or
    attributes of a module. With a stale entry, an old version of the kernel would be checked.
    """
    if isinstance(value, triton.language.constexpr):
        yield from _describe(value.value, seen)
    elif isinstance(value, tuple | list):
        yield f"{type(value).__name__}{getattr(value, '_fields', len(value))}"
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, JITCallable):
        yield from (value.cache_key, value.fn.__code__.co_filename)
        if id(value) not in seen and not _is_tritons(value):
            seen.add(id(value))
            names = sorted(set(_names_in(value.fn.__code__)))
            yield from _describe_scope(value.get_capture_scope(), names, seen, set())
            yield from _describe(value.fn.__defaults__, seen)
    elif _is_tritons(value) and callable(value) and hasattr(value, "__qualname__"):
        yield f"{value.__module__}.{value.__qualname__}"
    else:
        yield repr(value)  # a repr with an address only causes a cache miss, which is safe


def _describe_scope(
    scope: dict[str, Any], names: list[str], seen: set[int], entered: set[int]
) -> Iterator[str]:
    for name in names:
        if name not in scope:
            continue
        value = scope[name]
        yield name
        if not isinstance(value, ModuleType | type) or _is_tritons(value):
            yield from _describe(value, seen)
        elif id(value) not in entered:
            entered.add(id(value))
            yield from _describe_scope(dict(vars(value)), names, seen, entered)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_tritons(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0] == "triton"
