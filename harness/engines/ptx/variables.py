"""The `__device__` and `__constant__` variables of a module, which last between launches."""

import struct

import numpy as np

from kernelgauge.engines.core.records import Buffer, Pointer
from kernelgauge.engines.ptx.names import variable_name
from kernelgauge.engines.ptx.syntax import (
    TYPE_SIZES,
    FloatLiteral,
    IntegerLiteral,
    ParsedModule,
    Symbol,
    Variable,
)
from kernelgauge.model.errors import Unsupported

_ALIGNMENT = 256  # as a card's allocator gives
_MOST_BYTES = 1 << 32
_FLOAT_CODES = {4: "<f", 8: "<d"}


def aligned_bytes(size: int, alignment: int = _ALIGNMENT) -> np.ndarray:
    """Zeros, at an address that is a multiple of the alignment."""
    spacious = np.zeros(size + alignment, np.uint8)
    start = -spacious.ctypes.data % alignment
    return spacious[start : start + size]


def pointer_to_bytes(name: str, data: np.ndarray, itemsize: int = 1) -> Pointer:
    buffer = Buffer(data.ctypes.data, data.nbytes, data, fresh=False)
    return Pointer(name, buffer, 0, (data.nbytes // itemsize,), (1,), itemsize)


def literal_bits(literal: IntegerLiteral | FloatLiteral, type_: str) -> int:
    """The bits of a literal where a value of this type is wanted."""
    size = TYPE_SIZES[type_]
    if isinstance(literal, IntegerLiteral):
        if type_ not in ("f32", "f64"):
            return literal.value % (1 << 8 * size)
        value = float(literal.value)
    elif literal.size == size or size not in _FLOAT_CODES:
        return literal.bits % (1 << 8 * size)
    else:
        data = literal.bits.to_bytes(literal.size, "little")
        [value] = struct.unpack(_FLOAT_CODES[literal.size], data)
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(value, _FLOAT_CODES[size]).tobytes(), "little")


class ModuleVariables:
    """Each variable is made on first use. Its address on the device is that of its bytes."""

    def __init__(self, module: ParsedModule) -> None:
        self._module = module
        self._pointers: dict[str, Pointer] = {}
        self._function_numbers = {name: at for at, name in enumerate(module.functions, 1)}

    def function_address(self, name: str) -> int:
        return 8 * self._function_numbers[name]

    def pointer(self, name: str) -> Pointer:
        if name not in self._pointers:
            variable = self._module.variables.get(name)
            if variable is None or variable.space not in ("global", "const") or variable.is_extern:
                raise Unsupported(f"the module does not define the variable {variable_name(name)}")
            if variable.size > _MOST_BYTES:
                raise Unsupported(f"the variable {variable_name(name)} is too large to emulate")
            data = aligned_bytes(variable.size)
            itemsize = max(TYPE_SIZES[variable.type], min(variable.alignment, 4))
            if variable.size % itemsize:
                itemsize = 1
            self._pointers[name] = pointer_to_bytes(variable_name(name), data, itemsize)
            try:
                self._initialise(variable, data)
            except Unsupported:
                del self._pointers[name]
                raise
        return self._pointers[name]

    def data(self, name: str) -> np.ndarray:
        data = self.pointer(name).buffer.data
        assert data is not None
        return data

    def holder(self, address: int) -> Pointer | None:
        """The variable at an address, which a kernel may get from its caller or from memory."""
        for pointer in self._pointers.values():
            if 0 <= address - pointer.buffer.address < pointer.buffer.nbytes:
                return pointer
        return None

    def _initialise(self, variable: Variable, data: np.ndarray) -> None:
        size = TYPE_SIZES[variable.type]
        parts = []
        for item in variable.initial[: variable.count]:
            if isinstance(item, Symbol):
                bits = self._address_of(item) >> 8 * (item.byte or 0)
            else:
                bits = literal_bits(item, variable.type)
            parts.append((bits % (1 << 8 * size)).to_bytes(size, "little"))
        data[: len(parts) * size] = np.frombuffer(b"".join(parts), np.uint8)

    def _address_of(self, symbol: Symbol) -> int:
        if symbol.name in self._function_numbers:
            return self.function_address(symbol.name)
        return self.pointer(symbol.name).buffer.address + symbol.offset
