"""Gluon kernels run as PTX, with the checks and the judge that Triton kernels get."""

from pathlib import Path

import pytest
import torch
import triton.language as tl
from checking import cli, kinds, load, search
from locations import INPUTS
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mbarrier
from triton.runtime.errors import OutOfResources

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.model.errors import Unsupported

OPS = INPUTS / "gluon_ops.py"
LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
SHARED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

pytestmark = pytest.mark.usefixtures("cxx")


def text_at(source):
    return Path(source.file).read_text().splitlines()[source.line - 1].strip()


@pytest.mark.parametrize("name", ["fixed_gelu", "fixed_reverse"])
def test_a_right_kernel_passes(name, in_tmp):
    result = search(load(f"{OPS}::{name}"), examples=8, workloads=False, probes=False)
    assert (result.status, result.mode) == ("passed", "emulated")
    assert not [note for note in result.notes if "no exact run" in note]


@pytest.mark.parametrize(
    ("name", "words", "line"),
    [
        ("reads_before_the_copy_ends", "has not been waited for", "x = tile.load(layout)"),
        ("lacks_a_barrier", "with nothing to order the two", "mirrored = gl.load("),
    ],
)
def test_a_race_is_found_at_its_line(name, words, line, in_tmp):
    [failure] = search(load(f"{OPS}::{name}"), workloads=False).failures
    assert failure.finding.kind == "race" and words in failure.finding.message
    assert text_at(failure.finding.source).startswith(line)


def test_a_scaling_by_one_in_ten_thousand_is_found(in_tmp):
    assert kinds(search(load(f"{OPS}::scaled_wrongly"), workloads=False)) == ["mismatch"]


@pytest.mark.long
def test_the_command_judges_a_workload_too(in_tmp):
    code, output = cli("check", f"{OPS}::fixed_gelu", f"{OPS}::scaled_wrongly", "--examples", 20)
    assert code == 1
    assert "PASSED fixed_gelu" in output and "FAILED scaled_wrongly" in output


@pytest.mark.long
def test_bench_counts_and_compiles_it(in_tmp):
    code, output = cli("bench", f"{OPS}::fixed_gelu")
    assert code == 0, output
    assert "8 MiB" in output and "sm_90" in output


@pytest.mark.long
def test_its_mutants_are_compiled_anew(in_tmp):
    code, output = cli("mutate", f"{OPS}::fixed_reverse", "--dtype", "float32", "--mutants", 4)
    assert code == 0, output
    assert "4 of 4 mutants killed" in output


@gluon.jit
def _total(x_ptr, out_ptr, scale: tl.bfloat16, shift: tl.float32):
    total = gl.sum(gl.load(x_ptr + gl.arange(0, 128, LAYOUT)), 0)
    gl.store(out_ptr, total * scale.to(gl.float32) + shift)


def test_scalars_have_their_declared_types_and_lines_are_the_users_own():
    with kg.emulate():
        out = torch.empty(1, device="cuda")
        _total[(1,)](torch.ones(128, device="cuda"), out, 1.5, 2)
        assert out.item() == 194
    with bridge.session("cpu") as session:
        _total[(1,)](torch.ones(128, device="cuda"), out, 1.5, 2)
    assert {line.file for line in session.launches[0].lines} == {__file__}


@gluon.jit
def _in_order(a, b):
    """A sum whose last bits depend on which operand is the thread's own."""
    return (a * 3 + b * 2 + b) / 3


@gluon.jit
def _uneven_total(x_ptr, out_ptr):
    gl.store(out_ptr, gl.reduce(gl.load(x_ptr + gl.arange(0, 64, LAYOUT)), 0, _in_order))


def test_copies_of_a_sum_that_differ_in_their_last_bits_are_no_race():
    x = torch.rand(8, 64, generator=torch.Generator().manual_seed(0))
    with kg.emulate():
        out = torch.empty(1, device="cuda")
        for row in x.cuda():
            _uneven_total[(1,)](row, out)
            torch.testing.assert_close(out[0], row.sum())


@gluon.jit
def _swap(x_ptr, out_ptr):
    at = gl.arange(0, 128, LAYOUT)
    x = gl.load(x_ptr + at)
    gl.store(out_ptr + at, x)
    gl.device_assert(x >= 0, "x is negative")
    gl.store(x_ptr + at, gl.load(out_ptr + 127 - at))


@pytest.mark.parametrize(("sign", "kind"), [(-1, "device_assert"), (1, "race")])
def test_an_assertion_is_checked_and_is_no_barrier(sign, kind):
    with kg.emulate(), pytest.raises(kg.KernelFault) as caught:
        x = sign * torch.arange(1.0, 129.0, device="cuda")
        _swap[(1,)](x, torch.zeros_like(x))
    assert caught.value.kind == kind


def test_a_stray_read_is_found_at_its_line():
    with kg.emulate(), pytest.raises(kg.KernelFault, match=r"reads x_ptr\[100\]") as caught:
        _total[(1,)](torch.ones(100, device="cuda"), torch.empty(1, device="cuda"), 1.5, 2)
    assert text_at(caught.value.source).startswith("total = ")


@gluon.jit
def _staged(x_ptr, STAGES: gl.constexpr):
    at = gl.arange(0, 1024, LAYOUT)
    tiles = gl.allocate_shared_memory(gl.float32, [STAGES, 1024], SHARED)
    tiles.index(STAGES - 1).store(gl.load(x_ptr + at))
    gl.store(x_ptr + at, 2 * tiles.index(STAGES - 1).load(LAYOUT))


def test_shared_memory_is_held_to_the_card_that_is_faked():
    with kg.emulate("h100"):
        x = torch.ones(1024, device="cuda")
        _staged[(1,)](x, 50)
        assert (x == 2).all()
    with kg.emulate("a100"), pytest.raises(OutOfResources):
        _staged[(1,)](x, 50)


_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _tracked(x_ptr, y_ptr, WAITS: gl.constexpr):
    at = gl.arange(0, 128, LAYOUT)
    tile = gl.allocate_shared_memory(gl.float32, [128], SHARED)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    _copy(tile, x_ptr + at)
    async_copy.mbarrier_arrive(barrier)
    mbarrier.arrive(barrier)
    if WAITS:
        mbarrier.wait(barrier, 0)
    gl.store(y_ptr + at, tile.load(LAYOUT))
    mbarrier.invalidate(barrier)


def test_a_copy_that_an_mbarrier_tracks_is_in_flight_until_that_is_waited_for():
    with kg.emulate():
        x, y = torch.arange(128.0, device="cuda"), torch.zeros(128, device="cuda")
        _tracked[(1,)](x, y, True)
        assert torch.equal(x, y)
        with pytest.raises(kg.KernelFault, match="has not been waited for"):
            _tracked[(1,)](x, y, False)


@gluon.jit
def _fenced(x_ptr):
    hopper.fence_async_shared()
    gl.store(x_ptr, 1.0)


def test_what_needs_hopper_is_refused_by_name():
    with kg.emulate(), pytest.raises(Unsupported, match=r"_fenced .* ttng\.fence_async_shared"):
        _fenced[(1,)](torch.ones(1, device="cuda"))
