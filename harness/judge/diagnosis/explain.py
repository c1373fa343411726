"""Put a failed comparison into words: where the errors lie, and how large they are."""

import math
from collections.abc import Collection
from typing import Final

import numpy as np
import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import distance, ulp
from kernelgauge.model.findings import Cause

MAP_SHAPE: Final = (32, 64)
_MOSTLY: Final = 0.6  # some elements of a wrong result are always right by luck
ErrorMap = tuple[tuple[float | None, ...], ...]


def _axis(dim: int, rank: int, plural: bool = False) -> str:
    if rank > 2:
        return f"{'indices' if plural else 'index'} (dim {dim})"
    return ("element" if rank == 1 else ("row", "column")[dim]) + "s" * plural


def _tail(first: int, length: int, blocks: Collection[int]) -> int | None:
    """The block size whose last, partial block holds every index from `first`, most tightly."""
    fits = [b for b in blocks if 1 < b < length and length % b and first >= length - length % b]
    return min(fits, key=lambda block: (length % block, -block), default=None)


def locate(wrong: torch.Tensor, blocks: Collection[int] = ()) -> str:
    """Where the true elements of `wrong` lie. `blocks` are the sizes seen in the launches."""
    at, rank = wrong.nonzero(), wrong.dim()
    if wrong.numel() == 1:
        return "in its only element"
    places = []
    for dim, length in enumerate(wrong.shape):
        hit = at[:, dim].unique()
        first, last, share = int(hit[0]), int(hit[-1]), len(hit) / length
        span = f"{_axis(dim, rank, True)} {first} to {last}"
        if first == last:
            span = f"{_axis(dim, rank)} {first}"
        if (block := _tail(first, length, blocks)) and len(hit) >= _MOSTLY * (length % block):
            places.append(f"the last partial block ({span}; blocks of {block})")
        elif first == last and length > 1:
            places.append(f"one {span.replace(f' {first}', '')} ({first})")
        elif share < 1 and len(hit) == last - first + 1 and len(hit) > 1 and len(at) > 3:
            places.append(span)
    flat = wrong.flatten().nonzero().flatten()
    block = _tail(int(flat[0]), wrong.numel(), blocks)
    if rank > 1 and block and len(flat) >= _MOSTLY * (wrong.numel() % block):
        if not any("partial" in place for place in places):
            return f"only in the last partial block of the flattened result (blocks of {block})"
    if places:
        return f"only in {' and '.join(places)}"
    return "everywhere" if len(at) >= _MOSTLY * wrong.numel() else "scattered"


def common_factor(actual: torch.Tensor, expected: torch.Tensor) -> float | None:
    factors = actual / expected
    middle = float(factors.median())
    is_common = float((factors - middle).abs().max()) < 0.02 * abs(middle - 1)
    return middle if is_common and len(factors) > 2 else None


def _pattern(actual: torch.Tensor, expected: torch.Tensor) -> str:
    """What the wrong values have in common, if anything."""
    if not expected.isfinite().any():
        return "The oracle is not finite there: if that is undefined, leave it out with `select`."
    if not actual.isfinite().any():
        return "They are NaN." if actual.isnan().all() else "They are not finite."
    if not actual.any():
        return "They are zero."
    if factor := common_factor(actual, expected):
        return f"They are {factor:.7g} times the expected values."
    return ""


def _count(n: float, decimals: int = 0) -> str:
    return f"{n:,.{decimals * (n < 100)}f}" if n < 1e9 else f"{n:.1e}"


def _ulps(comparison: Comparison, values: torch.Tensor) -> torch.Tensor:
    return values / ulp(comparison.expected, comparison.dtype)


def _shares(comparison: Comparison, values: torch.Tensor) -> torch.Tensor:
    return values / comparison.expected.abs()


def _is_of_exact_run(comparison: Comparison) -> bool:
    return comparison.needs_exact_run and comparison.cause is Cause.LOGIC


def summary(comparison: Comparison, blocks: Collection[int] = ()) -> str:
    wrong = comparison.wrong
    errors = _ulps(comparison, distance(comparison.actual, comparison.expected))[wrong]
    text = (
        f"{comparison.name}: {int(wrong.sum()):,} of {wrong.numel():,} elements wrong, "
        f"{locate(wrong, blocks)}."
    )
    if _is_of_exact_run(comparison):
        relative = _shares(comparison, distance(comparison.actual, comparison.expected))[wrong]
        text += (
            " That is in float64, with no rounding to hide it: "
            f"the median relative error is {float(relative.median()):.1e}."
        )
    elif math.isfinite(comparison.margin) and comparison.dtype.is_floating_point:
        text += (
            f" Median error {_count(float(errors.median()))} ulp; "
            f"the worst is {_count(comparison.margin, 1)} times its allowance."
        )
    pattern = _pattern(comparison.actual[wrong].double(), comparison.expected[wrong].double())
    return f"{text} {pattern}".strip()


def worst_elements(comparison: Comparison, count: int = 4) -> list[str]:
    """A small table, line by line."""
    ratio = comparison.ratio.flatten()
    order = ratio.topk(min(count, int((ratio > 1).sum()))).indices
    exact = _is_of_exact_run(comparison)
    measure, unit, show = (_shares, "rel", "{:.1e}".format) if exact else (_ulps, "ulp", _count)
    errors = measure(comparison, distance(comparison.actual, comparison.expected)).flatten()
    allowed = measure(comparison, comparison.allowed).flatten()
    rows = [("index", "actual", "expected", f"error ({unit})", f"allowed ({unit})")]
    for flat in order.tolist():
        # torch's own `unravel_index` would spend a second importing SymPy.
        index = [int(i) for i in np.unravel_index(flat, comparison.ratio.shape)]
        values = (comparison.actual.flatten()[flat], comparison.expected.flatten()[flat])
        shown = [f"{v.item():.8g}" if v.is_floating_point() else str(v.item()) for v in values]
        sizes = [show(float(n)) for n in (errors[flat], allowed[flat])]
        rows.append((str(index), shown[0], shown[1], sizes[0], sizes[1]))
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def error_map(comparison: Comparison, shape: tuple[int, int] = MAP_SHAPE) -> ErrorMap:
    """The largest error / allowance in each cell of a small grid. None stands for not finite."""
    ratio = comparison.ratio.cpu()
    grid = ratio.reshape(1, -1, ratio.shape[-1] if ratio.dim() else 1)
    cells = (min(shape[0], grid.shape[1]), min(shape[1], grid.shape[2]))
    pooled = torch.nn.functional.adaptive_max_pool2d(grid, cells)[0].tolist()
    return tuple(tuple(float(f"{v:.3g}") if v < math.inf else None for v in row) for row in pooled)
