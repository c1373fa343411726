"""A race between threads is found in whichever trip and program it lies."""

import pytest
import torch
import triton
import triton.language as tl

from kernelgauge import bridge
from kernelgauge.engines.ttir.threads import watch
from kernelgauge.model.errors import KernelFault

WIDTH = tl.constexpr(128)
NEVER = -7


@triton.jit
def _partner(partners_ptr, trip, racing_trip, racing_program):
    """Each lane's own element, but for one trip of one program. The compiler cannot tell."""
    is_racing = (trip == racing_trip) & (tl.program_id(0) == racing_program)
    return tl.load(partners_ptr + is_racing.to(tl.int32) * WIDTH + tl.arange(0, WIDTH))


@triton.jit(do_not_specialize=["trips", "racing_trip", "racing_program"])
def _looping(x_ptr, partners_ptr, trips, racing_trip, racing_program, HOW: tl.constexpr):
    lane, row = tl.arange(0, WIDTH), x_ptr + tl.program_id(0) * WIDTH
    total = tl.zeros((WIDTH,), tl.float32)
    for trip in range(trips):
        partner = _partner(partners_ptr, trip, racing_trip, racing_program)
        if HOW == "stores":
            tl.store(row + partner, total + trip + 2)
        elif HOW == "masked loads":
            total += tl.load(row + partner, mask=lane != trip % WIDTH, other=0.0)
        else:
            total += tl.load(row + partner)
        if HOW == "loads and stores":
            tl.store(row + lane, total * 0 + trip + 2)
    if HOW == "loads" or HOW == "masked loads":
        tl.store(row + lane, total + 1)


def run(how, trips, racing_trip, programs=3, racing_program=2, partners=None):
    lanes = torch.arange(128, dtype=torch.int32)
    partners = torch.stack([lanes, lanes ^ 64 if partners is None else partners])
    with bridge.session("cpu", "h100") as session:
        x = torch.ones(programs, 128)
        _looping[(programs,)](x, partners, trips, racing_trip, racing_program, how, num_warps=4)
    return session


@pytest.mark.parametrize("how", ["stores", "loads", "masked loads", "loads and stores"])
@pytest.mark.parametrize("trips", [7, 40, 1000])
def test_any_trip(how, trips):
    for racing_trip in (0, trips // 2, trips - 1):
        with pytest.raises(KernelFault, match=r"\(2, 0, 0\).*another of its threads"):
            run(how, trips, racing_trip)
    assert run(how, trips, NEVER).launches[0].races_checked


@pytest.mark.parametrize("program", [0, 613, 2499])
def test_any_program(program):
    with pytest.raises(KernelFault, match=rf"\({program}, 0, 0\).*another of its threads"):
        run("loads and stores", 7, 5, programs=2500, racing_program=program)


def test_any_of_the_lanes_that_read_one_element():
    with pytest.raises(KernelFault, match="another of its threads"):
        run("loads", 7, 3, partners=torch.arange(128, dtype=torch.int32) % 32)


def test_loads_by_the_same_warp_are_no_race():
    run("loads", 40, 20, partners=torch.arange(128, dtype=torch.int32) ^ 1)


@pytest.mark.parametrize(("bound", "value"), [("_MOST_BYTES", 8192), ("_HIDDEN_LOOKS", 0)])
def test_a_launch_beyond_a_bound_is_not_claimed_as_checked(bound, value, monkeypatch):
    monkeypatch.setattr(watch, bound, value)
    session = run("masked loads", 40, 0)
    assert not session.launches[0].races_checked
    assert "were not ruled out" in session.gaps[0]


def test_a_race_after_the_first_accesses_are_forgotten(monkeypatch):
    monkeypatch.setattr(watch, "_MOST_BYTES", 8192)
    assert run("loads and stores", 40, NEVER).launches[0].races_checked
    with pytest.raises(KernelFault, match="another of its threads"):
        run("loads and stores", 40, 39)
