"""`bench` from end to end, through its worker processes."""

import json
import textwrap
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from kernelgauge.bench.plan import BenchSettings, Cell, Sampled, cells_of
from kernelgauge.bench.record import Card, empty_run, timings_of
from kernelgauge.bench.scheduler import bench, exit_code
from kernelgauge.cli import app
from kernelgauge.cli.bench_summary import print_summary
from kernelgauge.measure.timing.measure import BELOW_ROOFLINE, Measured
from kernelgauge.measure.timing.roofline import Roofline
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import OpRef
from kernelgauge.reports.store.runfile import read_run
from kernelgauge.reports.store.schema import Cost, Note, Run
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover

QUICK = Rule(warm_at_least_s=0, warm_at_most_s=0.01, max_samples=10)
PRELUDE = """
import os, signal, torch
import kernelgauge as kg
from scaling import build, scale

def product(x, weight):
    return x * weight

def declare(name, kernel, rows=(64,), builder=build, **options):
    return kg.op(
        name=name,
        kernel=kernel,
        reference=product,
        params={"rows": kg.size(1, 8), "cols": kg.size(1, 64)},
        workloads=[{"rows": count, "cols": 64} for count in rows],
        **{"dtypes": [torch.float32], **options},
    )(builder)
"""


def write(folder, declarations, name="ops.py"):
    (folder / name).write_text(PRELUDE + textwrap.dedent(declarations))
    return str(folder / name)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    file = write(
        tmp_path_factory.mktemp("ops"),
        """
        def crashing(x, weight):
            if len(x) == 100:
                os.kill(os.getpid(), signal.SIGKILL)
            return scale(x, weight)

        def hungry(x, weight):
            return x * weight + torch.ones(2**44 if len(x) > 8 else 1)[0] * 0

        declare("triton", scale)
        declare("wrong", lambda x, weight: scale(x, weight) + 1)
        declare("crashing", crashing, rows=(100, 1024))
        baselines = {"in place": lambda x, weight: x.mul_(weight), "bad": lambda x, weight: x}
        baselines["other"] = kg.baseline(lambda x, weight: x + weight, compare=False)
        baselines["compared"] = kg.baseline(lambda x, weight: x + weight, compare=True)
        baselines["flat"] = kg.baseline(lambda x, weight: x.flatten())
        baselines["triton"] = kg.baseline(scale)
        declare("native", product, rows=(64, 2**40), baselines=baselines)
        declare("hungry", hungry)
        declare("bare", scale, rows=())
        declare("elsewhere", scale, devices=["cuda"])
        declare("faulty", scale, builder=lambda make, rows, cols: 1 / 0)
        """,
    )
    return bench(discover([file]), BenchSettings(targets=("sm_90",), processes=1, rule=QUICK))


def notes(run, op):
    return [(note.level, note.message) for note in run.notes if note.op == op]


def timed(run, op):
    return {(one.subject, one.clock, one.workload) for one in run.timings if one.op == op}


def test_a_triton_op_gets_costs_and_host_time_but_never_an_emulated_time(run):
    assert timed(run, "triton") == {("kernel", "host", "rows=64, cols=64")}
    metrics = {(cost.metric, cost.target) for cost in run.costs if cost.op == "triton"}
    assert metrics >= {
        ("bytes_read", ""),
        ("compiles", ""),
        ("host_growth", ""),
        ("spills", "sm_90"),
    }
    assert notes(run, "triton") == []


def test_size_limits_are_recorded_for_compare(run):
    assert run.limits
    assert {limit.op for limit in run.limits} <= {cost.op for cost in run.costs}


def test_no_time_is_published_for_a_wrong_result(run):
    assert timed(run, "wrong") == set()
    ((level, message),) = notes(run, "wrong")
    assert (level, message[:26]) == ("finding", "not timed, as it is wrong:")


def test_a_native_op_is_timed_beside_its_reference_and_its_right_baselines(run):
    subjects = ("kernel", "reference", "in place", "other")
    assert timed(run, "native") == {(one, "wall", "rows=64, cols=64") for one in subjects}
    assert any(text.startswith("bad was not timed") for _, text in notes(run, "native"))


def test_a_baseline_that_is_not_compared_says_so_and_must_keep_the_shapes(run):
    assert {timing.subject for timing in run.timings if not timing.compared} == {"other"}
    assert {text for _, text in notes(run, "native")} >= {
        "other was not compared: its values differ on purpose",
        "flat was not timed: result has shape [4096]; the kernel's has [64, 64]",
        "triton was not timed: it launches Triton or CUDA kernels, and there is no GPU",
    }


def test_memory_is_guarded_for_inputs_and_for_intermediates(run):
    assert any(level == "unchecked" and "too much" in text for level, text in notes(run, "native"))
    [(level, text)] = notes(run, "hungry")
    assert (level, "not judged: out of memory" in text) == ("unchecked", True)


def test_a_worker_that_dies_costs_one_workload(run):
    costs = [cost for cost in run.costs if cost.op == "crashing" and cost.metric != "rms_error"]
    assert {cost.workload for cost in costs} == {"rows=1024, cols=64"}
    assert all(level == "unchecked" and "SIGKILL" in text for level, text in notes(run, "crashing"))


def test_no_op_is_dropped_in_silence(run, capsys):
    print_summary(run)
    text = capsys.readouterr().out
    assert "note: bare: not measured: it declares no `workloads`" in text
    assert "note: elsewhere: skipped" in text
    assert "error: faulty" in text
    assert "ZeroDivisionError" in text
    assert "no device time" in text


def test_the_run_records_its_setting(run):
    assert run.versions["torch"] == torch.__version__
    assert run.machine.cpu
    assert not run.machine.gpu


@pytest.mark.parametrize(
    ("levels", "code"),
    [
        ((), 0),
        (("info",), 0),
        (("unchecked",), 3),
        (("unchecked", "finding"), 1),
        (("finding", "error"), 2),
    ],
)
def test_exit_codes(levels, code):
    assert exit_code(Run(notes=tuple(Note(level=level, message="") for level in levels))) == code


def test_ctrl_c_keeps_what_was_measured(tmp_path):
    def interrupt(done, doing):
        if "timing" in doing:
            raise KeyboardInterrupt

    run = bench(
        discover([write(tmp_path, 'declare("a", scale)')]), BenchSettings(targets=()), interrupt
    )
    assert run.costs
    assert [note.kind for note in run.notes] == ["interrupted"]


def test_the_filters_pick_whole_values(tmp_path):
    (ref,) = discover(
        [write(tmp_path, 'declare("a", scale, (16, 160), dtypes=["float32", "float16"])')]
    )
    settings = BenchSettings(workloads=("cols=64,rows=16",), dtypes=(torch.float16,))
    cells = cells_of(ref, load(ref), settings)
    assert [cell.key for cell in cells] == [("a", "rows=16, cols=64", "float16")]


def test_the_command_shards_and_writes_a_run_file(tmp_path):
    file = write(tmp_path, 'declare("a", scale, ())\ndeclare("b", scale)')
    options = [
        "--device",
        "cpu",
        "--arch",
        "none",
        "--processes",
        "2",
        "--out",
        f"{tmp_path}/r.json",
    ]
    assert CliRunner().invoke(app, ["bench", file, *options, "--shard", "1/2"]).exit_code == 3
    assert CliRunner().invoke(app, ["bench", file, *options, "--shard", "2/2"]).exit_code == 0
    written = read_run(tmp_path / "r.json")
    assert written.shard == "2/2"
    assert [len(timing.samples) for timing in written.timings] == [2]


@pytest.mark.parametrize(
    ("options", "message"), [(["--arch", "sm_1"], "--arch must be"), (["--out", "."], "folder")]
)
def test_bad_options_are_refused_before_any_work(options, message):
    error = CliRunner().invoke(app, ["bench", *options]).exception
    assert isinstance(error, UsageError)
    assert message in str(error)


@pytest.mark.parametrize(("name", "floor"), [("NVIDIA H100 80GB HBM3", 1e-3), ("H100 PCIe", None)])
def test_a_device_time_is_set_against_the_floor_of_its_own_card(capsys, name, floor):
    cell = Cell(OpRef("a", "a.py"), 0, "n=1", torch.bfloat16, swept=False)
    floors = {"a100": 2e-3, "h100": 1e-3}
    costs = [
        Cost(**cell.place(), metric="floor_time", target=card, value=seconds)
        for card, seconds in floors.items()
    ]
    sampled = [Sampled(cell, "forward", "kernel", "device", Measured((3e-3,) * 3))]
    timings, _ = timings_of(sampled, costs, Card(name, None))
    assert timings[0].floor == floor
    print_summary(replace(empty_run(None), timings=tuple(timings), costs=tuple(costs)))
    assert ("3.00x" in capsys.readouterr().out) == (floor is not None)


def test_device_times_get_rates_and_a_flag_below_the_roofline(capsys):
    cell = Cell(OpRef("a", "a.py"), 0, "n=1", torch.bfloat16, swept=False)
    costs = [
        Cost(**cell.place(), metric=metric, value=value, least=least)
        for metric, value, least in [
            ("bytes_read", 4e9, 2e9),
            ("bytes_written", 1e9, 1e9),
            ("flops", 1e9, None),
            ("dot_flops", 0, None),
        ]
    ]
    card = Card("H100", Roofline(3e12, {"bfloat16": 8e14}, 50 << 20), {"driver": "580"})
    sampled = [
        Sampled(cell, "forward", subject, "device", Measured((seconds,) * 3, peak_memory=5))
        for subject, seconds in (("kernel", 2e-3), ("kernel", 2e-3), ("cheat", 1e-4))
    ]
    (kernel, cheat), _ = timings_of(sampled, costs, card)
    assert (kernel.gb_per_s, kernel.roofline_share) == pytest.approx((1500, 0.5))
    assert (len(kernel.samples), kernel.flags, cheat.flags) == (2, (), (BELOW_ROOFLINE,))

    (guessed, _), _ = timings_of(sampled, costs[:3], card)
    assert (guessed.gb_per_s, guessed.tflops) == (kernel.gb_per_s, None)

    base = empty_run(card)
    assert (base.machine.gpu, base.machine.peak_gb_per_s) == ("H100", 3000)
    assert base.versions["driver"] == "580"
    print_summary(Run(machine=base.machine, timings=(kernel, cheat)))
    assert "flagged: a (n=1; bfloat16): the forward device time of cheat" in capsys.readouterr().out


def test_pytest_benchmark_gets_the_samples_only_when_asked(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it turns benchmarks off
    declarations = 'declare("a", scale)\ndeclare("wrong", lambda x, weight: scale(x, weight) + 1)'
    file = write(pytester.path, declarations, "benchmarked_ops.py")
    plain = pytester.runpytest(file, "--collect-only", "-q")
    assert "2 tests collected" in plain.outlines[-1]

    options = ["--benchmark-only", "--benchmark-json=b.json", "--kg-processes=2", "--kg-device=cpu"]
    result = pytester.runpytest(file, *options)
    result.assert_outcomes(passed=1, failed=1, skipped=4)
    (entry,) = json.loads((pytester.path / "b.json").read_text())["benchmarks"]
    extra = entry["extra_info"]["kernelgauge"]
    assert entry["name"] == "a[rows=64,cols=64-float32-forward-kernel]"
    assert min(extra["processes"]) <= entry["stats"]["median"] <= max(extra["processes"])
    assert [timing.clock for timing in read_run(pytester.path / "b.json").timings] == ["host"]


@pytest.mark.gpu
@pytest.mark.real_card
def test_a_bundled_op_on_the_card():
    settings = BenchSettings(device="cuda", targets=(), processes=1, workloads=("rows=16384",))
    run = bench(discover(["rms_norm"]), settings)
    assert exit_code(run) == 0, run.notes
    kernel = [one for one in run.timings if (one.subject, one.clock) == ("kernel", "device")]
    assert {one.phase for one in kernel} == {"forward", "backward"}
    assert all(0.1 < one.roofline_share < 1.2 and not one.flags for one in kernel)
    assert run.versions["driver"]


def test_accuracy_is_measured_within_the_declared_ranges(run):
    costs = [cost for cost in run.costs if cost.op == "triton" and cost.metric == "rms_error"]
    assert {cost.workload for cost in costs} == {"rows=8, cols=64"}
