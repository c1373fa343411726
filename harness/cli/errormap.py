"""Draw where the errors of a result lie."""

import io
import math
from collections.abc import Iterator, Sequence

from rich.text import Text

Grid = Sequence[Sequence[float | None]]

# A cell gets the mark and the style of the first multiple of the allowance that it is within.
_CELLS = ((1.0, ".", "dim"), (10.0, "o", "yellow"), (math.inf, "X", "red"))
_NOT_FINITE = ("!", "bold magenta")
LEGEND = ". within the allowance   o up to 10 times it   X beyond   ! NaN or infinity"


def text_rows(grid: Grid) -> Iterator[Text]:
    def cell(ratio: float | None) -> tuple[str, str]:
        if ratio is None:
            return _NOT_FINITE
        return next((mark, style) for most, mark, style in _CELLS if ratio <= most)

    for row in grid:
        yield Text.assemble(*map(cell, row))


def picture(grid: Grid, shape: Sequence[int], title: str, suffix: str) -> bytes:
    """An image file's bytes. `shape` is the result's, whose leading dimensions make the rows."""
    import numpy as np
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    ratios = np.array(grid, dtype=float).clip(1e-2, None)  # None becomes NaN
    rows, cols = math.prod(shape[:-1]), shape[-1] if shape else 1
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        ratios,
        cmap=colormaps["RdBu_r"].with_extremes(bad="magenta"),
        norm=LogNorm(1e-2, 1e2),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, cols - 0.5, rows - 0.5, -0.5),
    )
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="column", ylabel="row")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, extend="both", label="error / allowance (magenta: not finite)")
    stream = io.BytesIO()
    figure.savefig(stream, format=suffix.lstrip("."), dpi=120)
    return stream.getvalue()
