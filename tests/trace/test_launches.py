"""Tracing with no reference."""

import contextlib
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import kernelgauge as kg
from kernelgauge.repro.bundle import read_bundle


@triton.jit
def _root(x_ptr, y_ptr, count, POWER: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count, other=1.0)
    tl.store(y_ptr + at, tl.sqrt(x) if POWER > 0 else 0.5 / tl.sqrt(x), mask=at < count)


_tuned_root = triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (2, 4)], ["count"], restore_value=["y_ptr"]
)(_root)


def root(x, power=1, beyond=0, out=None):
    y = torch.empty_like(x) if out is None else out
    _root[(1,)](x, y, x.numel() + beyond, power, 8)
    return y


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return root(x)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * root(*ctx.saved_tensors, power=-1)


class RootLayer(torch.nn.Module):
    def forward(self, x):
        return Root.apply(x)


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float32, device="cuda")


def test_a_launch_of_the_backward_pass_is_named_by_its_forward_call(traced):
    def program():
        model = torch.nn.Sequential(torch.nn.Identity(), RootLayer())
        model(values(1, 0).requires_grad_()).sum().backward()

    [wrong] = traced(program).findings
    assert (wrong.call, wrong.is_backward, wrong.site.module) == (2, True, "1 (RootLayer)")


def test_the_bundle_has_an_overwritten_input_as_it_was_and_no_more_of_its_storage(traced):
    def program():
        data = torch.arange(-9000.0, 9000.0, device="cuda")
        root(data[8999:9002], out=data[8999:9002])

    [wrong] = traced(program).findings
    [inputs] = read_bundle(Path(wrong.failure.bundle)).sample.steps
    assert inputs["x_ptr"].tolist() == [-1, 0, 1]
    assert inputs["x_ptr"].untyped_storage().nbytes() < 1024


def test_a_nan_from_elsewhere_is_a_note(traced):
    result = traced(lambda: [root(values(1, float("nan"))) for _ in range(3)])
    assert (result.exit_code, result.judged) == (0, {"_root": 3})
    assert len(result.notes) == 1 and "call 1 of _root" in result.notes[0]


def test_an_autotuners_timing_runs_are_no_calls(traced):
    def program():
        for last in (4, 9, -1):
            x = values(1, last)
            _tuned_root[(1,)](x, x, 2, 1)

    [wrong] = traced(program).findings
    assert wrong.call == 3


def test_only_the_picked_launches_are_judged(traced):
    def program():
        for _ in range(9):
            root(values(-1))

    assert traced(program, spans=((4, None),)).findings[0].call == 4
    assert traced(program, skip=("_r*",)).exit_code == 3


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("own_emulation", [False, True])
def test_a_fault_of_memory_stops_a_script_that_catches_it(traced, own_emulation):
    def program():
        with kg.emulate() if own_emulation else contextlib.nullcontext():
            root(values(1, 2))
            with contextlib.suppress(Exception):
                root(values(1, 2), beyond=1)

    [wrong] = traced(program).findings
    assert (wrong.call, wrong.failure.finding.kind) == (2, "out_of_bounds")
    assert wrong.failure.bundle


def test_a_launch_in_a_graph_is_never_passed_unseen(traced, device):
    def program():
        x, y, graph = values(1, 4), values(0, 0), torch.cuda.CUDAGraph()
        root(x, out=y)
        with torch.cuda.graph(graph):
            root(x, out=y)
        x.fill_(-1)
        graph.replay()

    assert traced(program).exit_code == {"cpu": 1, "cuda": 3}[device]
