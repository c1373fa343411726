"""The geometry of the report's charts, in percent of the plot. The template draws them.

Shapes stretch with the page while text keeps its size, so one chart serves a phone and a desktop.
"""

import base64
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from kernelgauge.reports.render.words import short
from kernelgauge.reports.store.metrics import format_value, metric_of
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.verdicts.outcome import Row, version_changes
from kernelgauge.reports.verdicts.speed import Speed

# These bound the size of the page. A chart has every recent run, and a sample of the older ones.
MOST_POINTS = 240
RECENT_POINTS = 60
SPARK_POINTS = 40
MOST_MARKS = 12
# The least height of a chart, as a share of its values, so that noise looks like noise.
LEAST_SPAN = 0.12
LEAST_ONSET_WIDTH = 1.5  # in percent, so that one night of a year is still visible

Label = tuple[float, str]


@dataclass(frozen=True)
class TrendChart:
    dots: str  # SVG paths, in a box of 1000 by 1000
    line: str
    levels: str
    dense: bool
    y_labels: list[Label]
    first: str
    last: str
    onset: tuple[float, float] | None
    marks: list[Label]  # changes of driver, torch or Triton


@dataclass(frozen=True)
class RooflineChart:
    hardware: str
    roofs: list[tuple[str, float, str]]  # path, height, label
    dots: list[tuple[float, float, str]]
    x_labels: list[Label]
    y_labels: list[Label]


def trend_chart(row: Row) -> TrendChart | None:
    if row.trend is None or len(row.trend.values) < 2:
        return None
    runs, values = row.trend.runs, np.asarray(row.trend.values)
    step = _step_of(row)
    shown = np.arange(len(values))
    if len(values) > MOST_POINTS:
        first_recent = len(values) - RECENT_POINTS
        older = _sample(0, first_recent - 1, MOST_POINTS - RECENT_POINTS, including=step)
        shown = np.union1d(older, shown[first_recent:])
    low, high = _range(values[shown])

    def x(index: ArrayLike) -> np.ndarray:
        return 10 + 980 * np.asarray(index) / (len(values) - 1)

    def y(value: ArrayLike) -> np.ndarray:
        return 1000 * (high - np.asarray(value)) / (high - low)

    corners = [(index, value) for first, last, value in row.trend.levels for index in (first, last)]
    levels = np.array(corners).reshape(-1, 2)
    onset = None
    if step:
        left, right = (x(step) / 10).tolist()
        width = max(right - left, LEAST_ONSET_WIDTH)
        onset = (round((left + right - width) / 2, 2), round(width, 2))
    marks = []
    for index, (before, after) in enumerate(pairwise(runs)):
        if before.versions != after.versions and (changes := version_changes(before, after)):
            marks.append((round(float(x(index + 0.5)) / 10, 2), ", ".join(changes)))
    y_labels = [
        (round(float(y(tick)) / 10, 1), format_value(tick, row.series.metric))
        for tick in _ticks(low, high, row.series.metric)
    ]
    return TrendChart(
        dots=_path(x(shown), y(values[shown]), "h0M") + "h0",
        line=_path(x(shown), y(values[shown])) if row.exact else "",
        levels=_path(x(levels[:, 0]), y(levels[:, 1])) if corners else "",
        dense=len(shown) > RECENT_POINTS,
        y_labels=y_labels,
        first=_run_label(runs[0]),
        last=_run_label(runs[-1]),
        onset=onset,
        marks=marks[-MOST_MARKS:],
    )


def row_sparkline(row: Row, *, whole: bool = False) -> str:
    """The `whole` series, or its last runs and as many more as it takes to show the row's step."""
    if row.trend is None:
        return ""
    count = len(row.trend.values)
    first = 0 if whole else count - SPARK_POINTS
    step = _step_of(row)
    if step:
        # The old level gets a quarter of the width, if the history is long enough.
        first = min(first, step[0] - (count - step[0]) // 3)
    return sparkline(row.trend.values, max(first, 0), step)


def sparkline(series: Sequence[float], first: int = 0, step: tuple[int, ...] = ()) -> str:
    """A path in a box of 100 by 100, through a sample of the values from `first` on."""
    last = len(series) - 1
    if last <= first:
        return ""
    shown = _sample(first, last, SPARK_POINTS, including=step)
    values = np.asarray(series)[shown]
    low, high = _range(values)
    return _path(100 * (shown - first) / (last - first), 100 * (high - values) / (high - low))


def _step_of(row: Row) -> tuple[int, ...]:
    """The indices in its trend of the runs on either side of the row's change, if it has one."""
    if row.onset is None or row.trend is None:
        return ()
    times = [run.time for run in row.trend.runs]
    before = max(bisect_right(times, row.onset.after_time) - 1, 0)
    after = min(bisect_left(times, row.onset.by_time), len(times) - 1)
    return (before, after) if before < after else ()


def _sample(first: int, last: int, count: int, including: tuple[int, ...]) -> np.ndarray:
    """Evenly spaced indices from `first` to `last`, and those that must not be skipped."""
    even = np.linspace(first, last, count).round().astype(int)
    return np.union1d(even, np.array(including, dtype=int))


def rooflines(runs: Sequence[Run], speeds: Sequence[Speed]) -> list[RooflineChart]:
    """A chart for each card whose roof was measured."""
    charts = []
    for gpu, machine in {run.machine.gpu: run.machine for run in runs}.items():
        points = []
        for speed in speeds:
            gb_per_s, tflops = speed.timing.gb_per_s or 0, speed.timing.tflops or 0
            if speed.hardware == gpu and _positive(gb_per_s) and _positive(tflops):
                points.append((1000 * tflops / gb_per_s, tflops, speed.series.name))
        peaks = {dtype: peak for dtype, peak in machine.peak_tflops.items() if _positive(peak)}
        if points and peaks and machine.peak_gb_per_s and _positive(machine.peak_gb_per_s):
            charts.append(_roofline(gpu, machine.peak_gb_per_s / 1000, peaks, points))
    return charts


def error_map(cells: Sequence[Sequence[float | None]]) -> str:
    """A PNG as a data URL: grey within the allowance, yellow to dark red past it."""
    from matplotlib import colormaps, image

    grid = np.zeros((len(cells), max(1, *map(len, cells))))
    for index, row in enumerate(cells):
        grid[index, : len(row)] = np.array(row, dtype=float)
    finite = np.isfinite(grid)
    grid = np.where(finite, grid, 0)
    past = np.log(np.maximum(grid, 1)) / math.log(max(grid.max(), 10))
    colours = colormaps["YlOrRd"](0.35 + 0.65 * past)
    colours[grid <= 1] = colormaps["Greys"](0.1 + 0.25 * grid[grid <= 1])
    colours[~finite] = (0.42, 0.16, 0.66, 1)
    png = BytesIO()
    image.imsave(png, colours, format="png")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _roofline(
    gpu: str, bandwidth: float, peaks: dict[str, float], points: list[tuple[float, float, str]]
) -> RooflineChart:
    intensities = [point[0] for point in points] + [peak / bandwidth for peak in peaks.values()]
    left, right = _decades(min(intensities) / 1.5, max(intensities) * 3)
    lowest = min(bandwidth * 10.0**left, *(point[1] for point in points))
    bottom, top = _decades(lowest, 1.5 * max(*peaks.values(), *(point[1] for point in points)))

    def x(intensity: float) -> float:
        return round(100 * (math.log10(intensity) - left) / (right - left), 1)

    def y(tflops: float) -> float:
        return round(100 * (top - math.log10(tflops)) / (top - bottom), 1)

    roofs: list[tuple[str, float, str]] = []
    for dtype, peak in sorted(peaks.items(), key=lambda item: -item[1]):
        path = f"M0 {y(bandwidth * 10.0**left)} {x(peak / bandwidth)} {y(peak)}H100"
        if roofs and y(peak) - roofs[-1][1] < 5:  # the labels would overlap
            roofs[-1] = (roofs[-1][0] + path, roofs[-1][1], f"{dtype}, {roofs[-1][2]}")
        else:
            roofs.append((path, y(peak), f"{dtype}: {peak:,.0f}"))
    return RooflineChart(
        gpu,
        roofs,
        [(x(intensity), y(tflops), name) for intensity, tflops, name in points],
        [(x(10.0**power), f"{10.0**power:g}") for power in range(left, right + 1)],
        [(y(10.0**power), f"{10.0**power:g}") for power in range(bottom, top + 1)],
    )


def _positive(value: float) -> bool:
    return 1e-30 < value < 1e30


def _decades(low: float, high: float) -> tuple[int, int]:
    return math.floor(math.log10(low)), math.ceil(math.log10(high))


def _range(values: np.ndarray) -> tuple[float, float]:
    """The range of an axis, with a margin of a sixth of the values' span at each end."""
    low, high = float(values.min()), float(values.max())
    half = max(high - low, LEAST_SPAN * abs(high)) * 2 / 3 or 1.0
    return (low + high) / 2 - half, (low + high) / 2 + half


def _ticks(low: float, high: float, metric: str) -> np.ndarray:
    """Two to five values that are round in the unit they are shown in."""
    unit = 1.0
    if metric_of(metric).unit == "B":
        unit = 1024.0 ** max(0, int(math.log(abs(high) + 1, 1024)))
    rough = (high - low) / unit / 5
    decade = 10.0 ** math.floor(math.log10(rough))
    step = unit * next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough)
    return np.arange(math.ceil(max(low, min(0, high)) / step), math.floor(high / step) + 1) * step


def _path(xs: np.ndarray, ys: np.ndarray, joint: str = " ") -> str:
    points = zip(xs.round().astype(int).tolist(), ys.round().astype(int).tolist(), strict=True)
    return "M" + joint.join(f"{x} {y}" for x, y in points)


def _run_label(run: Run) -> str:
    return f"{run.time:%Y-%m-%d} {short(run.commit)}"
