"""The builder's code for one tensor, with the range that its values evidently have."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from kernelgauge.tools.capture.draft import Draft, Extent, Made
from kernelgauge.tools.capture.extents import Extents
from kernelgauge.tools.capture.seen import SeenTensor

_EVIDENT: Final = 12  # So many normal values have the same sign only once in 2,000 draws.
_LOOSEST_BOUND: Final = 4  # A size is no bound if it is over this many times the largest index.
_COLLISIONS: Final = 3  # Indices are distinct on purpose if chance would have repeated so many.
_PADDED_SHARE: Final = 0.2
_PACKED: Final = 1 << 30  # integers that reach this, and are no indices, use all their bits
RULES: Final = {  # the code around a float32 tensor, and what was seen
    "unit": ("torch.nn.functional.normalize(", ", dim=-1)", "Every row had a norm of 1."),
    "sum": ("torch.softmax(", ", dim=-1)", "Every row had a sum of 1."),
    "symmetric": ("(lambda x: x + x.mT)(", ")", "It was symmetric."),
    "lower": ("torch.tril(", ")", "It was zero above the diagonal."),
    "upper": ("torch.triu(", ")", "It was zero below the diagonal."),
    "strictly lower": ("torch.tril(", ", -1)", "It was zero on and above the diagonal."),
    "strictly upper": ("torch.triu(", ", 1)", "It was zero on and below the diagonal."),
}

Column = Sequence[SeenTensor | None]  # in each call


def filled(column: Column) -> list[SeenTensor]:
    return [tensor for tensor in column if tensor and math.prod(tensor.shape)]


def _outward(value: float, up: bool) -> float:
    """Round up or down to one significant digit."""
    unit = 10.0 ** math.floor(math.log10(abs(value))) if value else 1.0
    return float(f"{(math.ceil if up else math.floor)(value / unit) * unit:.3g}")


def _float_range(argument: str, seen: Sequence[SeenTensor]) -> tuple[float, float] | None:
    low, high = min(tensor.low for tensor in seen), max(tensor.high for tensor in seen)
    if "log" in argument.lower().split("_") and high > 0:  # its exponential soon overflows
        return _outward(min(2 * low, -1), up=False), _outward(max(2 * high, 1), up=True)
    counts = [math.prod(tensor.shape) for tensor in seen]
    is_scale = max(counts) == 1
    # Ones and zeros are how weights and states start, and say nothing of their range.
    if (
        low < 0 < high
        or (not is_scale and (sum(counts) < _EVIDENT or low == high))
        or low == high == 0
    ):
        return None
    near, far = (low, high) if low >= 0 else (-high, -low)
    near = (
        _outward(near / 2, up=False) if near > far / 1000 and (is_scale or near > far / 50) else 0
    )
    far = 1 if far <= 1 and low >= 0 else _outward(2 * far, up=True)
    return (near, far) if low >= 0 else (-far, -near or 0)


def _is_transposed(tensor: SeenTensor) -> bool:
    return not tensor.is_contiguous and tensor.strides[-2:] == (1, tensor.shape[-2])


def float_tensor(
    draft: Draft, path: str, column: Column, shape: Sequence[Extent], dtype: str
) -> Made:
    """`dtype` is code, or empty for the case's."""
    seen, argument = [tensor for tensor in column if tensor], path.partition("[")[0]
    dims, after = list(map(str, shape)) or ["()"], ""
    grad = ["grad=True"] if any(tensor.grad for tensor in seen) else []
    if all(tensor.dtype.startswith("complex") for tensor in seen):
        parts = [*map(str, shape), "2", *grad, f"dtype={dtype}.to_real()"]
        return Made(path, parts, before="torch.view_as_complex(", after=")")
    if len(rules := {tensor.rule for tensor in seen}) == 1 and (rule := rules.pop()):
        before, after, remark = RULES[rule]
        draft.remark(argument, remark)
        parts = [*dims, *grad, "dtype=torch.float32"]
        if dtype != "torch.float32":
            after += f".to({dtype or 'make.dtype'})"
        return Made(path, parts, before=before, after=after)
    if len(shape) > 1 and all(map(_is_transposed, seen)):
        dims[-2], dims[-1], after = dims[-1], dims[-2], ".mT"
    options = [*grad, f"dtype={dtype}"] if dtype else grad
    if filled(column) and (bounds := _float_range(argument, filled(column))):
        options += [f"low={bounds[0]:g}", f"high={bounds[1]:g}"]
        low, high = (
            min(tensor.low for tensor in filled(column)),
            max(tensor.high for tensor in filled(column)),
        )
        span = f"only at {low:.3g}" if low == high else f"from {low:.3g} to {high:.3g}"
        draft.remark(argument, f"Seen {span}. Remove low and high if any value is allowed.")
    return Made(path, [*dims, *options], after=after)


def mask_tensor(
    draft: Draft, path: str, column: Column, shape: Sequence[Extent], dtype: str
) -> str | None:
    """The code for a padding mask, or for floats that were all 0 or 1. Otherwise None."""
    seen, argument = filled(column), path.partition("[")[0]
    mixed = sum(math.prod(tensor.shape) for tensor in seen if tensor.low < tensor.high)
    if mixed < _EVIDENT or any(tensor.grad or not tensor.is_binary for tensor in seen):
        return None
    if all(tensor.is_padded_mask for tensor in seen):
        draft.remark(argument, "Every row had ones, and then only zeros.")
        *rows, cols = map(str, shape)
        lengths = (
            f"make.integers({', '.join([*rows, '1'])}, low=1, high={shape[-1].as_factor()} + 1)"
        )
        mask = f"(torch.arange({cols}) < {lengths})"
        return mask if dtype == "torch.bool" else f"{mask}.to({dtype})"
    if not seen[0].is_float:
        return None
    draft.remark(argument, "It held only zeros and ones.")
    return f"make.integers({', '.join(map(str, shape))}, low=0, high=2).to({dtype})"


def _bound(extents: Extents, candidates: Sequence[Extent], column: Column) -> Extent | None:
    """The size that the values come nearest to in every call, and never pass."""
    best, best_share = None, 1 / _LOOSEST_BOUND
    for extent in candidates:
        sizes = extents.values_of(extent)
        pairs = [
            (tensor, size)
            for tensor, size in zip(column, sizes, strict=True)
            if tensor in filled([tensor])
        ]
        if all(tensor and size and tensor.high <= size for tensor, size in pairs):
            shares = [
                min(tensor.high + 1, size) / size for tensor, size in pairs if tensor and size
            ]
            reaches = any(tensor and tensor.high == size for tensor, size in pairs)  # as lengths do
            # On a tie, the simpler: one param before a product, and indices before lengths.
            share = sum(shares) / len(shares) - 0.01 * len(extent.names)
            if reaches:
                share -= 0.001
            if share > best_share:
                best, best_share = extent.plus(int(reaches)), share
    return best


def _are_grouped(seen: Sequence[SeenTensor]) -> bool:
    """Whether equal ids stand together on purpose, as tokens do that were sorted by expert."""
    with_repeats = (
        tensor for tensor in seen if tensor.low < tensor.high and not tensor.is_distinct
    )
    return all(tensor.is_sorted for tensor in seen) and any(
        math.prod(tensor.shape) >= _EVIDENT for tensor in with_repeats
    )


def _dtype_argument(dtype: str) -> str:
    return "" if dtype == "torch.int64" else f", dtype={dtype}"


def recorded_tensor(seen: SeenTensor, dtype: str) -> str:
    values = np.array(seen.integers).reshape(seen.shape).tolist()
    return f"torch.tensor({values}{_dtype_argument(dtype)})"


def integer_tensor(
    draft: Draft,
    path: str,
    column: Column,
    shape: Sequence[Extent],
    dtype: str,
    extents: Extents,
    bounds: Sequence[Extent],
) -> str:
    """The code for an integer tensor. `bounds` are the sizes that it may hold indices into.

    If the op writes to an input, indices that were never seen to repeat are generated distinct.
    """
    writes = bool(draft.mutates)
    seen, argument = filled(column), path.partition("[")[0]
    dims, typed = ", ".join(map(str, shape)) or "()", _dtype_argument(dtype)
    if dtype == "torch.bool" or not seen:
        return f"make.integers({dims}, low=0, high={2 if seen else 1}{typed})"
    paddings = {tensor.padding for tensor in seen} - {None}
    low, high = int(min(tensor.low for tensor in seen)), int(max(tensor.high for tensor in seen))
    is_data = low < 0 or len(paddings) > 1 or "int8" in dtype
    if is_data or (bound := _bound(extents, bounds, column)) is None:
        if high >= _PACKED:
            top = 1 << high.bit_length()
            return f"make.integers({dims}, low={-top if low < 0 else 0}, high={top}{typed})"
        if not is_data:
            draft.remark(argument, "Pinned to the range seen: the values seem to index no size.")
        low = min([low, *(padding for padding in paddings if padding)])
        return f"make.integers({dims}, low={low}, high={high + 1}{typed})"
    draft.bounds[path] = bound
    pairs = zip(column, extents.values_of(bound), strict=True)
    by_chance = sum(
        math.prod(tensor.shape) ** 2 / (2 * size) for tensor, size in pairs if tensor and size
    )
    is_distinct = all(tensor.is_distinct for tensor in seen)
    pads_with_zero = high and not paddings and all(tensor.is_distinct_but_zeros for tensor in seen)
    if writes and pads_with_zero and not is_distinct:
        is_distinct, paddings = True, {0}
    if is_distinct and (writes or by_chance > _COLLISIONS) and not bound.offset:
        count = " * ".join(extent.as_factor() for extent in shape) or "1"
        if count != str(bound):
            draft.conditions.append(f"{count} <= {bound}")
        padded = "".join(f", padding={padding}" for padding in paddings)
        indices = f"make.indices({count}, {bound}{padded}{typed})"
        return indices if len(shape) == 1 else f"{indices}.view({dims})"
    if low > 0 and "len" in argument.lower():  # a length may fill its size, though none did
        bound = replace(bound, offset=1)
    code = f"make.integers({dims}, low={min(low, bound.offset)}, high={bound}{typed})"
    code += "".join(
        f".masked_fill(torch.rand({dims}) < {_PADDED_SHARE}, {padding})" for padding in paddings
    )
    if len(shape) == 1 and _are_grouped(seen):
        code += ".sort().values"
    return code
