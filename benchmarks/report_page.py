"""The size of a report of 100 ops over 365 nights, and how long Chromium takes to open it.

    python benchmarks/report_page.py RUN.json OUT

RUN.json is from `kernelgauge run`. Its ops are repeated under other names, with noise on their
times, and a few changes are planted. OUT gets the report, and pictures of it at two widths.
"""

import argparse
import base64
import sys
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from report_files import run_report

from kernelgauge.reports.store.runfile import read_run, record
from kernelgauge.reports.store.schema import Run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from chromium import launch

OPS, NIGHTS = 100, 365


def at_scale(run: Run) -> Run:
    ops = list(dict.fromkeys(one.op for one in run.costs))
    names = {f"{ops[at % len(ops)]}_{at:02}": ops[at % len(ops)] for at in range(OPS)}
    parts = {
        part: tuple(
            replace(one, op=name)
            for name, op in names.items()
            for one in getattr(run, part)
            if one.op == op
        )
        for part in ("timings", "costs", "checks", "sources", "notes")
    }
    return replace(run, **parts)


def on_night(run: Run, night: int, rng: np.random.Generator) -> Run:
    """One op in 25 gets three times as slow, and as many others read twice as much."""

    def has_changed(op: str, which: int) -> bool:
        number = int(op.rpartition("_")[2])
        return number % 25 == which and night >= NIGHTS - 1 - number // 2

    timings = tuple(
        replace(one, samples=tuple(tuple(s * factor for s in each[:3]) for each in one.samples))
        for one in run.timings
        for factor in [rng.lognormal(0, 0.02) * (1 + 2 * has_changed(one.op, 7))]
    )
    costs = tuple(
        replace(one, value=2 * one.value)
        if one.metric == "bytes_read" and has_changed(one.op, 0)
        else one
        for one in run.costs
    )
    when, commit = run.time - timedelta(NIGHTS - 1 - night), rng.bytes(20).hex()
    return replace(run, id=commit[:12], time=when, commit=commit, timings=timings, costs=costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--failing", type=Path, help="a run whose checks join the last night's")
    options = parser.parse_args()
    run, rng = at_scale(read_run(options.run)), np.random.default_rng(0)
    page = options.out.resolve() / "index.html"
    with TemporaryDirectory() as scratch:
        for night in range(NIGHTS):
            tonight = on_night(run, night, rng)
            if options.failing and night == NIGHTS - 1:
                more = read_run(options.failing)
                checks, sources = (*run.checks, *more.checks), (*run.sources, *more.sources)
                tonight = replace(tonight, checks=checks, sources=sources)
            record(tonight, Path(scratch, "history"))
        _, seconds, megabytes = run_report(Path(scratch, "history"), options.out)
        print(f"{len(run.costs) + len(run.timings):,} figures a night")
        print(f"report: {seconds:.0f} s of CPU, {megabytes:.0f} MB of memory")
        print(f"index.html: {page.stat().st_size / 1e6:.1f} MB")
        with launch(Path(scratch, "profile")) as browser:
            for width in (1280, 375):
                started = time.perf_counter()
                browser.open(page, width)
                picture = browser.call("Page.captureScreenshot")["data"]
                print(f"{width} pixels wide: drawn in {time.perf_counter() - started:.2f} s")
                page.with_name(f"{width}.png").write_bytes(base64.b64decode(picture))


if __name__ == "__main__":
    main()
