"""The benchmarks of `kg.op` declarations, as pytest-benchmark tests that `bench` measures."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import TYPE_CHECKING, Any

import pytest

from kernelgauge.model.declare import DECLARED, parse_dtypes
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op, OpRef
from kernelgauge.plugin.replay_timer import ReplayTimer

if TYPE_CHECKING:
    from kernelgauge.bench.plan import BenchSettings, Cell
    from kernelgauge.reports.store.schema import Run

# Benchmarks are collected only with one of these `--benchmark-` options, so plain runs stay quick.
_BENCHMARK_OPTIONS = ("only", "enable", "json", "save", "autosave", "compare", "histogram")
_RUNS = pytest.StashKey[dict[OpRef, "Run"]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("kernelgauge").addoption(
        "--kg-processes", type=int, metavar="N", help="processes in which each benchmark is timed"
    )


def _wants_benchmarks(config: pytest.Config) -> bool:
    def given(name: str) -> bool:
        return bool(config.getoption(f"benchmark_{name}", None))

    refused = given("skip") or (given("disable") and not given("enable"))
    return any(map(given, _BENCHMARK_OPTIONS)) and not refused


def _settings(config: pytest.Config) -> BenchSettings:
    from kernelgauge.bench.plan import BenchSettings
    from kernelgauge.model.project import project_defaults
    from kernelgauge.workers.devices import resolve_device

    processes = config.getoption("kg_processes")
    try:
        defaults = project_defaults(config.rootpath)
        device = resolve_device(config.getoption("kg_device") or defaults.get("device"))
        dtypes = parse_dtypes(defaults.get("dtype"))
        settings = BenchSettings(device=device, dtypes=dtypes, targets=(), sweeps=False)
        settings = replace(settings, memory_cap=defaults.get("memory_cap"))
        if processes is not None and processes < 1:
            raise UsageError(f"--kg-processes must be at least 1, not {processes}")
    except UsageError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    return replace(settings, processes=processes or settings.processes)


class _BenchmarkTest(pytest.Function):
    cell: Cell


def _run_of(cell: Cell, session: pytest.Session) -> Run:
    """All of an op's selected cells are measured together, at its first test."""
    from kernelgauge.bench.scheduler import INTERRUPTED, bench_cells

    runs = session.stash.setdefault(_RUNS, {})
    if cell.ref not in runs:
        cells = (item.cell for item in session.items if isinstance(item, _BenchmarkTest))
        selected = list(dict.fromkeys(other for other in cells if other.ref == cell.ref))
        runs[cell.ref] = bench_cells(selected, _settings(session.config))
        if any(note.kind == INTERRUPTED for note in runs[cell.ref].notes):
            raise KeyboardInterrupt
    return runs[cell.ref]


def _test(cell: Cell, phase: str, subject: str, timer: ReplayTimer) -> Any:
    def test(benchmark: Any, request: pytest.FixtureRequest) -> None:
        if benchmark.disabled:
            pytest.skip("pytest-benchmark is off, as it is under xdist")
        run = _run_of(cell, request.session)
        notes = [note for note in run.notes if (note.op, note.workload, note.dtype) == cell.key]
        timings = [
            timing
            for timing in run.timings
            if (timing.op, timing.workload, timing.dtype, timing.phase, timing.subject)
            == (*cell.key, phase, subject)
        ]
        if not timings:
            problems = [note.message for note in notes if note.level != "info"]
            if problems and subject == "kernel":
                pytest.fail("\n".join(problems), pytrace=False)
            reasons = [note.message for note in notes if note.kind in (subject, "known")] + problems
            absent = "without a GPU, only the host time of a Triton or CUDA op is measured"
            pytest.skip(
                next(iter(reasons), absent if subject != "kernel" else "the op has no such pass")
            )
        timing = min(timings, key=lambda timing: timing.clock == "host")  # host time comes last
        samples = [seconds for process in timing.samples for seconds in process]
        benchmark.group = f"{benchmark.group} ({timing.clock} time)"
        benchmark.extra_info["kernelgauge"] = {
            "clock": timing.clock,
            "subject": subject,
            "gpu": run.machine.gpu,
            "processes": [median(process) for process in timing.samples],
            "yardstick": list(timing.yardstick),
            "flags": list(timing.flags),
            "compared": timing.compared,
            "gb_per_s": timing.gb_per_s,
            "tflops": timing.tflops,
            "roofline_share": timing.roofline_share,
        }
        timer.replay(samples, timing.flags, benchmark, request.node)

    return test


def _items(collector: pytest.Module, op: Op) -> Iterator[pytest.Item]:
    from kernelgauge.bench.planning import plan_op
    from kernelgauge.bench.subjects import phases_of, subjects_of

    ref = OpRef(op.name, str(collector.path))
    cells, reason = plan_op(ref, op, _settings(collector.config))
    if reason is not None:
        item = pytest.Function.from_parent(
            collector, name=f"{op.name}[benchmark]", callobj=lambda benchmark: None
        )
        item.add_marker(pytest.mark.skip(reason=reason.message))
        yield item
    for cell in cells:
        _, workload, dtype = cell.key
        for phase in phases_of(op, cell):
            for subject in subjects_of(op):
                label = re.sub(r"[\s']", "", f"{workload}-{dtype}-{phase}-{subject}")
                timer = ReplayTimer()
                test = _BenchmarkTest.from_parent(
                    collector,
                    name=f"{op.name}[{label}]",
                    callobj=_test(cell, phase, subject, timer),
                )
                test.cell = cell
                group = f"{op.name} {workload} {dtype} {phase}"
                test.add_marker(pytest.mark.benchmark(timer=timer, group=group))
                yield test


def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> list[pytest.Item] | None:
    if name != DECLARED or not isinstance(collector, pytest.Module):
        return None
    if not _wants_benchmarks(collector.config):
        return None
    from kernelgauge.workers.modules import ops_of

    return [item for op in ops_of(collector.obj) for item in _items(collector, op)]
