import collections

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from emulated import launch, pointer, prepare

from kernelgauge.engines import ttir
from kernelgauge.engines.core import races
from kernelgauge.engines.ttir import launcher
from kernelgauge.model.errors import KernelFault

READ, WRITE, ADD = range(3)


@triton.jit
def _scripted(script_ptr, cells_ptr, seen_ptr, steps):
    """Each step of each program reads, writes or adds to two runs of cells."""
    lane, pair = tl.arange(0, 4)[None, :], tl.arange(0, 2)[:, None]
    for step in range(steps):
        at = tl.program_id(0) * steps + step
        entry = script_ptr + at * 8
        kind, value = tl.load(entry), tl.load(entry + 1)
        cells = cells_ptr + tl.load(entry + 2 + pair) + lane
        live = (lane >= tl.load(entry + 4 + pair)) & (lane < tl.load(entry + 6 + pair))
        if kind == 0:
            tl.store(seen_ptr + at, tl.sum(tl.load(cells, live, 100)))
        elif kind == 1:
            tl.store(cells, value, live)
        else:
            tl.atomic_add(cells, value, live)


def random_script(random):
    """Programs keep mostly to cells of their own. Every write brings a new value."""
    programs, steps = random.integers(2, 7), random.integers(1, 14)
    script = np.zeros((programs, steps, 8), np.int32)
    script[..., 0] = random.choice(3, (programs, steps), p=random.dirichlet([0.7] * 3))
    script[..., 1] = 1000 * (1 + np.arange(programs * steps).reshape(programs, steps)) ** 2 + 1
    own = random.permutation(programs)[:, None, None] * 10 + random.integers(
        0, 7, (programs, steps, 2)
    )
    strays = random.random(own.shape) < 1.5 / own.size
    script[..., 2:4] = np.where(strays, random.integers(0, 57, own.shape), own)
    script[..., 4:6] = random.random(own.shape) < random.choice([0, 0.3])
    script[..., 6:8] = random.integers(random.choice([0, 4]), 5, own.shape)
    return script


def interpret(script):
    """One element at a time: whether there is a race, the cells, and what each read saw."""
    cells, seen = np.zeros(60, np.int32), np.zeros(script.shape[:2], np.int32)
    uses = collections.defaultdict(set)
    for program, step in np.ndindex(seen.shape):
        kind, value, *rest = script[program, step]
        runs = zip(rest[:2], rest[2:4], rest[4:], strict=True)
        touched = [start + lane for start, low, high in runs for lane in range(low, high)]
        if kind == READ:
            seen[program, step] = cells[touched].sum() + 100 * (8 - len(touched))
        for cell in touched:
            uses[cell].add((program, kind))
            cells[cell] = (cells[cell], value, cells[cell] + value)[kind]
    racy = any(
        p != q and (a != b or a == WRITE)
        for users in uses.values()
        for p, a in users
        for q, b in users
    )
    return racy, cells, seen


@pytest.mark.parametrize("batch_elements", [8, 16, 1000])
@pytest.mark.parametrize("recent", [1, races._RECENT])
def test_verdicts_and_values_match_an_elementwise_model(batch_elements, recent, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_ELEMENTS", batch_elements)
    monkeypatch.setattr(races, "_RECENT", recent)
    kernel, _ = prepare(_scripted, *[torch.zeros(1, dtype=torch.int32)] * 3, 2)
    random, verdicts = np.random.default_rng([batch_elements, recent]), []
    for _ in range(80):
        script = random_script(random)
        racy, *expected = interpret(script)
        cells, seen = (torch.zeros(array.shape, dtype=torch.int32) for array in expected)
        args = [pointer("", tensor) for tensor in (torch.from_numpy(script), cells, seen)]
        verdicts.append(racy)
        if racy:
            with pytest.raises(KernelFault, match="nothing orders the two"):
                ttir.launch(kernel, script.shape[:1], [*args, script.shape[1]])
        else:
            ttir.launch(kernel, script.shape[:1], [*args, script.shape[1]])
            assert [cells.tolist(), seen.tolist()] == [array.tolist() for array in expected]
    assert 15 < sum(verdicts) < 65


@triton.jit
def _touch(x_ptr, out_ptr, period, HOW: tl.constexpr):
    pid, lane = tl.program_id(0), tl.arange(0, 8)
    at = pid % period * 8 + lane
    if HOW == "own value":
        tl.store(x_ptr + at, pid)
    elif HOW == "same value":
        tl.store(x_ptr + at, at)
        tl.store(out_ptr + pid * 8 + lane, tl.load(x_ptr + at))
    elif HOW == "in place":
        tl.store(x_ptr + at, tl.load(x_ptr + at) + 1)
    elif HOW == "one cell":
        tl.store(x_ptr, tl.load(x_ptr) + 1)
    elif HOW == "alias":
        tl.store(out_ptr + at, tl.load(x_ptr + (at + 8) % (period * 8)) + 1)
    elif HOW == "first clears":
        if pid == 0:
            tl.store(x_ptr, 0)
        tl.atomic_add(x_ptr, 1)
    elif HOW == "some write":
        if pid < period:
            tl.store(x_ptr, 5)
        tl.store(out_ptr + 1 + pid, tl.load(x_ptr))
    elif HOW == "bytes":
        tl.store(x_ptr + at, at)
        tl.store(x_ptr.to(tl.pointer_type(tl.int8)) + pid * 32 + period // 8 * 32, 77)


@pytest.fixture(params=[8, 24, 1000])
def any_batch_size(request, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_ELEMENTS", request.param)


@pytest.mark.usefixtures("any_batch_size")
@pytest.mark.parametrize(
    ("how", "period"),
    [
        ("own value", 6),
        ("in place", 6),
        ("one cell", 7),
        ("alias", 7),
        ("first clears", 7),
        ("some write", 6),
        ("bytes", 8),
    ],
)
def test_races(how, period):
    x = torch.zeros(64, dtype=torch.int32)
    with pytest.raises(KernelFault) as caught:
        launch(_touch, (7,), x, x, period, HOW=how)
    assert caught.value.kind == "race"


@pytest.mark.usefixtures("any_batch_size")
@pytest.mark.parametrize(
    ("how", "period"),
    [
        ("own value", 7),
        ("same value", 2),
        ("in place", 7),
        ("alias", 7),
        ("some write", 7),
        ("bytes", 7),
    ],
)
def test_no_races(how, period):
    x, out = torch.zeros(2, 64, dtype=torch.int32)
    launch(_touch, (7,), x, out, period, HOW=how)
    assert x.any() or out.any()


def test_a_race_between_the_ends_of_a_large_launch_names_both():
    x = torch.zeros(8 * 70_000, dtype=torch.int32)
    with pytest.raises(
        KernelFault, match=r"which program \(0, 0, 0\) writes with another"
    ) as caught:
        launch(_touch, (70_001,), x, x, 70_000, HOW="own value")
    assert (caught.value.program, caught.value.argument, caught.value.offset) == (
        (70_000, 0, 0),
        "x_ptr",
        0,
    )
