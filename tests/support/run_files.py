"""Invented runs and histories for the tests of the reports."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
from typer.testing import CliRunner

from kernelgauge.cli import app
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import Cost, MachineRecord, Run, Timing

START = datetime(2026, 1, 1, 2, tzinfo=UTC)
CARD = MachineRecord(cpu="Test CPU", cores=2, gpu="Test GPU")


def commit(night):
    return f"c{night:03}"


def night_run(night, minutes=0, **fields):
    time = START + timedelta(days=night, minutes=minutes)
    return Run(**{"time": time, "commit": commit(night), "machine": CARD, **fields})


def timing(op, *medians, clock="device", **fields):
    samples = tuple((0.99 * value, value, 1.01 * value) for value in medians)
    return Timing(op=op, clock=clock, samples=samples, **fields)


def cost(metric, value, op="norm", **fields):
    return Cost(op=op, metric=metric, value=value, **fields)


def noisy(shape, sigma=0.02, seed=0):
    """Times near a millisecond that follow `shape`, a factor for each night."""
    shape = np.asarray(shape, float)
    return 1e-3 * shape * np.exp(np.random.default_rng(seed).normal(0, sigma, len(shape)))


def write_times(folder, series, first=0, clock="device", **fields):
    """A night for each value; NaN leaves the series out of that night."""
    for night, values in enumerate(zip(*series.values(), strict=True), first):
        pairs = zip(series, values, strict=True)
        timings = tuple(timing(op, value, clock=clock) for op, value in pairs if value == value)
        record(night_run(night, timings=timings, **fields), folder)
    return folder


def write_nights(folder, field, nights, first=0):
    for night, records in enumerate(nights, first):
        record(night_run(night, **{field: tuple(records)}), folder)
    return folder


def write_pytest_benchmark(path, night, medians, raw=False, cpu="Test CPU", node="box"):
    benchmarks = [
        {
            "name": name,
            "fullname": f"test_speed.py::{name}",
            "params": {"scale": float("nan")},
            "extra_info": {},
            "stats": {"median": value, "mean": value, "q1": 0.99 * value, "q3": 1.01 * value}
            | ({"data": [0.98 * value, value, 1.02 * value]} if raw else {}),
        }
        for name, value in medians.items()
    ]
    document = {
        "machine_info": {"node": node, "python_version": "3.12.1", "cpu": {"brand_raw": cpu}},
        "commit_info": {"id": commit(night), "branch": "main", "dirty": False},
        "benchmarks": benchmarks,
        "datetime": (START + timedelta(days=night)).replace(tzinfo=None).isoformat(),
        "version": "4.0.0",
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def by_op(outcome):
    return {row.series.op: row for row in outcome.rows}


def cli(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
