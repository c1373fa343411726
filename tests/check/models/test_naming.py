"""Which module `kg.assert_modules_match` names, and what it tells of a pass."""

import types

import pytest
import torch
from small_models import (
    Block,
    FusedSilu,
    KernelNorm,
    blocks,
    failure,
    fused_silu,
    rows,
    stack_of_norms,
    twins,
)
from torch import nn
from torch.nn import functional

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_first_wrong_kernel_is_named(device):
    report = kg.assert_modules_match(*stack_of_norms("", device))
    assert report.judged == ["1.0", "2.0"]
    assert failure(*stack_of_norms("eps", device)).startswith("1.0: KernelNorm is wrong\n")


def test_it_works_inside_the_emulator():
    with kg.emulate():
        assert failure(*stack_of_norms("eps", "cuda")).startswith("1.0: ")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stray_access_is_named(device):
    message = failure(*stack_of_norms("stray", device))
    assert message.startswith("1.0: ") and "out_of_bounds" in message


def test_a_kernel_that_cuts_the_graph_is_wrong_only_where_gradients_are_wanted():
    patched, plain, ids = stack_of_norms("", blocks=1)
    patched.requires_grad_(True)
    assert failure(patched, plain, ids).startswith("1.0: KernelNorm is wrong in the backward pass")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert kg.assert_modules_match(patched, plain, ids).judged == ["1.0"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fault_in_backward_is_named(device):
    patched, plain = (model.to(device) for model in blocks("", "backward", "forward"))
    message = failure(patched, plain, rows().to(device))
    assert message.startswith("1.act: FusedSilu is wrong in the backward pass")


def test_upstream_gradients_are_the_models_own():
    patched, plain = blocks("large upstream")
    kg.assert_modules_match(patched, plain, rows())
    for model in (patched, plain):
        model[0].down.weight.data *= 1e4
    assert failure(patched, plain, rows()).startswith("0.act: ")


def test_the_report_lists_the_modules_that_round_most():
    patched, plain = (model.bfloat16() for model in blocks("", ""))
    report = kg.assert_modules_match(patched, plain, rows(dtype=torch.bfloat16))
    assert {row.path for row in report.rounding} == {"0.act", "1.act"}
    first, second = report.rounding
    assert 0.02 > first.error >= second.error > second.reference_error > 0
    assert {"0.up", "0", "<root>"} <= set(report.same)
    assert first.path in str(report).splitlines()[2]


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_parents_own_code_is_blamed_on_the_parent(fault):
    patched, plain = blocks("", "")

    def forward(self, x):
        return x + self.down(fused_silu(self.up(x), fault))

    patched[1].forward = types.MethodType(forward, patched[1])
    assert failure(patched, plain, rows()).startswith("1: Block is wrong")


def test_a_parent_that_passes_wrong_values_is_blamed_though_its_child_hides_them():
    patched, plain = twins(lambda: nn.Sequential(Block()))
    for model in (patched, plain):
        model[0].down.weight.data.zero_()
    block = patched[0]
    block.forward = lambda x: x + block.down(block.act(block.up(x)) * 1.001)
    message = failure(patched, plain, rows())
    assert message.startswith("0: ") and "down(input)" in message


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.5, False)])
def test_a_parent_may_move_work_across_a_child(factor, is_right):
    patched, plain = twins(lambda: nn.Sequential(Block()))
    for block in (patched[0], plain[0]):
        block.down.bias = None
    block = patched[0]
    block.forward = lambda x: x + block.down(block.act(block.up(x)) * 3) * (factor / 3)
    if is_right:
        report = kg.assert_modules_match(patched, plain, rows())
        assert report.within_parent == {"0.down": "it is given other values for input"}
    else:
        assert failure(patched, plain, rows()).startswith("0: ")


class AddThenAct(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x, bias):
        return fused_silu(x + bias, self.fault)


@pytest.mark.parametrize("name", ["act", "fused"])
@pytest.mark.parametrize("fault", ["", "backward"])
def test_a_module_with_no_counterpart_or_another_signature_is_judged_in_its_parent(name, fault):
    patched, plain = twins(lambda: nn.Sequential(Block()))
    block = patched[0]
    setattr(block, name, AddThenAct(fault))

    def forward(x):
        hidden = functional.linear(x, block.up.weight)
        return x + block.down(getattr(block, name)(hidden, block.up.bias))

    block.forward = forward
    if fault:
        message = failure(patched, plain, rows())
        assert message.startswith("0: ") and f"{name} is judged within it" in message
    else:
        report = kg.assert_modules_match(patched, plain, rows())
        assert (report.judged, list(report.within_parent)) == (["0"], [f"0.{name}"])


def test_a_parent_that_forgets_an_argument_is_blamed():
    class Scaled(nn.Module):
        def forward(self, x, scale=1.0):
            return x * scale

    patched, plain = twins(lambda: nn.Sequential(nn.ModuleDict({"inner": Scaled()})))
    plain[0].forward = lambda x: plain[0]["inner"](x, scale=1.01)
    patched[0].forward = lambda x: patched[0]["inner"](x)
    assert failure(patched, plain, rows()).startswith("0: ")


def test_each_call_of_a_module_is_judged():
    class WrongOnLargeValues(nn.Module):
        def forward(self, x):
            return functional.silu(x.clamp(max=20))

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.SiLU()

        def forward(self, x):
            return self.act(self.act(x) * 100)

    patched, plain = twins(Twice)
    patched.act = WrongOnLargeValues()
    message = failure(patched, plain, rows())
    assert message.startswith("act: ") and "call 2 of" in message


@pytest.mark.parametrize("place", ["input", "upstream"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_overwriting_is_wrong_only_where_the_model_still_needs_the_tensor(place, device):
    class Residual(Block):
        def forward(self, x):
            hidden = self.up(x)
            return self.down(self.act(hidden) + hidden)

    patched, plain = twins(lambda: nn.Sequential(Block(), Residual(), Block()).to(device))
    patched[0].act, patched[2].act = (FusedSilu(f"overwrites {place}") for _ in range(2))
    kg.assert_modules_match(patched, plain, rows().to(device))
    patched[1].act = FusedSilu(f"overwrites {place}")
    message = failure(patched, plain, rows().to(device))
    assert message.startswith("1.act: FusedSilu overwrites") and "kernelgauge repro" in message


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_buffer_that_two_calls_share_is_found(is_shared):
    workspace = torch.empty(4, 8)

    class SavingSlope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            slope = workspace.data if is_shared else torch.empty_like(x)
            ctx.save_for_backward(slope.copy_(x.sigmoid() * (1 + x * (1 - x.sigmoid()))))
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.saved_tensors[0]

    patched, plain = blocks("", "", "")
    patched[1].act.forward = patched[2].act.forward = SavingSlope.apply
    if is_shared:
        assert failure(patched, plain, rows()).startswith("1.act: FusedSilu is right on its own")
    else:
        kg.assert_modules_match(patched, plain, rows())


def test_a_kernel_gets_the_layout_that_the_model_gives_it():
    class ColumnMajor(nn.Module):
        def forward(self, x):
            return x.t().contiguous().t()

    plain = nn.Sequential(nn.Identity(), nn.RMSNorm(32, 1e-5)).requires_grad_(False)
    patched = nn.Sequential(ColumnMajor(), KernelNorm(plain[1]))
    assert failure(patched, plain, rows(4, 32)).startswith("1: ")


@pytest.mark.parametrize(
    ("kind", "change"), [("dtype", torch.Tensor.double), ("shape", lambda y: y[:1])]
)
def test_a_result_of_another_form_is_wrong_if_the_parent_was_not_patched_for_it(kind, change):
    patched, plain = blocks("")
    patched[0].act.forward = lambda x: change(fused_silu(x))
    assert failure(patched, plain, rows()).startswith(f"0.act: FusedSilu is wrong\n{kind}: ")


def test_a_module_that_raises_is_named():
    patched, plain = blocks("", "")
    patched[1].act.forward = lambda x: x.view(7, -1)
    message = failure(patched, plain, rows())
    assert message.startswith("1.act: ") and "RuntimeError" in message


def test_models_with_no_submodules_are_judged_whole():
    assert failure(FusedSilu("forward"), nn.SiLU(), rows()).startswith("<root>: FusedSilu")


def test_a_tolerance_applies_to_the_paths_that_it_names():
    patched, plain = blocks("forward", "forward")
    loose = kg.tol(approximates=0.05)
    with pytest.raises(AssertionError, match=r"^1\.act: "):
        kg.assert_modules_match.with_options(tolerance={"0.*": loose})(patched, plain, rows())
    kg.assert_modules_match.with_options(tolerance=loose)(patched, plain, rows())
    with pytest.raises(ValueError, match="no path in the model matches 'mlp'"):
        kg.assert_modules_match.with_options(tolerance={"mlp": loose})(patched, plain, rows())
