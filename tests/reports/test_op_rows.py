"""What the page shows in an op's row, and in the row once it is open."""

import re
from dataclasses import replace

import numpy as np
import pytest
from run_files import cost, night_run, timing

from kernelgauge.reports.render import charts, pages, terminal
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import CheckRecord, FindingRecord, LimitRecord, Note
from kernelgauge.reports.store.series import Series
from kernelgauge.reports.verdicts.assess import assess_folder
from kernelgauge.reports.verdicts.outcome import Onset, Row, Trend, Verdict


def outcome_of(folder, **fields):
    record(night_run(0, **fields), folder)
    return assess_folder(folder)


def row_and_inside(outcome):
    """The text of the page's only op, without its markup."""
    op = pages.to_html(outcome).partition('<details class="op ')[2]
    parts = op.partition('<section id="coverage">')[0].split("</summary>", 1)
    return [" ".join(re.sub("<[^>]*>", " ", part).split()) for part in parts]


def test_the_row_has_the_limit_the_warnings_and_what_is_unchecked(tmp_path):
    warning = FindingRecord(
        kind="mismatch", message="wrong for -inf", source="ops.py:7", repro="kernelgauge repro w"
    )
    check = CheckRecord(op="norm", status="unchecked", unchecked=("no races",), warnings=(warning,))
    outcome = outcome_of(
        tmp_path,
        checks=(replace(check, dtype="float16"), replace(check, dtype="float32")),
        notes=(Note(level="unchecked", op="norm", message="no dry run"),),
        limits=(
            LimitRecord(op="norm", size="cols", kind="memory"),
            LimitRecord(op="norm", size="rows", kind="grid_limit", holds_up_to=65535),
        ),
    )
    row, inside = row_and_inside(outcome)
    assert "rows ≤ 65,535" in row
    assert "Not checked no races (float16; float32) (and 1 more)" in row
    assert row.endswith("Warning wrong for -inf")
    assert "no dry run" in inside
    assert "Line ops.py:7 Where float16, float32 kernelgauge repro w" in inside
    assert "norm: mismatch: wrong for -inf" in pages.to_markdown(outcome)
    assert ("warning  norm: mismatch: wrong for -inf", "yellow") in terminal.lines(outcome)


@pytest.mark.parametrize(("accepted", "is_unchecked"), [("", True), ("it was dropped", False)])
def test_a_lost_series_is_unchecked_until_it_is_accepted(tmp_path, accepted, is_unchecked):
    outcome = outcome_of(tmp_path, costs=(cost("launches", 1),))
    series = Series("norm", "rows=8", metric="bytes_read")
    lost = Row(series=series, verdict=Verdict.MISSING, before=1, lost=True, accepted=accepted)
    row, inside = row_and_inside(replace(outcome, rows=(*outcome.rows, lost)))
    assert ("norm unchecked" in row, "be matched (rows=8)" in row) == (is_unchecked,) * 2
    assert ("kernelgauge accept" in inside) == is_unchecked


def test_floors_and_the_worst_of_each_kernels_figures(tmp_path):
    costs = [
        cost(metric, value, workload=workload, kernel="_norm", target="sm_90")
        for workload, values in (("rows=8", (32, 0.25, 3, 2e6)), ("rows=64", (40, 1, 1, 8e6)))
        for metric, value in zip(
            ("registers", "fill", "pipeline", "instructions"), values, strict=True
        )
    ]
    costs += [
        cost(
            "floor_time", seconds, workload="rows=8", target=card, worse="neither", detail="memory"
        )
        for card, seconds in (("h100", 4e-4), ("a100", 7e-4))
    ]
    timings = (timing("norm", 1e-3, workload="rows=8", floor=4e-4),)
    row, inside = row_and_inside(outcome_of(tmp_path, costs=tuple(costs), timings=timings))
    assert "1 ms 2.5x its floor" in row
    assert "h100 a100 forward · rows=8 400 µs bound by memory 700 µs bound by memory" in inside
    assert "_norm sm_90 40 25% 1 8 M" in inside


def points(path):
    return np.array(re.findall(r"\d+", path.replace("h0", " ")), dtype=int).reshape(-1, 2)


@pytest.mark.parametrize("step", [1, 13, 500, 940, 999])
def test_a_trend_shows_its_step_however_old(step):
    runs = [night_run(night) for night in range(1000)]
    row = Row(
        series=Series("norm", metric="launches"),
        verdict=Verdict.REGRESSED,
        onset=Onset.between(runs[step - 1], runs[step]),
        trend=Trend(runs, [1.0] * step + [2.0] * (1000 - step)),
    )
    spark = points(charts.row_sparkline(row))
    [jump] = np.flatnonzero(np.diff(spark[:, 1]))
    assert spark[jump, 1] > spark[jump + 1, 1]
    assert len(spark) <= charts.SPARK_POINTS + 2

    chart = charts.trend_chart(row)
    dots = points(chart.dots)
    [jump] = np.flatnonzero(np.diff(dots[:, 1]))
    left, width = chart.onset
    assert dots[jump + 1, 0] - dots[jump, 0] <= 1  # in thousandths of the chart
    assert left <= dots[jump, 0] / 10 <= left + width


def test_the_rows_trend_is_of_the_series_that_the_row_names(tmp_path):
    for night in range(60):
        costs = (cost("peak_allocation", 1 if night < 9 else 2),)
        record(night_run(night, costs=costs, timings=(timing("norm", 1e-3),)), tmp_path)
    summary = pages.to_html(assess_folder(tmp_path)).partition("</summary>")[0]
    [path] = re.findall(r'class="spark".*? d="([^"]*)"', summary)
    assert len(set(points(path)[:, 1])) == 2
