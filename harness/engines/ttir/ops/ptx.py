"""Inline PTX that is straight-line code over registers: no memory, jumps or other lanes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from kernelgauge.engines.core import numerics
from kernelgauge.engines.core.arrays import common_shape, spread
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.ops.ptx_instructions import instruction, is_float, read, write
from kernelgauge.engines.ttir.ops.reductions import one_or_all
from kernelgauge.engines.ttir.ops.table import Function, builds, is_for_amd
from kernelgauge.model.errors import Unsupported

Registers = dict[str, np.ndarray]
Statement = Callable[[Registers], None]

_COMMENT: Final = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT: Final = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND: Final = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_DECLARED: Final = re.compile(r"([%\w$]+)(?:<(\d+)>)?")
_INTEGER: Final = re.compile(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|[1-9]\d*|0)U?")
_DECIMAL: Final = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_NO_EFFECT: Final = ("fence.", "membar.", "griddepcontrol.", "bar.sync", "nanosleep.")
_ZERO: Final = np.zeros(1, np.uint64)


class _Assembler:
    def __init__(self, operands: int) -> None:
        self.registers = dict.fromkeys(["_", *(f"${at}" for at in range(operands))], _ZERO)

    def name(self, text: str, dtype: np.dtype = numerics.BOOL) -> str:
        """The register that an operand names. A constant gets one of its own."""
        if (text := text.strip()) in self.registers:
            return text
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
            pattern = int(text[2:], 16)
            value = numerics.integer(pattern, numerics.F32 if text[1] in "fF" else numerics.F64)
        elif is_float(dtype) and (_DECIMAL.fullmatch(text) or _INTEGER.fullmatch(text)):
            value = np.array([float(text)])
        elif _INTEGER.fullmatch(text):
            value = numerics.integer(int(text.removesuffix("U"), 0), numerics.UNSIGNED[8])
        else:
            raise ValueError(text)
        key = f"{text}:{dtype}"
        self.registers[key] = write(numerics.round_to(value, dtype) if is_float(dtype) else value)
        return key

    def statement(self, text: str) -> Statement | None:
        match = _STATEMENT.fullmatch(text)
        if match is None:
            raise ValueError(text)
        negated, guard, opcode, rest = match.groups()
        if opcode.startswith(".reg"):
            for name, count in _DECLARED.findall(re.sub(r"\.\w+", "", rest)):
                names = [f"{name}{at}" for at in range(int(count))] if count else [name]
                self.registers.update(dict.fromkeys(names, _ZERO))
            return None
        if opcode.startswith(_NO_EFFECT):
            return None
        found = instruction(opcode)
        if found is None:
            raise ValueError(text)
        function, dtype = found
        targets, *sources = (
            [self.name(part, dtype) for part in operand.strip("{} \n").split(",")]
            for operand in _OPERAND.findall(rest)
        )
        guard = guard and self.name(guard)

        def run(registers: Registers) -> None:
            values = (
                _join([registers[part] for part in parts], dtype.itemsize) for parts in sources
            )
            result = function(*values)
            for at, target in enumerate(targets):
                part = result >> at * 8 * dtype.itemsize // len(targets)
                if guard:
                    part = np.where(
                        (registers[guard] != 0) != bool(negated), part, registers[target]
                    )
                registers[target] = part

        try:
            with np.errstate(all="ignore"):
                run(dict(self.registers))
        except TypeError:
            raise ValueError(text) from None  # a form with other operands
        return run


def _join(parts: Sequence[np.ndarray], nbytes: int) -> np.ndarray:
    """One register of `nbytes` from equal parts, the first lowest."""
    if len(parts) == 1:
        return parts[0]
    width = 8 * nbytes // len(parts)
    return sum(((part & (1 << width) - 1) << at * width for at, part in enumerate(parts)), _ZERO)


def _per_register(dtype: np.dtype, pack: int) -> int:
    """Triton packs narrow elements into 32-bit registers."""
    return min(pack, max(1, 4 // dtype.itemsize))


@builds("tt.elementwise_inline_asm")
def _inline_assembly(op: Operation) -> Function:
    pack, shape = op.attributes["packed_element"], op.results[0].type.shape
    if is_for_amd(op):
        code = " ".join(op.attributes["asm_string"].split())
        raise Unsupported(f"the inline AMDGCN assembly `{code}` is not modelled")
    if any(value.type.pointee for value in op.operands):
        raise Unsupported("inline PTX that takes a pointer is not modelled")
    # Where each register's elements lie in its value's pack: results first, as `$n` counts them.
    dtypes = [dtype_of(value.type.element) for value in (*op.results, *op.operands)]
    homes = [
        (at, range(first, first + _per_register(dtype, pack)))
        for at, dtype in enumerate(dtypes)
        for first in range(0, pack, _per_register(dtype, pack))
    ]
    assembler, statements = _Assembler(len(homes)), []
    code = re.sub(r"\$\{(\d+)(?::\w)?\}", r"$\1", _COMMENT.sub("", op.attributes["asm_string"]))
    for text in filter(None, (part.lstrip("{} \t\r\n").strip() for part in code.split(";"))):
        try:
            statements.append(assembler.statement(text))
        except ValueError:
            raise Unsupported(
                f"the inline PTX `{' '.join(text.split())}` is not modelled"
            ) from None
    outputs = len(op.results)

    def run(*xs: np.ndarray) -> Any:
        extent = common_shape((1,) * (len(shape) + 1), *(x.shape for x in xs))
        extent = extent if pack == 1 else (extent[0], *shape)
        size = int(np.prod(extent))
        rows = -(-size // pack)
        packs = [np.zeros((rows, pack), dtype) for dtype in dtypes[:outputs]]
        packs += [np.resize(spread(x, extent), (rows, pack)) for x in xs]
        registers = dict(assembler.registers)
        for number, (at, columns) in enumerate(homes):
            parts = [write(packs[at][:, column]) for column in columns]
            registers[f"${number}"] = _join(parts, len(parts) * dtypes[at].itemsize)
        for statement in filter(None, statements):
            statement(registers)
        for number, (at, columns) in enumerate(homes):
            if at >= outputs:
                continue
            for place, column in enumerate(columns):
                part = registers[f"${number}"] >> 8 * place * dtypes[at].itemsize
                packs[at][:, column] = read(part, dtypes[at])
        return one_or_all([x.reshape(-1)[:size].reshape(extent) for x in packs[:outputs]])

    return run
