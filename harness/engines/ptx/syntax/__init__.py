"""The parser of PTX text, as nvcc and Triton write it. It knows no instruction's meaning."""

from kernelgauge.engines.ptx.syntax.module import parse
from kernelgauge.engines.ptx.syntax.nodes import (
    TYPE_SIZES,
    DebugLocation,
    FloatLiteral,
    FunctionBody,
    IntegerLiteral,
    MemoryOperand,
    OperandGroup,
    ParsedModule,
    PtxFunction,
    PtxOperand,
    PtxSyntaxError,
    Statement,
    Symbol,
    Variable,
)

__all__ = [
    "TYPE_SIZES",
    "DebugLocation",
    "FloatLiteral",
    "FunctionBody",
    "IntegerLiteral",
    "MemoryOperand",
    "OperandGroup",
    "ParsedModule",
    "PtxFunction",
    "PtxOperand",
    "PtxSyntaxError",
    "Statement",
    "Symbol",
    "Variable",
    "parse",
]
