"""The builder's code for one tensor, with the range that its values evidently have."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from kernelgauge.tools.capture.draft import Draft, Extent, Made
from kernelgauge.tools.capture.extents import Extents
from kernelgauge.tools.capture.seen import SeenTensor

_EVIDENT: Final = 12  # values of one sign: normal ones would be so once in 2,000
_LOOSEST_BOUND: Final = 4  # times the largest index, for a size to be taken for its bound
_COLLISIONS: Final = 3  # that chance would have made, for indices to be taken for distinct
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
    return [one for one in column if one and math.prod(one.shape)]


def _outward(value: float, up: bool) -> float:
    """To one digit."""
    unit = 10.0 ** math.floor(math.log10(abs(value))) if value else 1.0
    return float(f"{(math.ceil if up else math.floor)(value / unit) * unit:.3g}")


def _float_range(argument: str, seen: Sequence[SeenTensor]) -> tuple[float, float] | None:
    low, high = min(one.low for one in seen), max(one.high for one in seen)
    if "log" in argument.lower().split("_") and high > 0:  # its exponential soon overflows
        return _outward(min(2 * low, -1), up=False), _outward(max(2 * high, 1), up=True)
    counts = [math.prod(one.shape) for one in seen]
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


def float_tensor(
    draft: Draft, path: str, column: Column, shape: Sequence[Extent], dtype: str
) -> Made:
    """`dtype` is code, or empty for the case's."""
    seen, argument = [one for one in column if one], path.partition("[")[0]
    dims, after = list(map(str, shape)) or ["()"], ""
    if all(one.dtype.startswith("complex") for one in seen):
        parts = [*map(str, shape), "2", *["grad=True"] * any(one.grad for one in seen)]
        parts.append(f"dtype={dtype}.to_real()")
        return Made(path, parts, before="torch.view_as_complex(", after=")")
    if len(rules := {one.rule for one in seen}) == 1 and (rule := rules.pop()):
        before, after, said = RULES[rule]
        draft.remark(argument, said)
        parts = [*dims, *["grad=True"] * any(one.grad for one in seen), "dtype=torch.float32"]
        after += f".to({dtype or 'make.dtype'})" * (dtype != "torch.float32")
        return Made(path, parts, before=before, after=after)
    strided = [one for one in seen if not one.is_contiguous]
    if (
        strided == seen
        and all(one.strides[-2:] == (1, one.shape[-2]) for one in seen if shape[1:])
        and shape[1:]
    ):
        dims[-2:], after = dims[:-3:-1], ".mT"
    options = ["grad=True"] * any(one.grad for one in seen) + [f"dtype={dtype}"] * bool(dtype)
    if filled(column) and (bounds := _float_range(argument, filled(column))):
        options += [f"low={bounds[0]:g}", f"high={bounds[1]:g}"]
        low, high = min(one.low for one in filled(column)), max(one.high for one in filled(column))
        span = f"only at {low:.3g}" if low == high else f"from {low:.3g} to {high:.3g}"
        draft.remark(argument, f"Seen {span}. Take out low and high if any value may come.")
    return Made(path, [*dims, *options], after=after)


def mask_tensor(
    draft: Draft, path: str, column: Column, shape: Sequence[Extent], dtype: str
) -> str | None:
    """For a mask of padding, or floats that were all zeros and ones. None for anything else."""
    seen, argument = filled(column), path.partition("[")[0]
    mixed = sum(math.prod(one.shape) for one in seen if one.low < one.high)
    if mixed < _EVIDENT or any(one.grad or not one.is_binary for one in seen):
        return None
    if all(one.is_padded_mask for one in seen):
        draft.remark(argument, "Every row had ones, and then only zeros.")
        *rows, cols = map(str, shape)
        lengths = (
            f"make.integers({', '.join([*rows, '1'])}, low=1, high={shape[-1].as_factor()} + 1)"
        )
        return f"(torch.arange({cols}) < {lengths})" + f".to({dtype})" * (dtype != "torch.bool")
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
            (one, size) for one, size in zip(column, sizes, strict=True) if one in filled([one])
        ]
        if all(one and size and one.high <= size for one, size in pairs):
            shares = [(one.high + (one.high < size)) / size for one, size in pairs if one and size]
            reaches = any(one and one.high == size for one, size in pairs)  # as lengths do
            # On a tie, the simpler: one param before a product, and indices before lengths.
            share = sum(shares) / len(shares) - 0.01 * len(extent.names) - 0.001 * reaches
            if share > best_share:
                best, best_share = extent.plus(int(reaches)), share
    return best


def _are_grouped(seen: Sequence[SeenTensor]) -> bool:
    """Whether equal ids stand together on purpose, as tokens do that were sorted by expert."""
    telling = (one for one in seen if one.low < one.high and not one.is_distinct)
    return all(one.is_sorted for one in seen) and any(
        math.prod(one.shape) >= _EVIDENT for one in telling
    )


def recorded_tensor(seen: SeenTensor, dtype: str) -> str:
    values = np.array(seen.integers).reshape(seen.shape).tolist()
    return f"torch.tensor({values}" + f", dtype={dtype}" * (dtype != "torch.int64") + ")"


def integer_tensor(
    draft: Draft,
    path: str,
    column: Column,
    shape: Sequence[Extent],
    dtype: str,
    extents: Extents,
    bounds: Sequence[Extent],
) -> str:
    """If the op writes to an input, indices that were never seen to repeat must not.

    `bounds` are the sizes that the values may be indices into.
    """
    writes = bool(draft.mutates)
    seen, argument = filled(column), path.partition("[")[0]
    dims, typed = ", ".join(map(str, shape)) or "()", f", dtype={dtype}" * (dtype != "torch.int64")
    if dtype == "torch.bool" or not seen:
        return f"make.integers({dims}, low=0, high={2 if seen else 1}{typed})"
    paddings = {one.padding for one in seen} - {None}
    low, high = int(min(one.low for one in seen)), int(max(one.high for one in seen))
    is_data = low < 0 or len(paddings) > 1 or "int8" in dtype
    if is_data or (bound := _bound(extents, bounds, column)) is None:
        if high >= _PACKED:
            top = 1 << high.bit_length()
            return f"make.integers({dims}, low={-top * (low < 0)}, high={top}{typed})"
        if not is_data:
            draft.remark(argument, "Pinned to the values seen: no size is evidently their bound.")
        low = min([low, *(one for one in paddings if one)])
        return f"make.integers({dims}, low={low}, high={high + 1}{typed})"
    draft.bounds[path] = bound
    pairs = zip(column, extents.values_of(bound), strict=True)
    by_chance = sum(math.prod(one.shape) ** 2 / (2 * size) for one, size in pairs if one and size)
    is_distinct = all(one.is_distinct for one in seen)
    pads_with_zero = high and not paddings and all(one.is_distinct_but_zeros for one in seen)
    if writes and pads_with_zero and not is_distinct:
        is_distinct, paddings = True, {0}
    if is_distinct and (writes or by_chance > _COLLISIONS) and not bound.offset:
        count = " * ".join(one.as_factor() for one in shape) or "1"
        draft.conditions += [f"{count} <= {bound}"] * (count != str(bound))
        padded = "".join(f", padding={one}" for one in paddings)
        return f"make.indices({count}, {bound}{padded}{typed})" + f".view({dims})" * (
            len(shape) != 1
        )
    if low > 0 and "len" in argument.lower():  # a length may fill its size, though none did
        bound = replace(bound, offset=1)
    code = f"make.integers({dims}, low={min(low, bound.offset)}, high={bound}{typed})"
    code += "".join(
        f".masked_fill(torch.rand({dims}) < {_PADDED_SHARE}, {one})" for one in paddings
    )
    return code + ".sort().values" * (len(shape) == 1 and _are_grouped(seen))
