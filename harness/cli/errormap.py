"""Draw where the errors of a result lie."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.text import Text

if TYPE_CHECKING:
    import torch

_TEXT_CELLS = (32, 64)
_PLANE_CELLS = (16, 64)  # of the one plane that is printed below the axes
_PICTURE_CELLS = (512, 1024)
_MOST_PLANES = 12
_PLANES_IN_A_ROW = 4

# A cell gets the mark and the style of the first multiple of the allowance that it is within.
_CELLS = ((1.0, ".", "dim"), (10.0, "o", "yellow"), (math.inf, "X", "red"))
_NOT_FINITE = ("!", "bold magenta")
_SCALE = "error / allowance (magenta: not finite)"
LEGEND = ". within the allowance   o up to 10 times it   X beyond   ! NaN or infinity"


def _pooled(ratio: torch.Tensor, most: tuple[int, int]) -> list[list[float]]:
    """The largest value in each cell of a small grid, for a tensor of up to two dimensions."""
    import torch

    plane = torch.atleast_2d(ratio)
    cells = (min(most[0], plane.shape[0]), min(most[1], plane.shape[1]))
    return torch.nn.functional.adaptive_max_pool2d(plane[None], cells)[0].tolist()


def _along(ratio: torch.Tensor, dim: int) -> torch.Tensor:
    """The worst error at each index of one dimension."""
    return ratio.amax([other for other in range(ratio.dim()) if other != dim])


def _plane_dims(shape: Sequence[int]) -> list[int]:
    """The two longest dimensions, in their order."""
    return sorted(sorted(range(len(shape)), key=lambda dim: (shape[dim], dim))[-2:])


def _planes(ratio: torch.Tensor, most: int) -> list[tuple[str, torch.Tensor]]:
    """The planes with the worst errors, in the order of their indices, such as `[2, 0, :, :]`."""
    import numpy as np

    dims = _plane_dims(ratio.shape)
    worst = ratio.amax(dims)
    order = worst.flatten().argsort(descending=True, stable=True)[:most]
    planes = []
    for flat in sorted(order.tolist()):
        index: list[Any] = [int(at) for at in np.unravel_index(flat, worst.shape)]
        for dim in dims:
            index.insert(dim, slice(None))
        label = ", ".join(":" if isinstance(at, slice) else str(at) for at in index)
        planes.append((f"[{label}]", ratio[tuple(index)]))
    return planes


def _text_rows(ratio: torch.Tensor, most: tuple[int, int]) -> Iterator[Text]:
    def cell(value: float) -> tuple[str, str]:
        if not value < math.inf:
            return _NOT_FINITE
        return next((mark, style) for limit, mark, style in _CELLS if value <= limit)

    for row in _pooled(ratio, most):
        yield Text.assemble(*map(cell, row))


def text_map(ratio: torch.Tensor) -> list[Text]:
    """`ratio` is each element's error over its allowance."""
    if ratio.dim() <= 2:
        return list(_text_rows(ratio, _TEXT_CELLS))
    lines = []
    for dim, size in enumerate(ratio.shape):
        [strip] = _text_rows(_along(ratio, dim), _TEXT_CELLS)
        lines.append(Text(f"dim {dim}  ") + strip + Text(f"  (size {size})", "dim"))
    [(label, plane)] = _planes(ratio, 1)
    return [*lines, Text(f"the worst plane, {label}:"), *_text_rows(plane, _PLANE_CELLS)]


def _paint(axes: Any, ratio: torch.Tensor) -> Any:
    import numpy as np
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator

    rows, columns = (1, 1, *ratio.shape)[-2:]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return axes.imshow(
        np.array(_pooled(ratio, _PICTURE_CELLS)).clip(1e-2, None),
        cmap=colormaps["RdBu_r"].with_extremes(bad="magenta"),
        norm=LogNorm(1e-2, 1e2),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
    )


def _paint_by_axis(figure: Any, ratio: torch.Tensor) -> None:
    """A strip for each dimension, and below them the worst planes."""
    planes, (down, across) = _planes(ratio, _MOST_PLANES), _plane_dims(ratio.shape)
    columns = min(len(planes), _PLANES_IN_A_ROW)
    rows = math.ceil(len(planes) / columns)
    heights = (0.5 * ratio.dim() + 0.4, 1.8 * rows + 1.0)
    figure.set_size_inches(10, sum(heights) + 0.4)
    top, bottom = figure.subfigures(2, height_ratios=heights)
    top.suptitle("The worst error along each dimension", fontsize="medium")
    for dim, axes in enumerate(top.subplots(ratio.dim())):
        _paint(axes, _along(ratio, dim))
        axes.set_yticks([0], [f"dim {dim}"])
    count = ratio.numel() // planes[0][1].numel()
    which = "Each plane" if count == len(planes) else f"The worst {len(planes)} of {count:,} planes"
    bottom.suptitle(f"{which}, with dim {down} down and dim {across} across", fontsize="medium")
    for at, (label, plane) in enumerate(planes, 1):
        axes = bottom.add_subplot(rows, columns, at)
        axes.set_title(label, fontsize="medium")
        image = _paint(axes, plane)
    bottom.colorbar(image, ax=bottom.axes, extend="both", label=_SCALE)


def picture(ratio: torch.Tensor, title: str, suffix: str) -> bytes:
    """An image file's bytes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    if ratio.dim() > 2:
        _paint_by_axis(figure, ratio)
    else:
        axes = figure.subplots()
        axes.set(xlabel="column", ylabel="row")
        figure.colorbar(_paint(axes, ratio), extend="both", label=_SCALE)
    stream = io.BytesIO()
    figure.savefig(stream, format=suffix.lstrip("."), dpi=120)
    return stream.getvalue()
