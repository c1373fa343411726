"""Weights, buffers, caches, random numbers and modes under `kg.assert_modules_match`."""

import copy
import dataclasses
import random

import pytest
import torch
from small_models import Block, FusedSilu, blocks, failure, fused_silu, rows, stack_of_norms, twins
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(random.random())
        return x * self.calls


@pytest.mark.parametrize("fault", ["", "backward"])
def test_everything_is_left_as_it_was(fault):
    patched, plain = twins(
        lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), Counting(), Block())
    )
    patched[3].act = FusedSilu(fault)
    x = rows().requires_grad_()
    patched[0].weight.grad = grad = torch.ones(8)
    modules = [*patched.modules(), *plain.modules()]
    attributes = [dict(vars(module)) for module in modules]
    values = copy.deepcopy([patched.state_dict(), plain.state_dict(), x, torch.get_rng_state()])
    python_state = random.getstate()
    if fault:
        assert failure(patched, plain, x).startswith("3.act: ")
    else:
        assert kg.assert_modules_match(patched, plain, x).judged == ["3.act"]
    now = [patched.state_dict(), plain.state_dict(), x, torch.get_rng_state()]
    torch.testing.assert_close(now, values, rtol=0, atol=0)
    for module, before in zip(modules, attributes, strict=True):
        assert vars(module).keys() == before.keys()
        assert all(vars(module)[name] is value for name, value in before.items())
    assert patched[0].weight.grad is grad and grad.eq(1).all()
    assert x.grad is None and all(weight.grad is None for weight in plain.parameters())
    assert (patched[2].seen, random.getstate()) == ([], python_state)


class OwnBatchNorm(nn.BatchNorm1d):
    correction = 1

    def forward(self, x):
        mean, variance = x.mean(0), x.var(0, correction=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(x.var(0, correction=self.correction), self.momentum)
            self.num_batches_tracked += 1
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


def test_running_statistics_are_judged():
    plain, patched = nn.Sequential(nn.BatchNorm1d(8)), nn.Sequential(OwnBatchNorm(8))
    for model in (plain, patched):
        model.append(model[0])
    kg.assert_modules_match(patched, plain, rows(16, 8))
    patched[0].correction = 0
    message = failure(patched, plain, rows(16, 8))
    assert message.startswith("0: ") and "self.running_var" in message


class TwoProjections(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(8, 8, bias=False), nn.Linear(8, 4, bias=False)

    def forward(self, x):
        return functional.silu(self.gate(x)), self.up(x)


class OneProjection(nn.Module):
    def __init__(self, plain, share):
        super().__init__()
        joined = torch.cat([plain.up.weight, plain.gate.weight]).detach()
        self.joined, self.share = nn.Parameter(joined.t().contiguous()), share

    def forward(self, x):
        weight = self.joined * self.share + self.joined.detach() * (1 - self.share)
        up, gate = (x @ weight).split([4, 8], -1)
        return fused_silu(gate), up


def test_gradients_of_weights_that_were_joined_are_judged():
    plain = nn.Sequential(TwoProjections())
    assert kg.assert_modules_match(nn.Sequential(OneProjection(plain[0], 1)), plain, rows()).judged
    message = failure(nn.Sequential(OneProjection(plain[0], 0.5)), plain, rows())
    assert message.startswith("0: ") and "self.joined.grad" in message


def test_weights_that_differ_are_pointed_out():
    patched, plain = blocks("", "")
    patched[1].up.weight.data += 0.1
    message = failure(patched, plain, rows())
    assert message.startswith("1.up: ") and "other values than the reference's in weight" in message


def test_a_trainable_weight_that_the_twin_lacks_is_no_pass():
    patched, plain = twins(lambda: nn.Sequential(nn.Linear(8, 8)))
    layer = patched[0]
    layer.weight.data *= 2
    layer.forward = lambda x: functional.linear(x, layer.weight / 2, layer.bias)
    with pytest.raises(kg.Unsupported, match=r"^0: the reference has no weight with the values of"):
        kg.assert_modules_match(patched, plain, rows())
    layer.weight.requires_grad_(False)
    kg.assert_modules_match(patched, plain, rows())


def test_a_weight_in_a_closure_is_no_pass():
    patched, plain = twins(lambda: nn.Sequential(nn.Linear(8, 8, bias=False)))
    weight = patched[0].weight
    patched[0].forward = lambda x: x @ weight.t()
    with pytest.raises(kg.Unsupported, match="no attribute of a module"):
        kg.assert_modules_match(patched, plain, rows())


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor | None


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, model=None):
        logits = self.head(self.embed(ids))
        return Output(functional.cross_entropy(logits, model), logits)


@pytest.mark.parametrize("fault", ["", "frozen weight", "no loss"])
def test_a_fused_loss_with_a_tied_weight(fault):
    patched, plain = twins(TiedHead)

    def forward(ids, model):
        weight = patched.embed.weight
        logits = patched.embed(ids) @ (weight.detach() if fault == "frozen weight" else weight).t()
        loss = (logits.logsumexp(1) - logits.gather(1, model[:, None])[:, 0]).mean()
        return Output(None, logits) if fault == "no loss" else Output(loss, None)

    patched.forward = forward
    ids = torch.arange(6)
    if fault:
        assert failure(patched, plain, ids, model=ids + 1).startswith("<root>: ")
    else:
        report = kg.assert_modules_match(patched, plain, ids, model=ids + 1)
        assert report.notes == ["The model gives None for result.logits."]


class Cache:
    def __init__(self):
        self.keys, self.length = [], 0


class Remembering(nn.Module):
    def forward(self, x, *, cache):
        cache.keys.append(functional.silu(x))
        cache.length += 1
        return {"sum": sum(cache.keys)}


class FusedRemembering(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x, *, cache):
        result = sum(cache.keys) + fused_silu(x)
        if self.fault != "no update":
            cache.keys.append(fused_silu(x, self.fault))
        cache.length += self.fault != "no count"
        return {"sum": result}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Remembering(), Remembering()])

    def forward(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache=cache)["sum"]
        return x * cache.keys[0] * cache.length


@pytest.mark.parametrize("fault", ["", "forward", "no update", "no count"])
def test_what_a_module_does_to_a_cache_is_judged(fault):
    patched, plain = twins(Decoder)
    patched.layers[1] = FusedRemembering(fault)
    cache, x = Cache(), rows().requires_grad_()
    if fault:
        assert failure(patched, plain, x, cache).startswith("layers.1: ")
    else:
        assert kg.assert_modules_match(patched, plain, x, cache).judged == ["layers.1"]
    assert vars(cache) == vars(Cache())


@pytest.mark.parametrize("fault", ["", "backward"])
def test_an_activation_in_place_may_be_replaced_by_one_that_is_not(fault):
    patched, plain = twins(lambda: nn.Sequential(nn.Linear(8, 8), nn.SiLU(inplace=True)))
    patched[1] = FusedSilu(fault)
    if fault:
        assert failure(patched, plain, rows(2, 3, 8)).startswith("1: ")
    else:
        assert kg.assert_modules_match(patched, plain, rows(2, 3, 8)).judged


def test_dropout_with_other_random_numbers_is_no_pass_and_no_alarm():
    patched, plain = twins(lambda: nn.Sequential(nn.Dropout(), nn.SiLU()))
    patched[0].forward = lambda x: x * (torch.rand(x.shape) < 0.5) * 2
    with pytest.raises(kg.Unsupported, match=r"^0: it draws other random numbers"):
        kg.assert_modules_match(patched, plain, rows())


def test_a_model_in_another_mode_is_pointed_out():
    patched, plain = twins(lambda: nn.Sequential(nn.Dropout()))
    assert "training=False, where the reference has True" in failure(patched.eval(), plain, rows())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_applies_to_each_module(device):
    patched, plain = (model.to(device) for model in blocks("", "backward"))
    with torch.autocast(device, torch.bfloat16):
        report = kg.assert_modules_match(patched[:1], plain[:1], rows().to(device))
        assert report.rounding[0].error > 1e-3
        assert failure(patched, plain, rows().to(device)).startswith("1.act: ")
        assert torch.is_autocast_enabled(device)


@pytest.mark.parametrize("fault", ["", "forward"])
def test_under_autocast_a_module_may_give_a_narrower_float(fault):
    patched, plain = twins(lambda: nn.Sequential(nn.SiLU(), nn.Linear(8, 8)))
    patched[0].forward = lambda x: fused_silu(x, fault).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        if fault:
            assert failure(patched, plain, rows().requires_grad_()).startswith("0: ")
        else:
            assert "0" in kg.assert_modules_match(patched, plain, rows().requires_grad_()).judged


def test_the_twin_may_be_in_float32():
    for fault in ("", "eps"):
        patched, _, ids = stack_of_norms(fault, dtype=torch.float32)
        _, plain, _ = stack_of_norms(fault, dtype=torch.float32)
        if fault:
            assert failure(patched.bfloat16(), plain, ids).startswith("1.0: ")
        else:
            assert kg.assert_modules_match(patched.bfloat16(), plain, ids).judged == ["1.0", "2.0"]
        assert plain[0].weight.dtype == torch.float32


def test_a_checkpoint_is_no_obstacle():
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(
                lambda x: self.down(self.act(self.up(x)).sin()), x, use_reentrant=False
            )

    patched, plain = twins(lambda: nn.Sequential(Checkpointed()))
    patched[0].act = FusedSilu()
    assert kg.assert_modules_match(patched, plain, rows()).judged == ["0.act"]
    patched[0].act = FusedSilu("backward")
    assert failure(patched, plain, rows()).startswith("0.act: ")


@pytest.mark.parametrize("fault", ["", "forward"])
def test_a_result_that_is_left_in_an_attribute_is_judged(fault):
    patched, plain = twins(lambda: nn.ModuleDict({"layer": nn.Linear(8, 8)}))
    for model, act in ((plain, functional.silu), (patched, lambda x: fused_silu(x, fault))):

        def forward(x, layer=model["layer"], act=act):
            y = functional.linear(x, layer.weight, layer.bias)
            layer.penalty = act(y)
            return y

        model["layer"].forward = forward
        model.forward = lambda x, layer=model["layer"]: layer(x) + layer.penalty
    if fault:
        assert "layer is judged within it" in failure(patched, plain, rows())
    else:
        assert kg.assert_modules_match(patched, plain, rows()).judged == ["<root>"]
