"""Edit the source of `@triton.jit` functions in this process. Their files are never touched."""

import gc
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from triton import knobs
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.binding import Specialization
from kernelgauge.bridge.triton.ttir_cache import lower_cached
from kernelgauge.engines.ttir import ir
from kernelgauge.engines.ttir.flow import ACCESSES, Flow, steering
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.gpus import Gpu

_EFFECTS: Final = {*ACCESSES, "tt.call", "tt.elementwise_inline_asm"}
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
    for function in (one for one in gc.get_objects() if issubclass(type(one), JITFunction)):
        file = function.fn.__code__.co_filename
        decorators = len(function.raw_src) - len(function.src.splitlines())
        source = JitSource(function.src, file, function.starting_line_number + decorators, function)
        if not source.lines.isdisjoint(lines):
            found.append(source)
    return sorted(found, key=lambda one: (one.file, one.first_line))


def _live_code(flow: Flow) -> list[object]:
    """What the kernel's effects depend on, without names or places."""
    effects = {
        op
        for op in flow.operations
        if op.name in _EFFECTS or not (op.results or op.name.startswith("scf."))
    }
    live = flow.upstream(
        [*(one for op in effects for one in op.operands), *steering(flow.operations)]
    )
    numbers: dict[ir.Value, int] = {}
    code: list[object] = []
    for op in flow.operations:
        values = [*op.operands, *op.results]
        if op.name.startswith("scf."):  # a loop may carry a live value into a place that is dead
            arguments = (one for region in op.regions if region for one in region[0].arguments)
            made = (one for one in (*arguments, *op.results) if one in live)
            values = [*steering([op]), *(v for one in made for v in (one, *flow.sources(one)))]
        elif op not in effects and live.isdisjoint(op.results):
            continue
        used = [(numbers.setdefault(one, len(numbers)), one.type) for one in values if one in live]
        code.append((op.name, repr(op.attributes), used))
    return code


class SourceEdit:
    """Lasts as long as the process, which should be a fork that is made for it."""

    def __init__(self, sources: Collection[JitSource], text: str, cache: Path) -> None:
        """`sources` are one piece of code, of which a factory may have made several functions.

        Their cache keys stay as they are, so `cache` must be an empty folder.
        """
        knobs.cache.dir = str(cache)
        lines = frozenset().union(*(source.lines for source in sources))
        self._affected = [
            (function, one)
            for function, one in binding.specializations()
            if not lines.isdisjoint(one.kernel.lines)
        ]
        binding.forget(one for _, one in self._affected)
        for source in sources:
            key = source.function.cache_key
            source.function._unsafe_update_src(text)
            source.function.hash = key

    def changes_code(self, lines: frozenset[SourceLine], gpu: Gpu) -> bool:
        """Whether the IR differs, in a sample of the specialisations that have the edited `lines`.

        Raises what Triton raises if the edited kernel does not compile.
        """
        with_lines = [one for one in self._affected if not lines.isdisjoint(one[1].kernel.lines)]
        pool = with_lines or self._affected
        sample: list[tuple[Any, Specialization]] = pool[:: len(pool) // _COMPARED + 1]
        sample += {one.kernel.lines: (function, one) for function, one in with_lines}.values()
        for function, before in sample:
            source = ASTSource(function, *before.arguments)
            after = lower_cached(source, binding.backend_of(gpu), before.options, gpu)
            if _live_code(Flow(ir.parse(after.text))) != _live_code(before.kernel.flow):
                return True
        return False
