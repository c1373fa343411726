"""What the names in one function stand for. Calls are inlined, so each call has a scope."""

from dataclasses import dataclass, field

from kernelgauge.engines.ptx.decode.steps import JumpTarget, WordSlot
from kernelgauge.engines.ptx.syntax import FunctionBody, PtxFunction, Variable
from kernelgauge.model.findings import SourceLine


@dataclass(frozen=True)
class KernelParameter:
    offset: int


@dataclass(frozen=True)
class InArray:
    address: int


Binding = WordSlot | KernelParameter | InArray
"""A call's scalar parameter is held in a register, and an aggregate in local memory."""


@dataclass(eq=False)
class FunctionScope:
    function: PtxFunction
    body: FunctionBody
    caller: "FunctionScope | None" = None
    call_frames: list[SourceLine] = field(default_factory=list)
    bindings: dict[str, Binding] = field(default_factory=dict)
    labels: dict[str, JumpTarget] = field(default_factory=dict)
    end: JumpTarget = field(default_factory=JumpTarget)

    def is_in_parameter_space(self, name: str) -> bool:
        if name in self.body.registers:
            return False
        own = (*self.function.parameters, *self.function.results)
        return not any(variable.name == name and variable.space == "reg" for variable in own)

    def depth_of(self, function: PtxFunction) -> int:
        """How many calls of the function are under way here."""
        outer = self.caller.depth_of(function) if self.caller else 0
        return outer + 1 if self.function is function else outer


def parameter_offsets(parameters: tuple[Variable, ...]) -> list[int]:
    """Where each parameter of a kernel starts, and last where they end."""
    offsets, end = [], 0
    for parameter in parameters:
        offsets.append(end + -end % max(parameter.alignment, 1))
        end = offsets[-1] + parameter.size
    return [*offsets, end]
