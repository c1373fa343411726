"""Histories and verdicts as pandas DataFrames, and as CSV."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from kernelgauge.reports.render.summary import describe_row
from kernelgauge.reports.store.history import read_runs
from kernelgauge.reports.store.metrics import metric_of
from kernelgauge.reports.store.policy import read_policy
from kernelgauge.reports.store.runfile import StrPath, save
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.store.series import Series, hardware_of, process_medians, series_of
from kernelgauge.reports.verdicts.assess import assess_folder
from kernelgauge.reports.verdicts.outcome import Row, Verdict

_VERSIONS = ("python", "torch", "triton", "driver")
_RUN = ("time", "run", "commit", "branch", "shard", *_VERSIONS)
_FIGURE = ("kind", "hardware", *Series._fields, "value", "unit")
_EXTRA = ("processes", "gb_per_s", "tflops", "roofline_share", "peak_memory", "estimate", "status")
# A spreadsheet runs a cell that starts with one of these.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def history_frame(history: StrPath, *, branch: str | None = None) -> pd.DataFrame:
    """One row for each time, cost and check of each run, oldest first.

    `history` is a folder or one file. A file that cannot be used is named in a warning.
    """
    skipped: list[str] = []
    records = []
    for _, run in read_runs(Path(history), skipped, branch):
        versions = [run.versions.get(name, "") for name in _VERSIONS]
        of_the_run = (run.time, run.id, run.commit, run.branch, run.shard, *versions)
        records += [(*of_the_run, *figure) for figure in _figures(run)]
    _warn(skipped)
    frame = pd.DataFrame(records, columns=[*_RUN, *_FIGURE, *_EXTRA])
    frame["time"] = pd.to_datetime(frame["time"], utc=True)
    floats = dict.fromkeys(("value", "gb_per_s", "tflops", "roofline_share"), "float64")
    frame = frame.astype({**floats, "processes": "Int64", "peak_memory": "Int64"})
    return frame.sort_values("time", kind="stable", ignore_index=True)


def verdict_frame(
    history: StrPath, *, threshold: float | None = None, branch: str | None = None
) -> pd.DataFrame:
    """One row for each series, worst first, as `kernelgauge report` judges it.

    `threshold` is a fraction: 0.05 is 5%.
    """
    outcome = assess_folder(Path(history), threshold, branch, policy=read_policy(Path.cwd()))
    _warn(list(outcome.skipped))
    columns = list(describe_row(Row(series=Series(""), verdict=Verdict.NEW)))
    return pd.DataFrame(map(describe_row, outcome.rows), columns=columns)


def write_csv(frame: pd.DataFrame, path: StrPath) -> None:
    """Write UTF-8, with an apostrophe before any text that a spreadsheet would run."""
    safe = frame.copy()
    for name in safe.columns:
        if safe[name].dtype.kind == "O":
            text = safe[name].map(lambda v: "; ".join(v) if isinstance(v, list) else v)
            safe[name] = text.replace(_FORMULA, r"'\1", regex=True)
    save(Path(path), safe.to_csv(index=False, lineterminator="\r\n"))


def _figures(run: Run) -> Iterator[tuple[Any, ...]]:
    gpu, untimed = run.machine.gpu, (None,) * 5
    for timing in run.timings:
        if medians := process_medians(timing):
            where = ("time", hardware_of(run.machine, timing.clock), *series_of(timing))
            derived = (timing.gb_per_s, timing.tflops, timing.roofline_share, timing.peak_memory)
            status = "flagged" if timing.flags else ""
            yield (*where, median(medians), "s", len(medians), *derived, False, status)
    for cost in run.costs:
        call = (cost.op, cost.workload, cost.dtype, cost.phase, cost.metric)
        series = Series(*call, kernel=cost.kernel, target=cost.target)
        unit = metric_of(cost.metric).unit
        yield ("cost", gpu, *series, cost.value, unit, *untimed, cost.estimate, "")
    for check in run.checks:
        series = Series(check.op, dtype=check.dtype, metric="margin")
        yield ("check", gpu, *series, check.margin, "", *untimed, False, check.status)


def _warn(skipped: list[str]) -> None:
    for sentence in skipped:
        warnings.warn(f"ignored {sentence}", stacklevel=3)
