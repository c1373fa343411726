"""Reads Triton's IR from MLIR's generic text form."""

from kernelgauge.ttir.ir import Bits, Block, Module, Operation, ParseError, Region, Type, Value
from kernelgauge.ttir.parser import parse

__all__ = ["Bits", "Block", "Module", "Operation", "ParseError", "Region", "Type", "Value", "parse"]
