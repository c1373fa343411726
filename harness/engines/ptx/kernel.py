"""A module of PTX and its kernels. A kernel is decoded when it is first needed."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Final

import numpy as np

from kernelgauge.engines.core.engine import failures_as_unsupported
from kernelgauge.engines.ptx.decode.flow import ACCESSES
from kernelgauge.engines.ptx.decode.program import PtxProgram, program_of
from kernelgauge.engines.ptx.names import is_users_line, kernel_name
from kernelgauge.engines.ptx.syntax import ParsedModule, PtxFunction, PtxSyntaxError, parse
from kernelgauge.engines.ptx.variables import ModuleVariables
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SourceLine

_FLOAT_TYPES: Final = frozenset({"f16", "f16x2", "bf16", "bf16x2", "tf32", "f32", "f64"})


class PtxKernel:
    """It fits `Code`."""

    def __init__(
        self, function: PtxFunction, module: ParsedModule, variables: ModuleVariables, text: str
    ) -> None:
        self.module_text = text
        self.function = function
        self.variables = variables
        self.parameter_sizes = tuple(parameter.size for parameter in function.parameters)
        self.module = module

    @cached_property
    def name(self) -> str:
        return kernel_name(self.function.name)

    @cached_property
    def program(self) -> PtxProgram:
        with failures_as_unsupported():
            try:
                return program_of(self.function, self.module, self.variables)
            except PtxSyntaxError as error:
                raise Unsupported(f"the PTX of {self.name} could not be read: {error}") from None

    @cached_property
    def line_numbers(self) -> tuple[list[SourceLine | None], np.ndarray]:
        """The distinct lines, and for each instruction the place of its line among them."""
        places: dict[SourceLine | None, int] = {}
        numbers = [places.setdefault(step.source, len(places)) for step in self.program.steps]
        return list(places), np.array(numbers)

    @cached_property
    def lines(self) -> frozenset[SourceLine]:
        return frozenset(line for line in self.line_numbers[0] if line and is_users_line(line))

    @cached_property
    def source(self) -> SourceLine | None:
        return next(filter(None, self.line_numbers[0]), None)

    @cached_property
    def writes(self) -> frozenset[int]:
        return self.program.written_parameters

    @cached_property
    def atomics(self) -> list[int]:
        """The numbers of the instructions that update memory atomically."""
        return [step.index for step in self.program.steps if step.handler == "machine.atomic"]

    @cached_property
    def data_lines(self) -> frozenset[SourceLine]:
        lines = set()
        for step in self.program.steps:
            if step.statement is None or "param" in step.statement.modifiers:
                continue
            touches_memory = step.handler in ACCESSES or step.statement.opcode == "cp"
            if touches_memory or not _FLOAT_TYPES.isdisjoint(step.statement.modifiers):
                lines.add(step.source)
        return self.lines & lines

    @cached_property
    def makes_pointers(self) -> bool:
        return any(step.handler == "machine.find_origin" for step in self.program.steps)

    @property
    def outline(self) -> Hashable:
        """The instances of one template have the same."""
        return self.name.partition("<")[0], self.source

    @property
    def static_shared_bytes(self) -> int:
        return sum(array.size or 0 for array in self.program.arrays if array.is_shared)

    @property
    def max_threads(self) -> int | None:
        extents = self.function.directives.get("maxntid")
        return math.prod(extents) if extents else None

    @property
    def required_threads(self) -> tuple[int, ...] | None:
        """The block's three extents, if the kernel fixes them."""
        extents = self.function.directives.get("reqntid")
        return (*extents, 1, 1)[:3] if extents else None


class PtxModule:
    def __init__(self, text: str) -> None:
        try:
            self._parsed = parse(text)
        except PtxSyntaxError as error:
            raise Unsupported(f"the PTX could not be read: {error}") from None
        if self._parsed.address_size != 64:
            raise Unsupported("the PTX is not for 64-bit addresses")
        self._text = text
        self.target = self._parsed.target
        self._variables = ModuleVariables(self._parsed)
        self._kernels: dict[str, PtxKernel] = {}

    @property
    def kernel_names(self) -> list[str]:
        """As the compiler mangled them."""
        return [name for name, function in self._parsed.functions.items() if function.is_kernel]

    def kernel(self, mangled_name: str) -> PtxKernel:
        if mangled_name not in self._kernels:
            function = self._parsed.functions.get(mangled_name)
            if function is None or not function.is_kernel or function.parse_body is None:
                raise Unsupported(f"the PTX has no kernel {kernel_name(mangled_name)}")
            self._kernels[mangled_name] = PtxKernel(
                function, self._parsed, self._variables, self._text
            )
        return self._kernels[mangled_name]

    def variable(self, name: str) -> np.ndarray:
        """The bytes of a `__device__` or `__constant__` variable."""
        return self._variables.data(name)
