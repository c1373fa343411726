"""The GPU path of `bench`, run in this process on CPU tensors with a stand-in for the card."""

import re
import time
from dataclasses import dataclass

import pytest
from fake_device import FakeDevice

from kernelgauge.generate.build import build_workload
from kernelgauge.model.findings import Kind
from kernelgauge.runner.bench import scheduler, times, verify, worker
from kernelgauge.runner.bench.plan import BenchSettings
from kernelgauge.runner.bench.spot_check import SpotCheck, at_workload
from kernelgauge.runner.process.isolation import Lost
from kernelgauge.runner.process.targets import discover
from kernelgauge.timing.measure import CACHED_OUTPUT
from kernelgauge.timing.roofline import Roofline
from kernelgauge.timing.stopping import Rule

DECLARATION = """
import torch
import kernelgauge as kg

memo = {}

def cached(x):
    return memo.setdefault(x.data_ptr(), x.detach() * 2) if len(x) == 100 else x * 2

def wrong_when_large(x):
    return x * (2 if len(x) < 100 else 3)

def hungry(x):
    if len(x) == 100:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return x * 2

@kg.op(
    kernel=lambda x: x + x,
    reference=lambda x: x * 2,
    baselines={"cached": cached, "hungry": hungry, "wrong": wrong_when_large},
    params={"n": kg.size(1, 8)},
    dtypes=[torch.float32],
    workloads=[{"n": 100}],
)
def double(make, n):
    return {"x": make.tensor(n, grad=True)}
"""


@dataclass
class Card(FakeDevice):
    card: str = "Fake H100"
    spoilt_by_capture: bool = False

    def seconds_of(self, trial):
        trial.run()
        return 1e-6

    def now(self):
        return time.perf_counter()

    def capture(self, trial):
        if self.spoilt_by_capture:
            raise RuntimeError("operation failed due to a previous error during capture")
        return None

    def roofline(self):
        return Roofline(3e12, {"float32": 4e14}, 50 << 20)


def in_this_process(work, jobs, on_progress=None, wanted=lambda job: True, **options):
    for job in filter(wanted, jobs):
        try:
            yield job, work(job, lambda message, job=job: on_progress(job, message))
        except RuntimeError as error:
            yield job, Lost(Kind.EXCEPTION, str(error))


def on_cpu(function):
    def call(*arguments):
        if function is at_workload and re.search("cached|hungry", str(arguments[-1])):
            return SpotCheck(arguments[0].ledger)  # as if their faults showed only in timing
        return function(*("cpu" if argument == "cuda" else argument for argument in arguments))

    return call


@pytest.fixture
def card(monkeypatch):
    card = Card(state={"driver": "580", "sm_mhz": "1980"})
    monkeypatch.setattr(scheduler, "run_jobs", in_this_process)
    monkeypatch.setattr(worker, "cap_memory", lambda: None)
    monkeypatch.setattr(worker, "hide_cards", lambda: None)
    for name in ("_on_small_cases", "at_workload"):
        monkeypatch.setattr(verify, name, on_cpu(getattr(verify, name)))
    monkeypatch.setattr(times, "cuda_clock", lambda: card)
    monkeypatch.setattr(times, "build_workload", lambda *given: build_workload(*given[:3], "cpu"))
    return card


def measure(declaration, folder):
    (folder / "ops.py").write_text(declaration)
    settings = BenchSettings(device="cuda", processes=2, rule=Rule(warm_at_least_s=0))
    return scheduler.bench(discover([str(folder / "ops.py")]), settings)


@pytest.mark.parametrize(
    "kernel",
    ["wrong_when_large", "lambda x: x + (x if len(x) < 100 else x.detach())"],
    ids=["forward", "backward"],
)
def test_a_kernel_that_is_wrong_only_at_the_workload_gets_no_time(kernel, card, tmp_path):
    run = measure(DECLARATION.replace("lambda x: x + x", kernel), tmp_path)
    assert (scheduler.exit_code(run), run.timings) == (1, ())


@pytest.mark.parametrize("spoilt", [False, True], ids=["healthy", "spoilt by a capture"])
def test_all_subjects_and_passes_get_device_times(spoilt, card, tmp_path):
    card.spoilt_by_capture = spoilt
    run = measure(DECLARATION, tmp_path)

    assert scheduler.exit_code(run) == 0
    assert {(one.subject, one.phase): one.flags for one in run.timings} == {
        ("kernel", "forward"): (),
        ("kernel", "backward"): (),
        ("reference", "forward"): (),
        ("reference", "backward"): (),
        ("cached", "forward"): (CACHED_OUTPUT,),
    }
    assert {(one.clock, len(one.samples), one.peak_memory) for one in run.timings} == {
        ("device", 2, 4096)
    }
    wrong, hungry = (note.message for note in run.notes)
    assert hungry == "hungry was not timed in the forward pass: out of memory"
    assert wrong.startswith("wrong was not timed: result: 100 of 100 elements wrong")
    assert (run.machine.gpu, run.machine.state) == ("Fake H100", {"sm_mhz": "1980"})


def test_a_time_from_another_kind_of_card_is_refused(card, tmp_path, monkeypatch):
    other = worker.Card("Fake A100", card.roofline())
    monkeypatch.setattr(scheduler, "measure_card", lambda *_: other)
    run = measure(DECLARATION, tmp_path)
    assert (scheduler.exit_code(run), run.timings) == (3, ())
    assert any("this run's times are from a Fake A100" in note.message for note in run.notes)


def test_rivals_that_take_the_process_down_do_not_cost_the_kernel(card, tmp_path, monkeypatch):
    def timing(op, cell, names, *rest, real=times.time_device):
        if len(names) > 1:
            raise RuntimeError("killed")
        real(op, cell, names, *rest)

    monkeypatch.setattr(times, "time_device", timing)
    run = measure(DECLARATION, tmp_path)
    assert (scheduler.exit_code(run), {one.subject for one in run.timings}) == (0, {"kernel"})
