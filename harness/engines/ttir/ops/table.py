"""The table of operations that only compute: each maps to a function of numpy arrays."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np

from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.ir import Operation, markers

Function = Callable[..., Any]
Builder = Callable[[Operation], Function]
"""Reads an operation's types and attributes once, and returns what computes its results."""

BUILDERS: Final[dict[str, Builder]] = {}


def builds(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


def is_for_amd(op: Operation) -> bool:
    return markers.FOR_AMD in op.attributes


def result_dtype(op: Operation) -> np.dtype:
    return dtype_of(op.results[0].type.element)


def operand_dtype(op: Operation, index: int = 0) -> np.dtype:
    return dtype_of(op.operands[index].type.element)
