"""Runs a sample of a grid's blocks, and scales what they do to the whole."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from kernelgauge.engines.core.memory import NOWHERE, Region
from kernelgauge.engines.core.records import Argument, Pointer, Reach, Resolver, Survey, Traffic
from kernelgauge.engines.core.sampling import GridSample
from kernelgauge.engines.core.traffic import ByteTotals, is_huge, traffic
from kernelgauge.engines.ptx.decode.steps import DecodedStep
from kernelgauge.engines.ptx.dry import flops
from kernelgauge.engines.ptx.dry.plan import plan_of
from kernelgauge.engines.ptx.dry.records import StepEvent
from kernelgauge.engines.ptx.dry.roles import reads_memory, writes_memory
from kernelgauge.engines.ptx.dry.sample import BlockSampler, SampledBlocks
from kernelgauge.engines.ptx.dry.truncation import CutSize, blaming_cut_sizes, cut_sizes
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.shapes import LaunchShape
from kernelgauge.model import gpus
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine

_CORNERS: Final = 4  # blocks along each axis: both ends and a pair between
_SAMPLE_WORK: Final = 1 << 17  # instructions of warps, in all sampled blocks together
_SAMPLE_LIMITS: Final = (16, 512)  # blocks
_WARP_SIZE: Final = 32
# These steps are the emulator's own, or are free on a card.
_FREE_OPCODES: Final = ("mov", "cvta")
_GUESSES: Final = StepEvent.WAS_GUESSED | StepEvent.LEFT_UNFINISHED | StepEvent.WAS_GIVEN_UP


def _steps_with(kernel: PtxKernel, blocks: SampledBlocks, events: StepEvent) -> list[DecodedStep]:
    return [kernel.program.steps[at] for at in np.flatnonzero(blocks.events & int(events))]


def _falls_short(cut: CutSize, kernel: PtxKernel, blocks: SampledBlocks) -> bool:
    """Whether the launch stops where it would if the parameter were that size, cut."""
    if _steps_with(kernel, blocks, _GUESSES):
        return False
    rows = blocks.traffic
    if cut.value == 0:  # Any flag may be zero.
        return not any(writes_memory(kernel.program.steps[at]) for at in rows["instruction"])
    [region, *_] = (region for region in blocks.regions if region.pointer is cut.tensor)
    views = [view.index for view in blocks.regions if view.storage is region.storage]
    rows = rows[np.isin(rows["region"], views)]
    reached = int(rows["high"].max(initial=0)) - region.low
    expected = (region.high - region.low) * max(cut.value, 0) / cut.size
    return not rows["follows_data"].any() and reached <= math.ceil(expected)


def _corners(
    kernel: PtxKernel, shape: LaunchShape, args: Sequence[Argument], resolve: Resolver
) -> tuple[BlockSampler, SampledBlocks]:
    """Raise the fault that the launch has at its grid's corners, if it has one."""
    sampler = BlockSampler(kernel, shape, args, resolve)
    with blaming_cut_sizes(kernel, args):
        shape.check(kernel, max(gpus.MULTIPROCESSOR_COUNTS))
        blocks = sampler.run(GridSample(shape.grid, _CORNERS))
    for cut in cut_sizes(kernel, args):
        if _falls_short(cut, kernel, blocks):
            raise cut.fault(kernel)
    return sampler, blocks


def _doubts(kernel: PtxKernel, blocks: SampledBlocks) -> Iterator[tuple[DecodedStep, str]]:
    """The places where an overflow may hide. Raises for one that data cannot avoid."""
    plan, steps = plan_of(kernel.program), kernel.program.steps
    for row in blocks.traffic[blocks.traffic["product_of_data"] != 0]:
        region, product = blocks.regions[row["region"]], steps[row["product_of_data"] - 1]
        if not is_huge(region):
            continue
        if product.handler == "machine.load":
            yield product, f"an offset into {region.name} comes through shared or local memory"
            continue
        if plan.has_only_narrow_terms(steps[row["instruction"]]):
            message = (
                f"{kernel.name} multiplies loaded data in 32 bits for an offset into "
                f"{region.name}, whose far end no int reaches. Convert to int64_t before this "
                "arithmetic"
            )
            raise KernelFault(Kind.OVERFLOW, message, product.source, None, region.name)
        yield product, f"an offset into {region.name} is a 32-bit product of data"
    if not any(map(is_huge, blocks.regions)):
        return
    for step in _steps_with(kernel, blocks, StepEvent.WAS_GIVEN_UP):
        yield step, "a loop here is too long to follow, and too irregular to skip"
    for step in _steps_with(kernel, blocks, StepEvent.LEFT_UNFINISHED):
        if plan.moves_addresses[plan.steps["leaves_loop"][step.index] - 1]:
            yield step, "the trips of the loop here depend on data"


def _unchecked(kernel: PtxKernel, blocks: SampledBlocks) -> tuple[str, ...]:
    sentences = (
        f"{step.source}: int32 overflow in {kernel.name} is not ruled out, since {reason}"
        for step, reason in _doubts(kernel, blocks)
    )
    return tuple(dict.fromkeys(sentences))


def reach(
    kernel: PtxKernel, shape: LaunchShape, args: Sequence[Argument], resolve: Resolver
) -> Reach:
    """A quick survey of the grid's corners. It raises as `survey` does."""
    if not shape.blocks:
        return Reach()
    _, blocks = _corners(kernel, shape, args, resolve)
    ways = {StepEvent.HAS_JUMPED: True, StepEvent.HAS_FALLEN_THROUGH: False}
    tests = [(step, blocks.events[step.index]) for step in plan_of(kernel.program).size_tests]
    extents = zip(shape.grid, gpus.CUDA_GRID.programs, strict=True)
    return Reach(
        blocks.int32_share,
        max(extent / limit for extent, limit in extents),
        frozenset((step.source, ways[events]) for step, events in tests if events in ways),
        _unchecked(kernel, blocks),
    )


def _traffic(kernel: PtxKernel, blocks: SampledBlocks, given: list[Region]) -> dict[str, Traffic]:
    """Bytes count as read again if the same warp has read them before."""
    steps, loads, stores = kernel.program.steps, ByteTotals(), ByteTotals()
    for totals, goes_this_way in ((loads, reads_memory), (stores, writes_memory)):
        instructions = [at for at in blocks.traffic["instruction"] if goes_this_way(steps[at])]
        for row in blocks.traffic[np.isin(blocks.traffic["instruction"], instructions)]:
            totals.requested[blocks.regions[row["region"]]] += float(row["bytes"])
        runs = blocks.touched[np.isin(blocks.touched["instruction"], instructions)]
        for index in np.unique(runs["storage"]):
            own = runs[runs["storage"] == index]
            spans = np.array([own["offset"], own["offset"] + own["length"]], np.int64)
            totals.spans[blocks.regions[index].storage, 0].append(spans)
    variables = [
        region
        for region in blocks.regions
        if region.index != NOWHERE and kernel.variables.holder(region.storage.buffer.address)
    ]
    return traffic(loads, stores, [*given, *variables])


def _by_statement(kernel: PtxKernel, blocks: SampledBlocks) -> list[DecodedStep]:
    """One step for each statement that ran. For a matrix product, it is one that multiplies."""
    chosen: list[DecodedStep] = []
    for at in np.flatnonzero(blocks.executions["threads"]):
        step = kernel.program.steps[at]
        if not chosen or chosen[-1].statement is not step.statement:
            chosen.append(step)
        elif flops.matrix_product(step):
            chosen[-1] = step
    return chosen


def _is_free(step: DecodedStep) -> bool:
    statement = step.statement
    return statement is None or statement.opcode in _FREE_OPCODES or "param" in statement.modifiers


def survey(
    kernel: PtxKernel, shape: LaunchShape, args: Sequence[Argument], resolve: Resolver
) -> Survey:
    """What a launch would move and compute. Buffers need no data, and none is written.

    Raises KernelFault for a grid that is too large, an overflow of 32 bits that matters, and an
    access out of bounds or misaligned that depends on no data.
    """
    if not shape.blocks:
        return Survey(0, {}, 0, 0, exact=True)
    sampler, corners = _corners(kernel, shape, args, resolve)
    least, most = _SAMPLE_LIMITS
    affordable = 1 << (_SAMPLE_WORK // max(corners.work, 1)).bit_length()
    sample = GridSample(shape.grid, min(max(affordable, least), most))
    blocks, steps = sampler.run(sample, probes=True), kernel.program.steps
    threads, warps = blocks.executions["threads"], blocks.executions["warps"]
    statements = _by_statement(kernel, blocks)
    products = {step: found for step in statements if (found := flops.matrix_product(step))}
    dot_flops = sum(threads[step.index] * share for step, (share, _) in products.items())
    other_flops = sum(threads[at] * flops.arithmetic(steps[at]) for at in np.flatnonzero(threads))
    executions: dict[SourceLine, float] = defaultdict(float)
    for step in statements:
        if step.source is not None:
            runs = float(threads[step.index]) / math.prod(shape.block)
            executions[step.source] = max(runs, executions[step.source])
    loaded: dict[SourceLine, float] = defaultdict(float)
    for row in blocks.traffic:
        if reads_memory(step := steps[row["instruction"]]) and step.source is not None:
            loaded[step.source] += float(row["bytes"])
    guessed = bool(_steps_with(kernel, blocks, _GUESSES))
    is_whole = len(sample.ids) == shape.blocks or not plan_of(kernel.program).blocks_differ
    unfinished = _steps_with(kernel, blocks, StepEvent.LEFT_UNFINISHED | StepEvent.WAS_GIVEN_UP)
    busiest = (blocks.weighted_bytes / sample.weights).max()
    given = blocks.regions[1 : 1 + sum(isinstance(arg, Pointer) for arg in args)]
    return Survey(
        shape.blocks,
        _traffic(kernel, blocks, given),
        round(dot_flops + other_flops),
        round(dot_flops),
        exact=is_whole and not (guessed or blocks.is_estimated),
        guessed=guessed,
        unchecked=_unchecked(kernel, blocks),
        error=1.0 if unfinished else sample.error_of(blocks.weighted_bytes),
        parallelism=float(blocks.weighted_bytes.sum() / busiest) if busiest else shape.blocks,
        dot_bits=min((bits for _, bits in products.values()), default=None),
        executions=dict(executions),
        loaded=dict(loaded),
        instructions=_WARP_SIZE * float(sum(warps[s.index] for s in statements if not _is_free(s))),
    )
