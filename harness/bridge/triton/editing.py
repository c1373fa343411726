"""Edit the source of `@triton.jit` functions in this process. Their files are never touched."""

import gc
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from triton import knobs
from triton.runtime.jit import JITFunction

from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.binding import Specialization
from kernelgauge.bridge.triton.ttir_cache import lower_cached
from kernelgauge.engines.ttir import ir
from kernelgauge.engines.ttir.flow import ACCESSES, Flow, steering
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.gpus import Gpu

_EFFECTS: Final = {*ACCESSES, "tt.call", "tt.elementwise_inline_asm"}
_LINE: Final = re.compile(r'"([^"]+)":(\d+):\d+')
_LOCATIONS: Final = re.compile(r"^#loc.*\n| loc\(#loc\d*\)| loc\(\"[^)]*\)+", re.MULTILINE)
_COMPARED: Final = 6  # specialisations, beside one for each set of lines


@dataclass(frozen=True)
class JitSource:
    text: str  # from its `def`, dedented
    file: str
    first_line: int
    function: Any = field(repr=False)

    @property
    def lines(self) -> frozenset[SourceLine]:
        span = range(self.first_line, self.first_line + len(self.text.splitlines()))
        return frozenset(SourceLine(self.file, line) for line in span)


def jit_sources(lines: Collection[SourceLine]) -> list[JitSource]:
    """The kernels and device functions that have any of these lines."""
    found = []
    for function in (item for item in gc.get_objects() if issubclass(type(item), JITFunction)):
        file = function.fn.__code__.co_filename
        decorators = len(function.raw_src) - len(function.src.splitlines())
        source = JitSource(function.src, file, function.starting_line_number + decorators, function)
        if not source.lines.isdisjoint(lines):
            found.append(source)
    return sorted(found, key=lambda source: (source.file, source.first_line))


def _lines_of(known: Specialization) -> frozenset[SourceLine]:
    if known.is_gluon:
        places = _LINE.findall(known.lowered.text)
        return frozenset(SourceLine(file, int(line)) for file, line in places)
    return known.kernel.lines


def _live_code(flow: Flow) -> list[object]:
    """What the kernel's effects depend on, without names or places."""
    effects = {
        op
        for op in flow.operations
        if op.name in _EFFECTS or not (op.results or op.name.startswith("scf."))
    }
    live = flow.upstream(
        [*(value for op in effects for value in op.operands), *steering(flow.operations)]
    )
    numbers: dict[ir.Value, int] = {}
    code: list[object] = []
    for op in flow.operations:
        values = [*op.operands, *op.results]
        if op.name.startswith("scf."):  # a loop may carry a live value into a place that is dead
            arguments = [value for region in op.regions if region for value in region[0].arguments]
            values = list(steering([op]))
            for value in (*arguments, *op.results):
                if value in live:
                    values += [value, *flow.sources(value)]
        elif op not in effects and live.isdisjoint(op.results):
            continue
        used = [
            (numbers.setdefault(value, len(numbers)), value.type)
            for value in values
            if value in live
        ]
        code.append((op.name, repr(op.attributes), used))
    return code


class SourceEdit:
    """An edit that cannot be undone, so make it in a fork."""

    def __init__(self, sources: Collection[JitSource], text: str, cache: Path) -> None:
        """`sources` are one piece of code, of which a factory may have made several functions.

        Their cache keys stay as they are, so `cache` must be an empty folder.
        """
        knobs.cache.dir = str(cache)
        lines = frozenset().union(*(source.lines for source in sources))
        self._affected = [
            (function, known)
            for function, known in binding.specializations()
            if not lines.isdisjoint(_lines_of(known))
        ]
        binding.forget(known for _, known in self._affected)
        for source in sources:
            key = source.function.cache_key
            source.function._unsafe_update_src(text)
            source.function.hash = key

    def changes_code(self, lines: frozenset[SourceLine], gpu: Gpu) -> bool:
        """Whether the IR differs, in a sample of the specialisations that have the edited `lines`.

        Raises what Triton raises if the edited kernel does not compile.
        """
        with_lines = [
            (function, known)
            for function, known in self._affected
            if not lines.isdisjoint(_lines_of(known))
        ]
        pool = with_lines or self._affected
        sample: list[tuple[Any, Specialization]] = pool[:: len(pool) // _COMPARED + 1]
        sample += {_lines_of(known): (function, known) for function, known in with_lines}.values()
        for function, before in sample:
            source = binding.source_of(function, *before.arguments)
            after = lower_cached(source, binding.backend_of(gpu), before.options, gpu)
            if before.is_gluon:
                if _LOCATIONS.sub("", after.text) != _LOCATIONS.sub("", before.lowered.text):
                    return True
            elif _live_code(Flow(ir.parse(after.text))) != _live_code(before.kernel.flow):
                return True
        return False
