"""Runs chosen blocks of a launch through the native survey, and puts its faults into words."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_bool, c_double, c_uint32, c_void_p
from dataclasses import dataclass

import numpy as np

from kernelgauge.engines.core.memory import NOWHERE, Region, Storage
from kernelgauge.engines.core.records import Argument, LaunchOptions, Pointer, Resolver
from kernelgauge.engines.core.sampling import GridSample
from kernelgauge.engines.core.traffic import is_huge
from kernelgauge.engines.ptx import launcher, records
from kernelgauge.engines.ptx.dry.plan import plan_of
from kernelgauge.engines.ptx.dry.records import (
    EXECUTIONS,
    REGION_TRAFFIC,
    NativePlan,
    SurveyOutcome,
)
from kernelgauge.engines.ptx.faults import FaultWording
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.library import native_machine
from kernelgauge.engines.ptx.records import Problem, StorageLayout, copy_of_records
from kernelgauge.engines.ptx.shapes import LaunchShape, coordinates
from kernelgauge.engines.ptx.tensors import LaunchTensors
from kernelgauge.model import gpus
from kernelgauge.model.errors import KernelFault, NoMemory
from kernelgauge.model.findings import Kind

_AS_ADDRESS = 1  # a `Use`


@functools.cache
def _library() -> ctypes.CDLL:
    library = native_machine()
    library.ptx_create_survey.restype = c_void_p
    library.ptx_create_survey.argtypes = [c_void_p, POINTER(NativePlan)]
    library.ptx_survey_block.restype = library.ptx_destroy_survey.restype = None
    library.ptx_survey_block.argtypes = [c_void_p, c_uint32, c_double, c_bool, c_void_p]
    library.ptx_destroy_survey.argtypes = [c_void_p]
    return library


@dataclass(frozen=True, eq=False)
class SampledBlocks:
    """What the blocks of a sample did, scaled to the grid. `survey_plan.h` explains the arrays."""

    regions: list[Region]
    executions: np.ndarray
    events: np.ndarray
    traffic: np.ndarray
    touched: np.ndarray
    weighted_bytes: np.ndarray  # of each sampled block, with those that it stands for
    work: int  # of the costliest block
    int32_share: float
    is_estimated: bool


class _SurveyedTensors(LaunchTensors):
    def _layout_of(self, storage: Storage) -> StorageLayout:
        """The gaps between the elements of a view count as part of it: a map would take memory."""
        buffer, views = storage.buffer, storage.regions
        low = min(max(0, min(view.low for view in views)), buffer.nbytes)
        high = max(low, min(max(view.high for view in views), buffer.nbytes))
        data = None if buffer.data is None else buffer.data.ctypes.data
        return StorageLayout(buffer.address, data, buffer.nbytes, low, high)


class BlockSampler:
    def __init__(
        self, kernel: PtxKernel, shape: LaunchShape, args: Sequence[Argument], resolve: Resolver
    ) -> None:
        self._kernel, self._shape, self._args, self._resolve = kernel, shape, args, resolve

    def _stale_regions(self, tensors: LaunchTensors) -> np.ndarray:
        """The kernel's own stores are not made, so it cannot trust what it may have written."""
        count, writes = len(self._kernel.parameter_sizes), self._kernel.writes
        written = {
            arg.buffer.address
            for at, arg in enumerate(self._args)
            if isinstance(arg, Pointer) and (at in writes or (at >= count and self._hides(writes)))
        }
        addresses = [region.storage.buffer.address for region in tensors.memory.regions]
        return np.array([address in written for address in addresses], np.uint8)

    def _hides(self, writes: frozenset[int]) -> bool:
        """Whether a store may go through a pointer that is given as bytes."""
        return any(isinstance(self._args[at], bytes) for at in writes)

    @contextlib.contextmanager
    def _surveyor(self, tensors: LaunchTensors) -> Iterator[int]:
        plan, regions = plan_of(self._kernel.program), tensors.memory.regions
        stale = self._stale_regions(tensors)
        arrays = (plan.steps, plan.loops, plan.carried, plan.comparisons, stale)
        native = NativePlan(
            *(array.ctypes.data for array in arrays),
            loop_count=len(plan.loops),
            comparison_count=plan.comparison_count,
            region_count=len(stale),
            parameters_region=tensors.parameter_region.index,
            largest_bytes=max(region.high - region.low for region in regions),
            has_huge_tensor=any(map(is_huge, regions)),
        )
        options = LaunchOptions(audits=False, multiprocessors=max(gpus.MULTIPROCESSOR_COUNTS))
        with launcher.machine_for(self._kernel, self._shape, tensors, options) as (machine, _):
            surveyor = _library().ptx_create_survey(machine, native)
            if not surveyor:
                raise NoMemory(f"there is too little memory to survey {self._kernel.name}")
            try:
                yield surveyor
            finally:
                _library().ptx_destroy_survey(surveyor)

    def run(self, sample: GridSample, *, probes: bool = False) -> SampledBlocks:
        """With `probes`, the accesses of one warp in the middle of the grid are kept."""
        tensors = _SurveyedTensors(self._kernel, self._args, self._resolve, None)
        outcome, weighted_bytes, work = SurveyOutcome(), [], 0
        probed = sample.ids[(len(sample.ids) - 1) // 2] if probes else None
        with self._surveyor(tensors) as surveyor:
            for place, weight in zip(sample.ids.tolist(), sample.weights.tolist(), strict=True):
                answer = ctypes.byref(outcome)
                _library().ptx_survey_block(surveyor, place, weight, place == probed, answer)
                if outcome.fault.problem != Problem.NONE:
                    raise FaultWording(self._kernel, self._shape, tensors).error_of(outcome.fault)
                if outcome.overflow.is_found:
                    raise self._overflow(outcome, tensors.memory.regions)
                weighted_bytes.append(weight * outcome.block_bytes)
                work = max(work, outcome.block_work)
            steps = len(self._kernel.program.steps)
            return SampledBlocks(
                tensors.memory.regions,
                copy_of_records(outcome.executions, steps, EXECUTIONS),
                copy_of_records(outcome.events, steps, np.dtype(np.uint8)),
                copy_of_records(outcome.traffic, outcome.traffic_count, REGION_TRAFFIC),
                copy_of_records(outcome.touched, outcome.touched_count, records.TOUCHED_RUN),
                np.array(weighted_bytes),
                work,
                outcome.int32_share,
                bool(outcome.is_estimated),
            )

    def _overflow(self, outcome: SurveyOutcome, regions: list[Region]) -> KernelFault:
        found, steps = outcome.overflow, self._kernel.program.steps
        origin, user = steps[found.culprit].source, steps[found.user.instruction].source
        argument = regions[found.region].name if found.region != NOWHERE else ""
        use = "a branch"
        if found.use == _AS_ADDRESS:
            use = f"an address in {argument}" if argument else "an address"
        if user is not None and user != origin:
            use += f" at {user}"
        block = coordinates(found.user.block, self._shape.grid)
        message = (
            f"block {block} of {self._kernel.name} overflows 32 bits (with results such as "
            f"{found.example:,}), and the wrapped value reaches {use}. Convert to int64_t before "
            "this arithmetic"
        )
        return KernelFault(Kind.OVERFLOW, message, origin, block, argument, found.example)
