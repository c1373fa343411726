"""The GPU path of `bench`: its subjects, its turns on the card, and the processes that it loses."""

import fcntl

import pytest
import torch
from benching import QUICK, in_this_process, measure, said, timed
from typer.testing import CliRunner

from kernelgauge.bench import callable as callables
from kernelgauge.bench import card, scheduler, times, worker
from kernelgauge.bench.plan import BenchSettings
from kernelgauge.bench.scheduler import exit_code
from kernelgauge.cli import app
from kernelgauge.measure.timing.cuda import CudaClock
from kernelgauge.measure.timing.measure import CACHED_OUTPUT
from kernelgauge.model.op import OpRef
from kernelgauge.reports.store.runfile import read_run

pytestmark = pytest.mark.gpu

PRELUDE = """
import itertools, torch
import kernelgauge as kg
from scaling import scale

def wrong_when_large(x):
    return x * (2 if len(x) < 100 else 3)

def declare(kernel=lambda x: x + x, grad=False, dtype="float32", **options):
    kg.op(
        name="double",
        kernel=kernel,
        reference=lambda x: x * 2,
        params={"n": kg.size(1, 8)},
        dtypes=[dtype],
        workloads=[{"n": 100}],
        **options,
    )(lambda make, n: {"x": make.tensor(n, grad=grad, contiguous=True)})

def times(x, factor):
    weight = torch.full((len(x),), factor, dtype=torch.float32, device=x.device)
    return scale(x[None], weight)[0]
"""
PLAIN = PRELUDE + "declare()"


@pytest.fixture
def here(monkeypatch):
    in_this_process(monkeypatch)


def test_the_command_from_start_to_end(tmp_path):
    (tmp_path / "ops.py").write_text(
        PRELUDE
        + """
calls = itertools.count()
declare(
    lambda x: times(x, 2.0),
    guarantees=["deterministic"],
    must_launch=True,
    baselines={
        "varying": lambda x: x * (2 + 2.0**-22 * (next(calls) % 2)),
        "other": kg.baseline(lambda x: x * 3, compare=False),
    },
)
"""
    )
    options = ["--device=cuda", "-j1", "--arch=none", "--processes=1", f"--out={tmp_path}/run.json"]
    done = CliRunner().invoke(app, ["bench", str(tmp_path / "ops.py"), *options])
    assert done.exit_code == 0, done.output
    assert "other (not compared)" in done.output
    run = read_run(tmp_path / "run.json")
    on_the_card = {item.subject: item.compared for item in run.timings if item.clock == "device"}
    assert on_the_card == {"kernel": True, "reference": True, "varying": True, "other": False}
    assert run.machine.gpu == torch.cuda.get_device_name()


@pytest.mark.parametrize(
    "kernel",
    ["wrong_when_large", "lambda x: x + (x if len(x) < 100 else x.detach())"],
    ids=["forward", "backward"],
)
def test_a_kernel_that_is_wrong_only_at_the_workload_gets_no_time(kernel, here, tmp_path):
    run = measure(PRELUDE + f"declare({kernel}, grad=True)", tmp_path)
    assert (exit_code(run), run.timings) == (1, ())


@pytest.mark.parametrize("least", [0, 100], ids=["in small cases", "at the workload"])
def test_a_fault_that_only_the_emulator_sees_stops_the_timing(least, tmp_path, monkeypatch):
    in_this_process(monkeypatch, emulates=True)
    monkeypatch.setenv("KERNELGAUGE_IMPORT_GPU", "h100")
    kernel = f"lambda x: times(x, 2.003 if len(x) >= {least} else 2.0)"
    run = measure(PRELUDE + f"declare({kernel}, dtype='bfloat16')", tmp_path, doing := [])
    assert (exit_code(run), run.timings) == (1, ())
    assert any("emulating the workload" in text for text in doing) == bool(least)


def test_a_rival_that_fails_costs_only_itself(here, tmp_path, monkeypatch):
    source = """
from kernelgauge.bench import times as timing
from kernelgauge.bridge.launch_mode import STACK
memo = {}

def cached(x):
    return memo.setdefault(x.data_ptr(), x * 2) if timing.IS_TIMING else x * 2

def hungry(when):
    def rival(x):
        if when():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x * 2
    return rival

timed_calls, all_calls = itertools.count(), itertools.count()
baselines = {
    "cached": cached,
    "wrong": wrong_when_large,
    "hungry": hungry(lambda: timing.IS_TIMING),
    "hungry later": hungry(lambda: timing.IS_TIMING and next(timed_calls) > 5),
    "hungry last": hungry(lambda: timing.IS_TIMING and STACK),
    "starved once": kg.baseline(hungry(lambda: not next(all_calls))),
}
baselines["short"] = kg.baseline(lambda x: x[1:])
baselines["raising"] = kg.baseline(lambda x: x[500])
declare(baselines=baselines)
"""

    def timing(*arguments, real=times.time_device):
        times.IS_TIMING = True
        real(*arguments)

    monkeypatch.setattr(times, "IS_TIMING", False, raising=False)
    monkeypatch.setattr(times, "time_device", timing)
    run = measure(PRELUDE + source, tmp_path)
    assert (exit_code(run), timed(run)) == (0, {"kernel", "reference", "cached", "starved once"})
    assert [item.subject for item in run.timings if CACHED_OUTPUT in item.flags] == ["cached"]
    notes = {note.kind: note.message for note in run.notes}
    for name in ("hungry", "hungry later", "hungry last"):
        assert notes[name] == f"{name} was not timed in the forward pass: out of memory"
    assert notes["wrong"].startswith("wrong was not timed: result: 100 of 100 elements wrong")
    assert notes["short"].endswith("result has shape [99]; the kernel's has [100]")
    assert "it raised IndexError" in notes["raising"]


def test_a_baseline_owes_neither_guard_bands_nor_a_backward_pass(here, tmp_path):
    source = """
held = {}

def graphed(x):
    if not held:
        held.update(x=torch.zeros(100, device="cuda"), graph=torch.cuda.CUDAGraph())
        with torch.cuda.graph(held["graph"]):
            held["out"] = held["x"] + torch.empty_like(held["x"]).copy_(held["x"])
    held["x"].copy_(x.detach())
    held["graph"].replay()
    return held["out"] + (x - x.detach()) * 2

baselines = {"graphed": graphed, "inference": lambda x: x.detach() * 2}
declare(grad=True, baselines=baselines | {"wrong backward": lambda x: x + x.detach()})
"""
    run = measure(PRELUDE + source, tmp_path)
    assert timed(run) == {"kernel", "reference", "graphed", "inference"}, run.notes
    assert [item.phase for item in run.timings if item.subject == "inference"] == ["forward"]


def test_both_passes_are_timed_though_a_capture_spoils_the_process(here, tmp_path, monkeypatch):
    def spoil(*_):
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(CudaClock, "hide_launch", lambda *_: 1.0)
    monkeypatch.setattr(CudaClock, "capture", spoil)
    run = measure(PRELUDE + "declare(grad=True)", tmp_path, processes=2)
    assert (exit_code(run), len(run.timings)) == (0, 4)
    assert {(item.clock, len(item.samples)) for item in run.timings} == {("device", 2)}


def test_a_time_from_another_kind_of_card_is_refused(here, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "measure_card", lambda *_: worker.Card("Other A100", None))
    run = measure(PLAIN, tmp_path)
    assert (exit_code(run), run.timings) == (3, ())
    assert "this run's times are from a Other A100" in said(run, "unchecked")[0]


def test_an_op_for_other_cards_is_skipped(here, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_IMPORT_GPU", "h100")
    monkeypatch.setattr(worker, "arch_of", lambda device: "sm_90")
    run = measure(PRELUDE + "declare(gpus=['a100'])", tmp_path)
    assert (run.timings, said(run, "info")) == ((), ["skipped: it is for a100 only"])


def test_rivals_that_take_the_process_down_do_not_cost_the_kernel(here, tmp_path, monkeypatch):
    def timing(op, verdict, *rest, real=times.time_device):
        if len(verdict.subjects) > 1:
            raise RuntimeError("killed")
        real(op, verdict, *rest)

    monkeypatch.setattr(times, "time_device", timing)
    run = measure(PLAIN, tmp_path)
    assert (exit_code(run), timed(run)) == (0, {"kernel"})


def test_every_reading_of_the_device_clock_has_the_card_alone(here, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_LOCK_DIR", str(tmp_path))
    monkeypatch.setattr(callables, "Rule", lambda: QUICK)
    readings = []

    def is_locked():
        [file] = tmp_path.glob("kernelgauge-card-*.lock")
        with file.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def time(clock, trials, real=CudaClock.time):
        readings.append(is_locked())
        return real(clock, trials)

    monkeypatch.setattr(CudaClock, "time", time)
    run = measure(PLAIN, tmp_path, doing := [])
    x = torch.ones(8, device="cuda")
    _, own = callables.time_callable(torch.Tensor.add_, [x, 1], {}, lambda: None)
    assert x.tolist() == [2] * 8
    assert (set(readings), is_locked(), own.clock) == ({True}, False, "device")
    assert sum("waiting for its turn on the card" in text for text in doing) == 2
    flags = [*own.measured.flags, *(flag for item in run.timings for flag in item.flags)]
    assert card.SHARED_CARD not in flags
    assert run.machine.peak_gb_per_s


def test_a_time_beside_another_process_is_flagged(here, tmp_path, monkeypatch):
    monkeypatch.setattr(callables, "Rule", lambda: QUICK)
    answers = iter([False, True] * 3)  # The other process starts during each turn.
    monkeypatch.setattr(card, "stays_busy", lambda uuid: next(answers))
    run = measure(PLAIN, tmp_path)
    assert timed(run)
    assert all(card.SHARED_CARD in timing.flags for timing in run.timings)
    assert run.machine.peak_gb_per_s is None
    assert any(text.startswith("the roofline is not known") for text in said(run, "info"))
    _, own = callables.time_callable(lambda: torch.ones(8, device="cuda"), [], {}, lambda: None)
    assert card.SHARED_CARD in own.measured.flags


def test_the_cpu_never_sees_the_card(tmp_path):
    source = f"""
import os, kernelgauge as kg
with open({str(tmp_path / "seen")!r}, "a") as file:
    print(repr(os.environ.get("CUDA_VISIBLE_DEVICES")), file=file)
kg.op(name="a", kernel=abs, reference=abs)(lambda make: {{}})
"""
    (tmp_path / "ops.py").write_text(source)
    scheduler.bench([OpRef("a", str(tmp_path / "ops.py"))], BenchSettings(device="cpu"))
    assert (tmp_path / "seen").read_text() == "''\n"
