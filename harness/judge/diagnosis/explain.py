"""Put a failed comparison into words: where the errors lie, and how large they are."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch

from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.numerics import distance, ulp
from kernelgauge.model.findings import Cause

_MAP_SHAPE: Final = (32, 64)
_MOSTLY: Final = 0.6  # some elements of a wrong result are always right by luck
_FEW: Final = 3  # So few wrong elements may lie side by side by chance.
ErrorMap = tuple[tuple[float | None, ...], ...]


def _tail(first: int, length: int, blocks: Collection[int]) -> int | None:
    """The block size whose last, partial block holds every index from `first`, most tightly."""
    fits = [b for b in blocks if 1 < b < length and length % b and first >= length - length % b]
    return min(fits, key=lambda block: (length % block, -block), default=None)


@dataclass(frozen=True)
class _Span:
    """The indices of one dimension that hold all the wrong elements."""

    dim: int
    first: int
    last: int
    block: int | None = None  # They fill most of the last, partial block of this size.

    @property
    def as_index(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}:{self.last + 1}"

    def in_words(self, rank: int) -> str:
        """For a vector or a matrix."""
        noun = "element" if rank == 1 else ("row", "column")[self.dim]
        if self.first == self.last:
            words = f"{noun} {self.first}"
        else:
            words = f"{noun}s {self.first} to {self.last}"
        return f"the last partial block ({words}; blocks of {self.block})" if self.block else words


def _spans(wrong: torch.Tensor, blocks: Collection[int]) -> list[_Span]:
    """One for each dimension along which the wrong elements are confined."""
    indices, spans = wrong.nonzero(), []
    for dim, length in enumerate(wrong.shape):
        hit = indices[:, dim].unique()
        first, last = int(hit[0]), int(hit[-1])
        block = _tail(first, length, blocks)
        is_unbroken = len(hit) == last - first + 1
        if block and len(hit) >= _MOSTLY * (length % block):
            spans.append(_Span(dim, first, last, block))
        elif len(hit) < length and is_unbroken and (first == last or len(indices) > _FEW):
            spans.append(_Span(dim, first, last))
    return spans


def _as_index(spans: Sequence[_Span], rank: int) -> str:
    """Such as `[31, 2, :]`."""
    parts, blocks = [":"] * rank, []
    for span in spans:
        parts[span.dim] = span.as_index
        if span.block:
            blocks.append(f"the last partial block of dim {span.dim} (blocks of {span.block})")
    index = f"[{', '.join(parts)}]"
    return f"{index}, {' and '.join(blocks)}" if blocks else index


def locate(wrong: torch.Tensor, blocks: Collection[int] = ()) -> str:
    """Where the true elements of `wrong` lie. `blocks` are the sizes seen in the launches."""
    if wrong.numel() == 1:
        return "in its only element"
    rank, spans = wrong.dim(), _spans(wrong, blocks)
    flat = wrong.flatten().nonzero().flatten()
    block = _tail(int(flat[0]), wrong.numel(), blocks)
    if rank > 1 and block and len(flat) >= _MOSTLY * (wrong.numel() % block):
        if not any(span.block for span in spans):
            return f"only in the last partial block of the flattened result (blocks of {block})"
    if not spans:
        return "everywhere" if len(flat) >= _MOSTLY * wrong.numel() else "scattered"
    if rank > 2:
        return f"only in {_as_index(spans, rank)}"
    return f"only in {' and '.join(span.in_words(rank) for span in spans)}"


def common_factor(actual: torch.Tensor, expected: torch.Tensor) -> float | None:
    """The factor by which all of `actual` is off, if there is one."""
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
    """A large number has no decimals, and a huge one has an exponent."""
    if n < 100:
        return f"{n:.{decimals}f}"
    return f"{n:,.0f}" if n < 1e9 else f"{n:.1e}"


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


def error_map(comparison: Comparison) -> ErrorMap:
    """The largest error / allowance in each cell of a small grid. None stands for not finite."""
    ratio = comparison.ratio.cpu()
    grid = ratio.reshape(1, -1, ratio.shape[-1] if ratio.dim() else 1)
    cells = (min(_MAP_SHAPE[0], grid.shape[1]), min(_MAP_SHAPE[1], grid.shape[2]))
    pooled = torch.nn.functional.adaptive_max_pool2d(grid, cells)[0].tolist()
    return tuple(tuple(float(f"{v:.3g}") if v < math.inf else None for v in row) for row in pooled)
