"""Whether a launch compiles for its card and fits it. Only those that might not are compiled."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from triton.runtime.errors import OutOfResources

from kernelgauge.bridge.triton.assembly import LaunchCompiler, Stage
from kernelgauge.bridge.triton.binding import Specialization
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.flow import Flow
from kernelgauge.engines.ttir.ir import Operation, Value
from kernelgauge.model.gpus import TENSOR_MEMORY_COLUMNS, Gpu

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
_NVIDIA_SYMBOLS: Final = ("__nv_",)
_AMD_SYMBOLS: Final = ("__ocml_", "__ockl_", "__triton_hip_")
# These move a whole tensor between threads, whatever its rank.
_SHUFFLING: Final = frozenset({"tt.gather", "tt.histogram", "tt.cat"})
_LAYING_OUT: Final = frozenset(
    {"tt.load", "tt.store", "tt.atomic_rmw", "tt.trans", "tt.reshape", *_PRODUCTS}
)
_SPLIT_IN_TWO: Final = (1, 3, 4)  # of Triton's InputPrecision: tf32x3, bf16x3 and bf16x6
_FIRST_CAPABILITY_WITH_TENSOR_MEMORY: Final = 100
_TENSOR_MEMORY_ROWS: Final = 128


def _bytes(value: Value) -> int:
    return 0 if value.type.pointee else value.type.size * dtype_of(value.type.element).itemsize


def _unmoved(value: Value) -> Value:
    return value.op.operands[0] if value.op and value.op.name == "tt.trans" else value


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
        repeats = op in flow.repeated and op.name == "tt.load"
        if (repeats and (asked or tile in multiplied)) or uses_descriptors or tile in direct:
            yield _bytes(tile) * (stages if repeats else 1)
    for op in products:
        split = op.attributes.get("inputPrecision") in _SPLIT_IN_TWO
        for value in op.operands[:2]:
            made = _unmoved(value).op
            if split:
                yield 2 * _bytes(value)
            elif not (made and made.name == "tt.load"):  # A loaded tile was counted above.
                yield _bytes(value)


def _scratch(ops: Iterable[Operation]) -> int:
    """The largest tensor that may pass through shared memory, on its way to another layout."""
    largest = 0
    for op in ops:
        for value in (*op.operands, *op.results):
            is_matrix = len(value.type.shape) > 1
            if op.name in _SHUFFLING or (op.name in _LAYING_OUT and is_matrix):
                largest = max(largest, _bytes(value))
    return largest


def most_shared_memory(flow: Flow, stages: int, uses_descriptors: bool) -> int:
    """An upper bound in bytes. With one product in a loop, its buffers are freed after the loop."""
    buffers = sum(_buffers(flow, stages, uses_descriptors))
    products = [op for op in flow.operations if op.name in _PRODUCTS]
    if len(products) != 1 or products[0] not in flow.repeated:
        return buffers + _scratch(flow.operations)
    return max(buffers + _scratch(flow.repeated - {products[0]}), _scratch(flow.operations))


def _is_card_specific(op: Operation, gpu: Gpu) -> bool:
    """Whether the card's back end may refuse an operation that the front end has accepted."""
    if op.name in _CARD_SPECIFIC or "tt.warp_specialize" in op.attributes:
        return True
    if op.attributes.get("symbol", "").startswith(_NVIDIA_SYMBOLS if gpu.is_amd else _AMD_SYMBOLS):
        return True
    # AMD's front end takes every fp8 type, and its back end has only some of their conversions.
    values = (*op.operands, *op.results)
    return gpu.is_amd and any(value.type.element.startswith("f8") for value in values)


def _stage_to_compile(specialization: Specialization, gpu: Gpu) -> Stage | None:
    """How far the kernel must be compiled to know that it fits. None if it surely does."""
    flow, stages = specialization.kernel.flow, specialization.options.num_stages
    ops = flow.operations
    if any(_is_card_specific(op, gpu) for op in ops):
        return Stage.BINARY
    most = most_shared_memory(flow, stages, specialization.lowered.uses_descriptors)
    sums = sum(op.results[0].type.size for op in ops if op.name in _PRODUCTS)
    columns = 0
    if gpu.capability >= _FIRST_CAPABILITY_WITH_TENSOR_MEMORY:
        columns = 4 * sums // _TENSOR_MEMORY_ROWS  # two stages, and an operand
    # A tile of just the card's size, as 64 KiB often is, leaves no room for a reduction's scratch.
    return Stage.MEMORY if most >= gpu.shared_per_block or columns > TENSOR_MEMORY_COLUMNS else None


def excess(output: dict[str, Any], gpu: Gpu) -> OutOfResources | None:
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
    if gpu in specialization.fits:
        return
    stage = _stage_to_compile(specialization, gpu)
    if stage is not None:
        aligned = compiler.output(stage, aligned=True)
        if "error" in aligned or excess(aligned, gpu):
            if error := excess(compiler.require(stage), gpu):
                raise error
            return
    specialization.fits.add(gpu)
