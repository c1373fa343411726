"""Programs that wait for one another, and loops that do not end."""

import pytest
import torch
import triton
import triton.language as tl
from emulated import launch, unwritten

from kernelgauge.engines.core import ordering
from kernelgauge.engines.ttir import launcher, watchdog
from kernelgauge.model.errors import KernelFault


def zeros(count):
    return torch.zeros(count, dtype=torch.int32)


def kind_of_fault(*args, **constants):
    with pytest.raises(KernelFault) as caught:
        launch(*args, **constants)
    return caught.value.kind


@triton.jit
def _locked(locks_ptr, out_ptr, FLAW: tl.constexpr):
    lock = locks_ptr + (tl.program_id(0) % 2 if FLAW == "two locks" else 0)
    while tl.atomic_cas(lock, 0, 1, sem="relaxed" if FLAW == "no acquire" else "acquire") == 1:
        pass
    total = tl.load(out_ptr) + 1
    if FLAW == "early unlock":
        tl.atomic_xchg(lock, 0)
    tl.store(out_ptr, total)
    if FLAW == "plain unlock":
        tl.store(lock, 0)
    elif FLAW != "early unlock" and FLAW != "no unlock":
        tl.atomic_xchg(lock, 0, sem="relaxed" if FLAW == "no release" else "release")


@pytest.mark.parametrize("flaw", ["", "plain unlock"])
def test_a_correct_lock_raises_no_alarm(flaw):
    out = zeros(1)
    assert launch(_locked, (50,), zeros(2), out, FLAW=flaw).notes == ()
    assert out.item() == 50


@pytest.mark.parametrize("flaw", ["two locks", "no acquire", "no release", "early unlock"])
def test_a_flawed_lock_is_a_race(flaw):
    assert kind_of_fault(_locked, (4,), zeros(2), zeros(1), FLAW=flaw) == "race"


def test_a_lock_that_is_never_dropped_is_a_hang():
    assert kind_of_fault(_locked, (200,), zeros(2), zeros(1), FLAW="no unlock") == "hang"


def test_race_checks_say_when_they_are_off(monkeypatch):
    monkeypatch.setattr(ordering, "MOST_EPOCHS", 10)
    out = zeros(1)
    (note,) = launch(_locked, (50,), zeros(2), out, FLAW="").notes
    assert "Race checks were off" in note and out.item() == 50


@triton.jit
def _chain(flags_ptr, sums_ptr, HOW: tl.constexpr):
    """As in stream-K, each program needs the result of a later one."""
    pid = tl.program_id(0)
    total = pid
    if pid + 1 < tl.num_programs(0):
        if HOW == "atomic":
            while tl.atomic_add(flags_ptr + pid + 1, 0) == 0:
                pass
        else:
            while tl.load(flags_ptr + pid + 1, cache_modifier=".cv", volatile=True) == 0:
                pass
        total += tl.load(sums_ptr + pid + 1)
    tl.store(sums_ptr + pid, total)
    if HOW == "volatile":
        tl.store(flags_ptr + pid, 1)
    else:
        tl.atomic_xchg(flags_ptr + pid, 1)


@pytest.mark.parametrize("how", ["atomic", "volatile"])
def test_waiting_for_a_later_program(how):
    sums = unwritten(20, dtype=torch.int32)
    launch(_chain, (20,), zeros(20), sums, HOW=how)
    assert sums.tolist() == [sum(range(pid, 20)) for pid in range(20)]


@pytest.mark.skipif(not hasattr(tl, "atomic_poll"), reason="new in Triton 3.9")
def test_polling():
    @triton.jit
    def poll(flags_ptr, out_ptr):
        if tl.program_id(0) == 0:
            tl.atomic_poll(flags_ptr, 1)
            never = tl.atomic_poll(flags_ptr + 1, 1, timeout_ns=1000)
            tl.store(out_ptr, tl.load(out_ptr + 1) + tl.atomic_load(flags_ptr) + 100 * never)
        else:
            tl.store(out_ptr + 1, 6)
            tl.atomic_store(flags_ptr, 1)

    out = zeros(2)
    launch(poll, (2,), zeros(2), out)
    assert out.tolist() == [7, 6]
    assert kind_of_fault(poll, (1,), zeros(2), out) == "hang"


def test_waiting_for_more_programs_than_a_gpu_holds_is_a_hang(monkeypatch):
    monkeypatch.setattr(launcher, "_most_resident", lambda options: 8)
    assert kind_of_fault(_chain, (20,), zeros(20), zeros(20), HOW="atomic") == "hang"


@triton.jit
def _last_one_sums(count_ptr, parts_ptr, out_ptr, BARRIER: tl.constexpr, SEM: tl.constexpr):
    tl.store(parts_ptr + tl.program_id(0), tl.program_id(0))
    arrived = tl.atomic_add(count_ptr, 1, sem=SEM) + 1
    if BARRIER:
        while arrived < 16:
            arrived = tl.atomic_add(count_ptr, 0, sem=SEM)
    if arrived == 16:
        tl.store(out_ptr, tl.sum(tl.load(parts_ptr + tl.arange(0, 16))))


@pytest.mark.parametrize("barrier", [False, True])
def test_a_counter_orders_programs_unless_it_is_relaxed(barrier):
    out = zeros(1)
    launch(_last_one_sums, (16,), zeros(1), zeros(16), out, BARRIER=barrier, SEM="acq_rel")
    assert out.item() == 120
    args = (zeros(1), zeros(16), out)
    assert kind_of_fault(_last_one_sums, (16,), *args, BARRIER=barrier, SEM="relaxed") == "race"


@triton.jit
def _loop(x_ptr, end, step, HOW: tl.constexpr):
    at = 0
    if HOW == "while":
        while at != end:
            at += step
    elif HOW == "flag":
        done = False
        while not done:
            at += step
            done = at >= end
    elif HOW == "for":
        for _ in range(0, end, step):
            at += tl.load(x_ptr) * 0 + step
    elif HOW == "search":
        while tl.load(x_ptr + at) == 0:
            at += step
    elif HOW == "busy wait":
        while tl.atomic_add(x_ptr, 0) == 0:
            tl.atomic_add(x_ptr + 1, 1)
    elif HOW == "store":
        while tl.load(x_ptr) == 0:
            at += 1
            tl.store(x_ptr + 1, at)
    tl.store(x_ptr, at)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(watchdog, "STEP_BUDGET", 1000)


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize(
    ("how", "end", "step"),
    [
        ("while", 5, 0),
        ("while", 5, 2),
        ("while", 2**31 - 1, 2),
        ("flag", 5, -2),
        ("for", 5, 0),
        ("for", 2**31 - 1, 2),
        ("search", 0, 0),
        ("busy wait", 0, 0),
        ("store", 0, 0),
    ],
)
def test_endless_loops_are_stopped(how, end, step):
    assert kind_of_fault(_loop, (1,), zeros(1 << 20), end, step, HOW=how) == "hang"


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("how", ["while", "flag", "for", "search"])
def test_long_loops_outlast_the_budget(how):
    x = zeros(4001)
    x[4000] = 7
    launch(_loop, (1,), x, 4000, 2, HOW=how)
    assert x[0] == 4000
