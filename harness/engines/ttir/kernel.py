"""A kernel that is ready to launch, and the binding of a launch's arguments to it."""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Final

import numpy as np

from kernelgauge.engines.core import numerics
from kernelgauge.engines.core.addresses import Address, retype
from kernelgauge.engines.core.memory import Memory
from kernelgauge.engines.core.records import Argument, Grid, Pointer
from kernelgauge.engines.ttir import atomics, audits, control, intrinsics, transfers
from kernelgauge.engines.ttir.dtypes import FLOATS, dtype_of
from kernelgauge.engines.ttir.flow import ANY_MEMORY, ATOMICS, WRITES, Flow, lines_of
from kernelgauge.engines.ttir.ir import Module, Type
from kernelgauge.engines.ttir.observed import ObservingPlanner
from kernelgauge.engines.ttir.ops.tensor_cores import TensorCores
from kernelgauge.engines.ttir.planner import EffectBuilder, Plan, Planner
from kernelgauge.engines.ttir.threads.pairs import Pairs
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine
from kernelgauge.model.gpus import CUDA_GRID, GridLimits

EFFECTS: Final[dict[str, EffectBuilder]] = (
    atomics.EFFECTS | audits.EFFECTS | control.EFFECTS | intrinsics.EFFECTS | transfers.EFFECTS
)
_INT32_REACH: Final = 2**31


class Kernel:
    def __init__(
        self, module: Module, cores: TensorCores | None = None, grid_limits: GridLimits = CUDA_GRID
    ) -> None:
        """With no `cores`, matrix products are summed as well as their type allows."""
        self.flow = flow = Flow(module)
        self.grid_limits = grid_limits
        self.dots = [op for op in flow.operations if op.name == "tt.dot"]
        modelled = [op for op in self.dots if cores and cores.computes(op)]
        for op in modelled:
            assert cores is not None
            cores.take_over(op)
        self.modelled_dots = lines_of(modelled)
        self.atomics = lines_of(op for op in flow.accesses if op.name in ATOMICS)
        self.name: str = flow.name
        self.lines: frozenset[SourceLine] = lines_of(flow.operations)
        self.call_lines = frozenset(line for op in flow.operations for line in op.callers)
        self._written = flow.pointed_to(op for op in flow.accesses if op.name in WRITES)
        self._signalled = flow.pointed_to(flow.signals)
        self.writes = self._written - {ANY_MEMORY}
        """The parameters that a store or an atomic may go through, by position."""

        self._plans: dict[bool, Plan] = {}

    @cached_property
    def data_lines(self) -> frozenset[SourceLine]:
        """The lines that compute floats or touch memory, as opposed to indices and addresses."""
        computing = [
            op
            for op in self.flow.operations
            if any(r.type.element in FLOATS and not r.type.pointee for r in op.results)
        ]
        return lines_of([*computing, *self.flow.accesses])

    @cached_property
    def makes_pointers(self) -> bool:
        return any(op.name == "tt.int_to_ptr" for op in self.flow.operations)

    @cached_property
    def outline(self) -> tuple[object, ...]:
        """The kernel without its constants and tile sizes, which may follow a size."""
        return tuple(
            (op.name, op.source, *(value.type.element for value in op.results))
            for op in self.flow.operations
            if op.name != "arith.constant"
        )

    @cached_property
    def pairs(self) -> Pairs:
        return Pairs(self.flow)

    def copy_of_module(self) -> Module:
        """The kernel's IR, for the caller to rewrite."""
        return self.flow.module.copy()

    def plan(self, memory: Memory) -> Plan:
        """The plan for a launch on `memory`, which splits int32 sums if all tensors are small.

        A split sum cannot wrap. That hides nothing in a small tensor, where an int32 offset that
        would wrap is out of bounds either way.
        """
        small = all(region.high <= _INT32_REACH for region in memory.regions)
        if small not in self._plans:
            self._plans[small] = Planner(
                self.flow, EFFECTS, splits_int32=small, audits_of=audits.audits_of
            ).plan()
        return self._plans[small]

    def observed_plan(self) -> Plan:
        """A slower plan, which serves `LaunchOptions.observer`."""
        return ObservingPlanner(self.flow, EFFECTS).plan()

    def check_grid(self, grid: Sequence[int]) -> Grid:
        """The grid in three dimensions. Raises KernelFault if the card would refuse it."""
        limits = self.grid_limits
        x, y, z = (*map(operator.index, grid), 1, 1)[:3]
        for axis, extent, limit in zip("xyz", (x, y, z), limits.programs, strict=True):
            if not 0 <= extent <= limit and 0 not in (x, y, z):
                message = (
                    f"{self.name} is launched on the grid {(x, y, z)}, but {limits.platform} "
                    f"allows from 0 to {limit:,} programs along {axis}"
                )
                raise KernelFault(Kind.GRID_LIMIT, message, self.flow.entry.source)
        return x, y, z

    def bind(self, args: Sequence[Argument], memory: Memory, shared: bool) -> list[Any]:
        """The parameters' values. `shared` says that there are several programs, which can race."""
        parameters = self.flow.parameters
        if len(args) != len(parameters):
            raise ValueError(f"{self.name} takes {len(parameters)} arguments, not {len(args)}")
        memory.stray_writes = shared and ANY_MEMORY in self._written
        memory.stray_signals = ANY_MEMORY in self._signalled
        values: list[Any] = [None] * len(args)
        for at, arg in enumerate(args):
            if isinstance(arg, Pointer):
                region = memory.add(arg)
                region.storage.written |= shared and at in self._written
                region.storage.parameters |= {at}
                region.storage.signals |= at in self._signalled
                size = dtype_of(parameters[at].type.pointee).itemsize
                unit = 1 if arg.offset % size else size
                values[at] = retype(
                    Address(region.index, np.array([arg.offset // unit]), unit), size
                )
        for at, arg in enumerate(args):
            if not isinstance(arg, Pointer):
                assert not isinstance(arg, bytes)  # Only PTX has parameters of raw bytes.
                values[at] = _scalar(0 if arg is None else arg, parameters[at].type, memory)
        return values


def _scalar(arg: float, type_: Type, memory: Memory) -> np.ndarray | Address:
    dtype = dtype_of(type_.pointee or type_.element)
    if type_.pointee:
        return memory.pointers_at(numerics.integer(int(arg), numerics.SIGNED[8]), dtype.itemsize)
    if type_.element in FLOATS:
        return numerics.round_to(np.array([arg], numerics.F64), dtype)
    return numerics.integer(int(arg), dtype)
