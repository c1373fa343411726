"""What a kernel's PTX shows of its costs, with no launch."""

from typing import Final

from kernelgauge.engines.ptx.decode.steps import DecodedStep
from kernelgauge.engines.ptx.dry.plan import plan_of
from kernelgauge.engines.ptx.dry.roles import may_be_global, reads_memory
from kernelgauge.engines.ptx.faults import access_size
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.syntax import Symbol
from kernelgauge.model.findings import SourceLine

_MOVES: Final = ("mov", "ld", "st", "selp")
# These take their arguments, or give their results, in local memory that a real build may not have.
_CALLS_WITH_ARRAYS: Final = ("vprintf", "__nv_sincos", "__nv_fast_sincos")


class CodeFacts:
    def __init__(self, kernel: PtxKernel) -> None:
        self._program = kernel.program
        self._accesses = [step for step in self._program.steps if may_be_global(step)]
        self._statements = {
            id(step.statement): (step.statement, step.source)
            for step in self._program.steps
            if step.statement is not None
        }.values()

    def uses(self, mnemonic: str) -> bool:
        return any(mnemonic in statement.mnemonic for statement, _ in self._statements)

    def _calls(self, prefixes: tuple[str, ...]) -> bool:
        calls = (statement for statement, _ in self._statements if statement.opcode == "call")
        symbols = (item for call in calls for item in call.operands if isinstance(item, Symbol))
        return any(symbol.name.startswith(prefixes) for symbol in symbols)

    @property
    def calls_libdevice(self) -> bool:
        return self._calls(("__nv_",))

    @property
    def local_array_bytes(self) -> int:
        """Of a thread's arrays that the compiler could not keep in registers."""
        if self._calls(_CALLS_WITH_ARRAYS):
            return 0
        arrays = self._program.arrays
        return sum(array.size or 0 for array in arrays if array.name.startswith("__local_depot"))

    @property
    def float64_lines(self) -> list[SourceLine | None]:
        return [
            source
            for statement, source in self._statements
            if "f64" in statement.modifiers and statement.opcode not in _MOVES
        ]

    def _bits(self, handlers: tuple[str, ...]) -> list[int]:
        return [
            8 * access_size(step)
            for step in self._accesses
            if step.handler in handlers and step.statement and "global" in step.statement.modifiers
        ]

    @property
    def load_bits(self) -> list[int]:
        return self._bits(("machine.load", "machine.start_copy"))

    @property
    def store_bits(self) -> list[int]:
        return self._bits(("machine.store",))

    @property
    def looped_accesses(self) -> list[DecodedStep]:
        loops = plan_of(self._program).steps["loop"]
        return [step for step in self._accesses if loops[step.index]]

    @property
    def pipelines(self) -> list[tuple[int, int]]:
        """For each load in a loop: its line, and the tiles in flight, which `cp.async` raises."""
        loops = plan_of(self._program).steps["loop"]
        waits = [step for step in self._program.steps if step.handler == "machine.wait_for_groups"]
        spared = max((step.immediate for step in waits if loops[step.index]), default=0)
        return [
            (step.source.line, spared + 2 if step.handler == "machine.start_copy" else 1)
            for step in self.looped_accesses
            if step.source is not None and reads_memory(step)
        ]
