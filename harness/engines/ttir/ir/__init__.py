"""Reads Triton's IR from MLIR's generic text form."""

from kernelgauge.engines.ttir.ir.nodes import (
    Bits,
    Block,
    Module,
    Operation,
    ParseError,
    Region,
    Type,
    Value,
)
from kernelgauge.engines.ttir.ir.parser import parse

__all__ = ["Bits", "Block", "Module", "Operation", "ParseError", "Region", "Type", "Value", "parse"]
