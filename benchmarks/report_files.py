"""The parts of report_gate.py that run `kernelgauge report` on folders of simulated runs."""

import codecs
import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from kernelgauge.reports import history_frame, write_csv
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import MachineRecord, Run, Timing

PROCESSES, SAMPLES = 3, 10
COMMAND = [sys.executable, "-c", "from kernelgauge.cli import main; main()", "report"]
NAME = "=1+1 <script>alert(1)</script> größe"


def write_history(folder: Path, seed: int, runs: int, names: list[str]) -> list[Path]:
    """One series in fifty steps up by 15% somewhere."""
    rng = np.random.default_rng(seed)
    level = 10 ** rng.uniform(-5, -2, len(names))
    step_at = np.where(np.arange(len(names)) % 50, runs, rng.integers(5, runs - 5, len(names)))
    paths = []
    for night in range(runs):
        tonight = level * rng.lognormal(0, 0.02, len(names)) * np.where(night >= step_at, 1.15, 1)
        samples = tonight[:, None, None] * rng.lognormal(0, 0.01, (len(names), PROCESSES, SAMPLES))
        timings = tuple(
            Timing(op=name, dtype="float16", clock="device", samples=own)
            for name, own in zip(names, samples.round(10).tolist(), strict=True)
        )
        when = datetime(2016, 1, 1, tzinfo=UTC) + timedelta(night)
        machine = MachineRecord(gpu="simulated")
        run = Run(time=when, commit=rng.bytes(20).hex(), machine=machine, timings=timings)
        paths.append(record(run, folder))
    return paths


def run_report(history: Path, out: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MB."""
    start = time.perf_counter()
    child = subprocess.Popen([*COMMAND, history, "--out", out], stdout=subprocess.DEVNULL)
    usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def scale(seed: int) -> Iterator[list[str]]:
    yield ["runs x series", "wall s", "CPU s", "memory MB", "HTML MB"]
    for runs, series in ((365, 500), (3650, 500), (365, 5000)):
        with TemporaryDirectory() as scratch:
            history, out = Path(scratch, "history"), Path(scratch, "out")
            write_history(history, seed, runs, [f"op_{index}" for index in range(series)])
            figures = (*run_report(history, out), (out / "index.html").stat().st_size / 1e6)
        yield [f"{runs} x {series}", *(f"{figure:.1f}" for figure in figures)]


def bad_files(seed: int) -> Iterator[list[str]]:
    with TemporaryDirectory() as scratch:
        history, out = Path(scratch, "history"), Path(scratch, "out")
        paths = write_history(history, seed, 30, [NAME, "plain"])
        write_csv(history_frame(history), out / "history.csv")

        def report() -> dict:
            run_report(history, out)
            return json.loads((out / "report.json").read_bytes())

        clean, sample = report(), paths[0].read_bytes()
        spoilt = {
            "corrupt": sample[: len(sample) // 2],
            "empty": b"",
            "foreign": b'{"name": "left-pad"}',
            "newer": sample.replace(b'"version":1', b'"version":99'),
        }
        for name, content in spoilt.items():
            (history / f"{name}.json").write_bytes(content)
        for path in paths:
            text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
            path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
            path.rename(path.with_name(f"测量 {path.name}"))
        after, page = report(), (out / "index.html").read_text(encoding="utf-8")
        cells = csv.DictReader((out / "history.csv").read_text(encoding="utf-8").splitlines())
        results = {
            f"{name} file named": any(f"{name}.json" in line for line in after["skipped_files"])
            for name in spoilt
        }
        doubted = [name for name in spoilt if any(f"{name}.json" in s for s in after["unchecked"])]
        results["only the file of unknown age is unchecked"] = doubted == ["empty"]
        results["same verdicts with those, BOM, CRLF, new names"] = (
            after["series"] == clean["series"]
        )
        results["markup stays text"] = "&lt;script&gt;" in page and "<script>alert" not in page
        results["formula stays text"] = {row["op"] for row in cells} == {f"'{NAME}", "plain"}
    for title, result in results.items():
        yield [title, "yes" if result else "NO"]
