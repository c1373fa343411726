"""Decode `wmma`, as the loads, the stores and the `mma` that it stands for.

The layout of its fragments is the card's secret, so this uses that of `mma`. A matrix is cut into
tiles of 8 lines, where a line is a row of A, C or D, or a column of B.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from kernelgauge.engines.ptx.decode.compute.forms import Form, computed, decodes
from kernelgauge.engines.ptx.decode.compute.matrices import (
    FACTOR_WIDTHS,
    LAYOUTS,
    SUM_TYPES,
    TileProduct,
    register_type,
    step_depth,
    take_shape,
    tile_registers,
)
from kernelgauge.engines.ptx.decode.emitter import Emitter, Location, WordSlot, access_mode
from kernelgauge.engines.ptx.records import AccessMode
from kernelgauge.engines.ptx.syntax import PtxOperand, Symbol

_WIDTHS: Final = {**FACTOR_WIDTHS, "f32": 32, "s32": 32}
_SPACES: Final = {"global": "global", "shared": "shared", "shared::cta": "shared"}
_HALF_FACTOR_REGISTERS: Final = 8  # whatever the shape, so some elements are there twice or more


@dataclass(frozen=True)
class _WarpMatrix:
    """One operand of a product."""

    name: str  # "a", "b", "c" or "d"
    element: str
    shape: tuple[int, int, int]  # the product's m, n and k

    @property
    def in_register(self) -> int:
        return max(32 // _WIDTHS[self.element], 1)

    @property
    def run(self) -> int:
        """How many consecutive elements of a line each lane has in one tile."""
        return self.in_register if self.name in "ab" else 2

    def registers(self) -> list[tuple[int, int]]:
        """The line of lane 0's first element in each register, and its place in that line."""
        m, n, k = self.shape
        if self.name == "a":
            steps = range(0, k, step_depth(self.element))
            return [
                (row, at) for first in range(0, m, 16) for at in steps for row in _bands(first, m)
            ]
        if self.name == "b":
            return [
                (line, at)
                for line in range(0, n, 8)
                for at in range(0, k, step_depth(self.element))
            ]
        return [
            (row, column + at)
            for first in range(0, m, 16)
            for column in range(0, n, 8)
            for row in _bands(first, m)
            for at in range(tile_registers(self.element))
        ]

    def fits(self, slots: Sequence[WordSlot]) -> bool:
        repeats = self.element == "f16" and self.name in "ab"
        count = len(self.registers())
        return count > 0 and len(slots) == (_HALF_FACTOR_REGISTERS if repeats else count)


def _bands(first: int, rows: int) -> range:
    return range(first, min(first + 16, rows), 8)


class _MatrixInMemory:
    """Works out each lane's addresses, in 64 bits."""

    def __init__(
        self,
        form: Form,
        out: Emitter,
        matrix: _WarpMatrix,
        address: PtxOperand,
        stride: Sequence[PtxOperand],
    ) -> None:
        self._out, self._matrix = out, matrix
        m, n, k = matrix.shape
        lines, length = {"a": (m, k), "b": (n, k)}.get(matrix.name, (m, n))
        self.has_dense_lines = (form.require(LAYOUTS) == "col") == (matrix.name == "b")
        if not self.has_dense_lines and _WIDTHS[matrix.element] < 8:
            raise form.unsupported()
        location = out.location(address, _SPACES.get(form.take(_SPACES) or ""))
        self.space, self._offset = "shared" if location.in_window else None, location.offset
        self._base = location.base
        if location.in_window:
            self._base = computed(out, "extend.64.u32", "u64", location.base)
        dense = length if self.has_dense_lines else lines
        self._stride = out.source(stride[0], "u32") if stride else out.constant(dense, "u32")
        lane = out.source(Symbol("%laneid"), "u32")
        self._line = self._with("shr.u32", lane, 2)
        self._place = self._with("mul.lo.u32", self._with("and.u32", lane, 3), matrix.run)

    def _with(self, handler: str, value: WordSlot, constant: int) -> WordSlot:
        return computed(self._out, handler, "u32", value, self._out.constant(constant, "u32"))

    def address(self, line: int, place: int) -> tuple[WordSlot, int]:
        """Of each lane's element, given where lane 0's is."""
        indices = [
            self._with("add.u32", self._line, line),
            self._with("add.u32", self._place, place),
        ]
        return self._address_of(*(indices if self.has_dense_lines else reversed(indices)))

    def _address_of(self, outer: WordSlot, inner: WordSlot) -> tuple[WordSlot, int]:
        out, width = self._out, _WIDTHS[self._matrix.element]
        index = computed(out, "mad.lo.u32", "u32", outer, self._stride, inner)
        if width < 8:
            index = self._with("div.u32", index, 8 // width)
        size = computed(out, "mul.wide.u32", "u64", index, out.constant(max(width // 8, 1), "u32"))
        address = computed(out, "add.u64", "u64", self._base, size)
        return WordSlot(address.word, 32 if self.space else 64), self._offset

    def require_aligned_rows(self) -> None:
        """A card loads 16-bit factors from shared memory by `ldmatrix`, 16 bytes at a time."""
        out = self._out
        address, offset = self._address_of(self._line, out.constant(0, "u32"))
        unused = [out.temporary("b32") for _ in range(4)]
        mode = access_mode("b32") | AccessMode.READS
        out.access("machine.load", unused, Location(address, offset, True), [], mode)

    def parts(self, line: int, place: int) -> Iterator[tuple[str, int, WordSlot, int]]:
        """The accesses of one register: each one's type, its first bit there, and its address."""
        width = _WIDTHS[self._matrix.element]
        if self.has_dense_lines or width >= 32:
            yield f"b{max(width, 32)}", 0, *self.address(line, place)
            return
        for at in range(self._matrix.in_register):
            yield f"b{width}", at * width, *self.address(line, place + at)


def _take_matrix(form: Form, names: Sequence[str]) -> _WarpMatrix:
    name, shape = form.require(names), take_shape(form)
    return _WarpMatrix(name, form.require(FACTOR_WIDTHS if name in "ab" else SUM_TYPES), shape)


def _load(form: Form, out: Emitter) -> None:
    matrix = _take_matrix(form, ("a", "b", "c"))
    fragment, address, *stride = form.statement.operands
    results = out.results(fragment, register_type(matrix.element))
    if not matrix.fits(results):
        raise form.unsupported()
    memory, loaded = _MatrixInMemory(form, out, matrix, address, stride), []
    if memory.space and matrix.name != "c" and _WIDTHS[matrix.element] == 16:
        memory.require_aligned_rows()
    for line, place in matrix.registers():
        for type_, start, pointer, offset in memory.parts(line, place):
            part = out.load(memory.space, type_, pointer, offset)
            if not start:
                loaded.append(part)
                continue
            field = out.constant(start, "u32"), out.constant(part.bits, "u32")
            loaded[-1] = computed(out, "bfi.u32", "u32", _whole(part), _whole(loaded[-1]), *field)
    for at, result in enumerate(results):
        out.emit("machine.move", [result], [loaded[at % len(loaded)]])


def _whole(slot: WordSlot) -> WordSlot:
    """A narrow load fills its word."""
    return WordSlot(slot.word, 32)


def _store(form: Form, out: Emitter) -> None:
    matrix = _take_matrix(form, ("d",))
    address, fragment, *stride = form.statement.operands
    sources = out.sources(fragment, register_type(matrix.element))
    if not matrix.fits(sources):
        raise form.unsupported()
    memory = _MatrixInMemory(form, out, matrix, address, stride)
    for source, (line, place) in zip(sources, matrix.registers(), strict=True):
        for type_, start, pointer, offset in memory.parts(line, place):
            part = source
            if start:
                part = computed(out, "shr.u32", type_, source, out.constant(start, "u32"))
            out.store(memory.space, type_, pointer, offset, WordSlot(part.word, int(type_[1:])))


def _split(slots: Sequence[WordSlot], count: int) -> list[Sequence[WordSlot]]:
    size = len(slots) // count
    return [slots[at * size : (at + 1) * size] for at in range(count)]


def _multiply(form: Form, out: Emitter) -> None:
    m, n, _ = shape = take_shape(form)
    form.require(LAYOUTS)
    form.require(LAYOUTS)
    types = [form.require(SUM_TYPES), "f16", "f16"]
    if sum(modifier in _WIDTHS for modifier in form.left) == 3:
        types[1:] = form.require(FACTOR_WIDTHS), form.require(FACTOR_WIDTHS)
    types.append(form.require(SUM_TYPES))
    product, fragments = TileProduct.of(form, *types), []
    for name, type_, operand in zip("dabc", types, form.operands(4), strict=True):
        matrix, read = _WarpMatrix(name, type_, shape), out.results if name == "d" else out.sources
        if not matrix.fits(slots := read(operand, register_type(type_))):
            raise form.unsupported()
        fragments.append(slots[: len(matrix.registers())])
    results, a, b, c = fragments
    # A result may be a register that a later tile still needs.
    d = [out.temporary(register_type(product.d)) for _ in results]
    rows, columns = _split(a, -(-m // 16)), _split(b, n // 8)
    tiles = [(row, column) for row in rows for column in columns]
    for factors, sums, addends in zip(
        tiles, _split(d, len(tiles)), _split(c, len(tiles)), strict=True
    ):
        product.emit(out, sums, *factors, addends)
    for result, value in zip(results, d, strict=True):
        out.emit("machine.move", [result], [value])


@decodes("wmma")
def _wmma(form: Form, out: Emitter) -> None:
    actions = {"load": _load, "store": _store, "mma": _multiply}
    actions[form.require(actions)](form, out)
