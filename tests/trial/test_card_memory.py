"""The memory that other processes hold on a card decides no verdict."""

import fcntl
import gc
import queue
import threading

import pytest
import torch
from card_jobs import CARD, double, hold_all_memory, search_on_card
from checking import declare
from host_kernels import add_one

import kernelgauge as kg
from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.settings import CheckSettings
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case
from kernelgauge.model.errors import is_out_of_memory
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.workloads import values as workload_values
from kernelgauge.trial.workloads.cap import Cap
from kernelgauge.workers import device_lock, pool

pytestmark = pytest.mark.usefixtures("in_tmp")

SIZES = {"n": kg.size(1, 8)}


@pytest.fixture(autouse=True)
def own_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_LOCK_DIR", str(tmp_path))


def is_alone():
    return device_lock._lock_of(CARD)._mode == fcntl.LOCK_EX


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA driver error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasSgemm(handle)`", False),
        ("out of resource: shared memory", False),
    ],
)
def test_the_forms_of_a_failed_allocation(text, expected):
    wrapped = ValueError("the launch failed")
    wrapped.__context__ = RuntimeError(text)
    assert is_out_of_memory(wrapped.__context__) == is_out_of_memory(wrapped) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("even_alone", [False, True])
@pytest.mark.parametrize("starved", ["builder", "reference", "kernel", "select", "property"])
def test_a_trial_that_runs_out_of_memory_is_tried_alone(starved, even_alone, monkeypatch):
    def allocating(who, value):
        if who == starved and (even_alone or not is_alone()):
            raise RuntimeError("CUDA error: out of memory")
        return value

    monkeypatch.setattr(gc, "collect", lambda: 0)  # It would take most of this test's time.
    op = declare(
        lambda x: allocating("kernel", x * 2),
        lambda x: allocating("reference", x * 2),
        lambda make, n: allocating("builder", {"x": make.tensor(n)}),
        params=SIZES,
        select=lambda result, _: allocating("select", result),
        properties=[lambda *_: allocating("property", True)],
        workloads=[{"n": 16}],
    )
    result = search_on_card(op, examples=2, workloads=starved == "kernel")
    assert result.status == ("unchecked" if even_alone else "passed")
    assert not even_alone or "out of memory" in result.unchecked[0]


@pytest.mark.gpu
@pytest.mark.parametrize("starved_call", [2, 3])
def test_a_lack_of_memory_in_an_extra_call_is_not_overlooked(starved_call, monkeypatch):
    """The second call is the one with no launches, and the third a repeat."""
    calls = []

    def kernel(x):
        calls.append(is_alone())
        if len(calls) == starved_call:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return add_one(x)

    monkeypatch.setattr(gc, "collect", lambda: 0)
    op = declare(kernel, lambda x: x + 1, params=SIZES, must_launch=True)
    runner = CaseRunner(op, torch.float32, CheckSettings(device="cuda"), lambda: None)
    trial = runner.run(Case({"n": 4}, torch.float32), Effort.SURE)
    assert not (trial.findings or trial.unchecked)
    assert calls.index(True) == starved_call


@pytest.mark.gpu
def test_a_large_workload_has_the_card_alone(monkeypatch):
    alone_at = {}

    def kernel(x):
        alone_at[len(x)] = is_alone()
        return x * 2

    monkeypatch.setattr(workload_values, "_LEAST_LIMIT", 1 << 16)
    op = declare(kernel, double, params=SIZES, workloads=[{"n": 16}, {"n": 4096}])
    assert search_on_card(op, examples=2).status == "passed"
    assert [size for size, alone in alone_at.items() if alone] == [4096]


@pytest.mark.gpu
def test_with_no_room_for_a_context_an_op_is_unchecked(monkeypatch):
    def no_context(device):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "mem_get_info", no_context)
    monkeypatch.setattr(torch.cuda, "synchronize", no_context)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    result = search_on_card(declare(double, double, params=SIZES, workloads=[{"n": 16}]))
    assert result.status == "unchecked" and "out of memory" in result.unchecked[0]


@pytest.mark.gpu
@pytest.mark.stand_in
def test_a_worker_that_is_starved_by_another_waits_its_turn(tmp_path):
    torch.cuda.empty_cache()
    news, failures = queue.Queue(), []

    def neighbour():
        news.put(pool.run_one(hold_all_memory, tmp_path, on_progress=lambda _, m: news.put(m)))

    def kernel(x):
        try:
            torch.empty(64 << 20, dtype=torch.int8, device=x.device)
        except torch.OutOfMemoryError as error:
            failures.append(str(error))
            raise
        return x * 2

    threading.Thread(target=neighbour, daemon=True).start()
    assert news.get() == "full"
    cap = Cap.on(Platform(CARD), None, is_emulated=False)
    try:
        assert cap.within_free_memory(CARD).most_bytes <= 16 << 20
        result = search_on_card(declare(kernel, double, params=SIZES), examples=2)
    finally:
        with device_lock.exclusive(CARD):  # This ends the neighbour, whatever has happened.
            pass
    assert result.status == "passed" and failures
    assert news.get() == 0  # The neighbour has given its cache back.
    assert cap.within_free_memory(CARD) == cap
