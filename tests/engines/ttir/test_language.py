"""Whole kernels, through Triton's front end."""

import pytest
import torch
import triton
import triton.language as tl
from emulated import launch, prepare
from language_samples import SAMPLES

from kernelgauge import bridge
from kernelgauge.engines import ttir
from kernelgauge.engines.ttir import launcher

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


def assert_close(actual, expected):
    slack = {"rtol": 1e-5, "atol": 2e-5} if actual.is_floating_point() else {}
    torch.testing.assert_close(actual.cpu(), expected.cpu(), **slack)


@pytest.mark.parametrize("batch_elements", [1, 100, launcher.BATCH_ELEMENTS])
@pytest.mark.parametrize("name", SAMPLES)
def test_sample_at_any_batch_size(name, batch_elements, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_ELEMENTS", batch_elements)
    with bridge.emulate():
        assert_close(*SAMPLES[name]())


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_hardware_agrees(name):
    on_hardware, _ = SAMPLES[name]()
    with bridge.session("cpu"):
        emulated, _ = SAMPLES[name]()
    assert_close(emulated, on_hardware)


@triton.jit
def _block_copy(x_ptr, out_ptr, rows, cols):
    corner = (tl.program_id(0) * 8, 0)
    source = tl.make_block_ptr(x_ptr, (rows, cols), (cols, 1), corner, (8, 16), (1, 0))
    target = tl.make_block_ptr(out_ptr, (rows, cols), (1, rows), corner, (8, 16), (0, 1))
    for _ in range(0, cols, 16):
        tl.store(target, tl.load(source, boundary_check=(0, 1)), boundary_check=(0, 1))
        source, target = source.advance((0, 16)), target.advance((0, 16))


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
@pytest.mark.skipif(VERSION >= (3, 9), reason="Triton 3.9 has no block pointers")
def test_block_pointers():
    x, out = torch.randn(21, 37), torch.zeros(37, 21)
    launch(_block_copy, (3,), x, out, 21, 37)
    assert out.equal(x.T)


@triton.jit
def _report_ids(out_ptr):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    at = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out_ptr + at, 100 * z + 10 * y + x)


@pytest.mark.parametrize("batch_elements", [1, 2, 4, 7, 100])
def test_program_ids(batch_elements, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_ELEMENTS", batch_elements)
    out = torch.zeros(30, dtype=torch.int32)
    launch(_report_ids, (3, 2, 5), out)
    assert out.tolist() == [
        100 * z + 10 * y + x for z in range(5) for y in range(2) for x in range(3)
    ]


@triton.jit
def _noise(out_ptr, seed):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + at, tl.rand(seed, at))
    tl.store(out_ptr + 65536 + at, tl.randn(seed, at))


def test_random_numbers_have_their_distributions():
    out = torch.zeros(2, 65536)
    launch(_noise, (64,), out, 7)
    assert out[0].min() >= 0 and out[0].max() < 1
    assert out.mean(1).tolist() == pytest.approx([0.5, 0], abs=0.02)
    assert out.var(1).tolist() == pytest.approx([1 / 12, 1], rel=0.03)


@triton.jit
def _talk(x_ptr):
    tl.device_print("x", tl.load(x_ptr + tl.program_id(0) * 2 + tl.arange(0, 2)))


def test_device_print(capsys):
    launch(_talk, (2,), torch.arange(4.0))
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[-1]) == (4, "pid (1, 0, 0) idx (1) x: 3.000000")


@triton.jit
def _rarely(out_ptr):
    if tl.program_id(0) == 5:
        clock = tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1)
        tl.store(out_ptr, clock)


def test_lines_that_no_program_reaches_are_not_counted_or_refused():
    kernel, args = prepare(_rarely, torch.zeros(1, dtype=torch.int32))
    missed = kernel.lines - ttir.launch(kernel, (5,), args).lines_reached
    first = _rarely.fn.__code__.co_firstlineno
    assert sorted(line.line - first for line in missed) == [3, 4]
    assert kernel.writes == {0}
