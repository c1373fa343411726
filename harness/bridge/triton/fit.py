"""Whether a launch compiles for its card and fits it. Only those that might not are compiled."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Final

from triton.runtime.errors import OutOfResources

from kernelgauge.bridge.triton.assembly import LaunchCompiler, Stage
from kernelgauge.bridge.triton.binding import Specialization
from kernelgauge.emulator.flow import Flow
from kernelgauge.emulator.numerics import dtype_of
from kernelgauge.model.gpus import TENSOR_MEMORY_COLUMNS, Gpu
from kernelgauge.ttir import Operation, Value

_PRODUCTS: Final = ("tt.dot", "tt.dot_scaled")
# The front end accepts these on every card, and the back end does not.
_CARD_SPECIFIC: Final = frozenset(
    {
        "tt.elementwise_inline_asm",
        "tt.dot_scaled",
        "tt.grid_dependency_wait",
        "tt.grid_dependency_launch_dependents",
    }
)
# These move a whole tensor between threads, whatever its rank.
_SHUFFLING: Final = frozenset({"tt.gather", "tt.histogram", "tt.cat"})
_SPLIT_IN_TWO: Final = (1, 3, 4)  # of Triton's InputPrecision: tf32x3, bf16x3 and bf16x6
_FIRST_CAPABILITY_WITH_TENSOR_MEMORY: Final = 100
_TENSOR_MEMORY_ROWS: Final = 128


def _bytes(value: Value) -> int:
    return 0 if value.type.pointee else value.type.size * dtype_of(value.type.element).itemsize


def _buffers(flow: Flow, stages: int, uses_descriptors: bool) -> Iterator[int]:
    """The bytes of each tile that may be kept in shared memory, for all of its stages."""
    asked = [
        op.attributes["tt.num_stages"] for op in flow.operations if "tt.num_stages" in op.attributes
    ]
    stages = max([stages, 1, *asked])
    products = [op for op in flow.operations if op.name in _PRODUCTS]
    multiplied = flow.upstream(value for op in products for value in op.operands[:2])
    direct = {_unmoved(value) for op in products for value in op.operands[:2]}
    for op in flow.accesses:
        tile = op.results[0] if op.results else op.operands[1]
        pipelined = (
            op in flow.repeated and op.name == "tt.load" and bool(asked or tile in multiplied)
        )
        if pipelined or uses_descriptors or tile in direct:
            yield _bytes(tile) * (stages if op in flow.repeated and op.name == "tt.load" else 1)
    for op in products:
        split = op.attributes.get("inputPrecision") in _SPLIT_IN_TWO
        for value in op.operands[:2]:
            made = _unmoved(value).op
            yield _bytes(value) * (2 if split else not (made and made.name == "tt.load"))


def _unmoved(value: Value) -> Value:
    return value.op.operands[0] if value.op and value.op.name == "tt.trans" else value


def _changes_layout(op: Operation) -> bool:
    return op.name in _SHUFFLING or any(len(one.type.shape) > 1 for one in op.results)


@lru_cache(1024)
def _doubt(flow: Flow, gpu: Gpu, stages: int, uses_descriptors: bool) -> Stage | None:
    """How far the kernel must be compiled to be sure of it."""
    ops = flow.operations
    if any(op.name in _CARD_SPECIFIC or op.attributes.get("tt.warp_specialize") for op in ops):
        return Stage.BINARY
    moved = (
        one
        for op in filter(_changes_layout, ops)
        for one in (*op.operands, *op.results)
        if op.name in _SHUFFLING
        or op.name.startswith(("tt.load", "tt.trans", "tt.dot", "tt.reshape"))
    )
    most = sum(_buffers(flow, stages, uses_descriptors)) + max(map(_bytes, moved), default=0)
    sums = sum(op.results[0].type.size for op in ops if op.name in _PRODUCTS)
    in_tensor_memory = gpu.capability >= _FIRST_CAPABILITY_WITH_TENSOR_MEMORY
    columns = 4 * sums // _TENSOR_MEMORY_ROWS * in_tensor_memory  # two stages, and an operand
    return Stage.MEMORY if most > gpu.shared_per_block or columns > TENSOR_MEMORY_COLUMNS else None


def _excess(output: dict[str, Any], gpu: Gpu) -> OutOfResources | None:
    if output["shared"] > gpu.shared_per_block:
        return OutOfResources(output["shared"], gpu.shared_per_block, "shared memory")
    if output["tensor_memory"] > TENSOR_MEMORY_COLUMNS:
        return OutOfResources(output["tensor_memory"], TENSOR_MEMORY_COLUMNS, "tensor memory")
    return None


def require_fit(specialization: Specialization, compiler: LaunchCompiler, gpu: Gpu) -> None:
    """Raises OutOfResources as Triton would, or KernelFault if the kernel does not compile.

    The launch itself is compiled only if its best aligned variant fails, since that one stands for
    all the sizes of a search.
    """
    flow, lowered = specialization.kernel.flow, specialization.lowered
    stage = _doubt(flow, gpu, specialization.options.num_stages, lowered.uses_descriptors)
    if stage is None:
        return
    output = compiler.output(stage, aligned=True)
    if ("error" in output or _excess(output, gpu)) and (
        error := _excess(compiler.require(stage), gpu)
    ):
        raise error
