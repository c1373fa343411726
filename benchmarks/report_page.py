"""The size of a report of 100 ops over 365 nights, and how long Chromium takes to open it.

    python benchmarks/report_page.py RUN.json OUT [--history DIR] [--nights N] [--no-browser]

RUN.json is from `kernelgauge run`. Its ops are repeated under other names, with noise on their
times. A few changes are planted, and one op is edited each night. OUT gets the report, and pictures
of it at two widths. The history is made only if DIR does not exist yet.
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
    ops = list(dict.fromkeys(cost.op for cost in run.costs))
    names = {f"{ops[at % len(ops)]}_{at:02}": ops[at % len(ops)] for at in range(OPS)}
    parts = {
        part: tuple(
            replace(entry, op=name)
            for name, op in names.items()
            for entry in getattr(run, part)
            if entry.op == op
        )
        for part in ("timings", "costs", "checks", "limits", "sources", "notes")
    }
    return replace(run, **parts)


def on_night(run: Run, nights_ago: int, rng: np.random.Generator) -> Run:
    """One op in 25 gets three times as slow, and as many others read twice as much."""

    def number_of(op: str) -> int:
        return int(op.rpartition("_")[2])

    def has_changed(op: str, which: int) -> bool:
        return number_of(op) % 25 == which and nights_ago <= number_of(op) // 2

    timings = []
    for timing in run.timings:
        factor = rng.lognormal(0, 0.02) * (3 if has_changed(timing.op, 7) else 1)
        samples = tuple(tuple(s * factor for s in process[:3]) for process in timing.samples)
        timings.append(replace(timing, samples=samples))
    costs = [
        replace(cost, value=2 * cost.value)
        if cost.metric == "bytes_read" and has_changed(cost.op, 0)
        else cost
        for cost in run.costs
    ]
    when, commit = run.time - timedelta(nights_ago), rng.bytes(20).hex()
    return replace(
        run, id=commit[:12], time=when, commit=commit, timings=tuple(timings), costs=tuple(costs)
    )


def edited(run: Run, night: int) -> Run:
    """An edit to one op, which changes the text of all its costs and none of their values."""
    ending, detail = f"_{night % OPS:02}", f"at line {night}"
    costs = (replace(c, detail=detail) if c.op.endswith(ending) else c for c in run.costs)
    return replace(run, costs=tuple(costs))


def write_history(run: Run, folder: Path, nights: int, failing: Path | None) -> None:
    rng = np.random.default_rng(0)
    for night in range(nights):
        run = edited(run, night)
        tonight = on_night(run, nights - 1 - night, rng)
        if failing and night == nights - 1:
            more = read_run(failing)
            checks, sources = (*run.checks, *more.checks), (*run.sources, *more.sources)
            tonight = replace(tonight, checks=checks, sources=sources)
        record(tonight, folder)


def draw(page: Path, profile: Path) -> None:
    with launch(profile) as browser:
        for width in (1280, 375):
            started = time.perf_counter()
            browser.open(page, width)
            picture = browser.call("Page.captureScreenshot")["data"]
            print(f"{width} pixels wide: drawn in {time.perf_counter() - started:.2f} s")
            page.with_name(f"{width}.png").write_bytes(base64.b64decode(picture))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--failing", type=Path, help="a run whose checks join the last night's")
    parser.add_argument("--history", type=Path, help="keep the history here, or use the one here")
    parser.add_argument("--nights", type=int, default=NIGHTS)
    parser.add_argument("--no-browser", action="store_true")
    options = parser.parse_args()
    page = options.out.resolve() / "index.html"
    with TemporaryDirectory() as scratch:
        history = options.history or Path(scratch, "history")
        if not history.exists():
            write_history(at_scale(read_run(options.run)), history, options.nights, options.failing)
        files = sorted(history.glob("*.json"))
        last, size = read_run(files[-1]), files[-1].stat().st_size / 1e6
        figures = len(last.costs) + len(last.timings)
        print(f"{len(files)} nights, each of {figures:,} figures and {size:.1f} MB")
        _, seconds, megabytes = run_report(history, options.out)
        print(f"report: {seconds:.1f} s of CPU, {megabytes:.0f} MB of memory")
        print(f"index.html: {page.stat().st_size / 1e6:.1f} MB")
        if not options.no_browser:
            draw(page, Path(scratch, "profile"))


if __name__ == "__main__":
    main()
