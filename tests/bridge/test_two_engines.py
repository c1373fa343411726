"""The IR emulator and the PTX engine find the same races between the threads of a Triton kernel."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from locations import FAULTS, ROOT

from kernelgauge import bridge
from kernelgauge.bridge.triton import hooks
from kernelgauge.bridge.triton.launch import TritonCall
from kernelgauge.bridge.triton.ptx_launch import PtxCall
from kernelgauge.model.errors import KernelFault

pytestmark = pytest.mark.usefixtures("cxx")


@triton.jit
def _twice(x_ptr, out_ptr, partners_ptr, WIDTH: tl.constexpr, HOW: tl.constexpr, GAP: tl.constexpr):
    """Each lane touches its own element of x, and then its partner's."""
    lane = tl.arange(0, WIDTH)
    partner = tl.load(partners_ptr + lane)
    value = -1 - lane
    if HOW == "load, store":
        value = tl.load(x_ptr + lane) + WIDTH
    else:
        tl.store(x_ptr + lane, value)
    if GAP == "barrier":
        tl.debug_barrier()
    elif GAP == "reduction":
        value += tl.sum(partner)
    if HOW == "store, load":
        value += tl.load(x_ptr + partner)
    else:
        tl.store(x_ptr + partner, 2 * value)
    tl.store(out_ptr + lane, value)


def outcome(call_type, width, how, gap, distance):
    """The kind of the launch's fault, or else what it has written."""
    x, out = torch.arange(width, dtype=torch.int32), torch.zeros(width, dtype=torch.int32)
    partners = x ^ distance
    with (
        mock.patch.object(hooks, "call_type", return_value=call_type),
        bridge.session("cpu", "a100"),
    ):
        try:
            _twice[(1,)](x, out, partners, width, how, gap, num_warps=4)
        except KernelFault as fault:
            return fault.kind
    return x.tolist(), out.tolist()


@pytest.mark.parametrize("how", ["store, load", "store, store", "load, store"])
@pytest.mark.parametrize(
    ("width", "gap"),
    [
        (128, "nothing"),
        pytest.param(128, "barrier", marks=pytest.mark.long),
        pytest.param(128, "reduction", marks=pytest.mark.long),
        # Two warps hold each element.
        pytest.param(64, "nothing", marks=pytest.mark.long),
        pytest.param(64, "barrier", marks=pytest.mark.long),
    ],
)
def test_races_between_threads(width, gap, how):
    for distance in (0, 1, 32):  # to the same thread, another of its warp, and another warp
        in_ir, in_ptx = (outcome(call, width, how, gap, distance) for call in (TritonCall, PtxCall))
        if (how, gap, distance) == ("load, store", "nothing", 1):
            # Triton keeps a warp's lanes together, which PTX itself does not promise.
            assert in_ir != "race" and in_ptx == "race"
        else:
            assert in_ir == in_ptx, distance
    assert (in_ir == "race") == (gap == "nothing")


@pytest.mark.long
def test_the_script_finds_that_they_agree(in_tmp):
    faults = [FAULTS / f"{name}.py" for name in ("load_add_store_race", "store_tail_unmasked")]
    command = [sys.executable, ROOT / "benchmarks/second_opinion.py", "layer_norm", *faults]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 of 6 rows agree" in done.stdout
