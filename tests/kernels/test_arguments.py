import math
import re

import pytest
import torch
from kernel_calls import OPS, adamw_arguments, arguments, randn

from kernelgauge import kernels


def shortened(tensor):
    return tensor[..., 1:]


def halved(tensor):
    return tensor.half()


def scalar(tensor):
    return tensor.sum()


def last(change):
    return lambda tensors: [*tensors[:-1], change(tensors[-1])]


def value(constant):
    return lambda _: constant


MISTAKES = [
    ("layer_norm", "x", scalar),
    ("layer_norm", "x", lambda x: x.tolist()),
    ("layer_norm", "weight", shortened),
    ("layer_norm", "bias", shortened),
    ("layer_norm", "residual", shortened),
    ("rms_norm", "eps", value(-1.0)),
    ("softmax", "dim", value(3)),
    ("swiglu", "up", shortened),
    ("swiglu", "up", halved),
    ("cross_entropy", "logits", lambda logits: logits[..., :0]),
    ("cross_entropy", "target", shortened),
    ("cross_entropy", "target", halved),
    ("cross_entropy", "reduction", value("average")),
    ("cross_entropy", "label_smoothing", value(1.5)),
    ("linear", "weight", shortened),
    ("linear", "weight", halved),
    ("linear", "bias", shortened),
    ("linear", "activation", value("relu")),
    ("attention", "query", lambda query: query[0]),
    ("attention", "key", shortened),
    ("attention", "key", halved),
    ("attention", "value", lambda value: value[:, :, 1:]),
    ("attention", "key_padding_mask", shortened),
    ("attention", "key_padding_mask", halved),
    ("attention", "scale", value(0.0)),
    ("fp8_linear", "weight", shortened),
    ("fp8_linear", "weight", halved),
    ("fp8_linear", "weight", lambda weight: weight.to(torch.float8_e4m3fn)),
    ("fp8_linear", "bias", shortened),
    ("paged_attention", "query", lambda query: query[0]),
    ("paged_attention", "query", torch.Tensor.requires_grad_),
    ("paged_attention", "key_cache", halved),
    ("paged_attention", "value_cache", lambda cache: cache[1:]),
    ("paged_attention", "block_tables", lambda tables: tables[1:]),
    ("paged_attention", "lengths", halved),
    ("paged_attention", "scale", value(0.0)),
    ("moe", "router_logits", lambda logits: logits[1:]),
    ("moe", "gate_up", shortened),
    ("moe", "down", halved),
    ("moe", "top_k", value(5)),
    ("moe", "top_k", value(0)),
    ("moe", "first_expert", value(1)),
    ("transformer_layer", "x", lambda x: x[0]),
    ("transformer_layer", "heads", value(5)),
    ("transformer_layer", "key_padding_mask", shortened),
    ("transformer_layer", "activation", value(None)),
    ("transformer_layer", "weights", lambda weights: dict(list(weights.items())[1:])),
    (
        "transformer_layer",
        "weights",
        lambda w: w | {"linear2.weight": shortened(w["linear2.weight"])},
    ),
    ("adamw", "params", last(torch.Tensor.double)),
    ("adamw", "grads", last(shortened)),
    ("adamw", "grads", last(torch.Tensor.to_sparse)),
    ("adamw", "grads", last(value(None))),
    ("adamw", "grads", lambda grads: grads[1:]),
    ("adamw", "exp_avgs", last(halved)),
    ("adamw", "exp_avg_sqs", last(shortened)),
    ("adamw", "steps", last(torch.Tensor.long)),
    ("adamw", "lr", value(math.nan)),
    ("adamw", "betas", value((0.9, 1.0))),
    ("adamw", "rule", value("lamb")),
    ("adamw", "skip", value(True)),
    ("adamw", "grad_scale", lambda _: torch.ones(2, device="cuda")),
]


def naming(argument):
    return pytest.raises(ValueError, match=rf"^{re.escape(argument)}\b")


@pytest.mark.parametrize(("op", "argument", "spoil"), MISTAKES)
def test_a_mistake_names_its_argument(cuda, op, argument, spoil):
    inputs = adamw_arguments() if op == "adamw" else arguments(op)
    inputs[argument] = spoil(inputs.get(argument))
    with naming(argument):
        getattr(kernels, op)(**inputs)


@pytest.mark.parametrize("op", OPS)
def test_float64_is_refused_even_under_autocast(cuda, op):
    inputs = arguments(op, dtype=torch.float64)
    with torch.autocast("cuda"), naming(next(iter(inputs))):
        getattr(kernels, op)(**inputs)


def test_attention_limits(cuda):
    wide = randn(1, 1, 2, 129)
    with naming("query"):
        kernels.attention(wide, wide, wide)
    with naming("key"):
        kernels.attention(randn(1, 3, 2, 16), randn(1, 2, 2, 16), randn(1, 2, 2, 16))


def test_a_part_of_the_experts_must_say_which(cuda):
    with naming("gate_up"):
        kernels.moe(**arguments("moe") | {"router_logits": randn(2, 5, 8)})


def test_a_cpu_tensor_is_pointed_to_the_emulator():
    with pytest.raises(ValueError, match=r"^x must be on a GPU.*kernelgauge\.emulate"):
        kernels.softmax(torch.ones(3))


def test_tensors_on_two_gpus_are_refused(cuda):
    class OnAnotherGpu(torch.Tensor):
        def get_device(self):
            return 1

    with naming("up"):
        kernels.swiglu(randn(3), randn(3).as_subclass(OnAnotherGpu))


@pytest.mark.parametrize("target", [-1, 32, 2**40])
def test_a_target_out_of_range_spoils_its_own_row_only(cuda, target):
    logits = randn(2, 32)
    loss = kernels.cross_entropy(logits, torch.tensor([target, 3], device="cuda"), reduction="none")
    loss.sum().backward()
    assert loss.isnan().tolist() == [True, False]
    assert logits.grad.isnan().any(1).tolist() == [True, False]
