"""The references, and the baselines, against what torch itself computes."""

import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from kernelgauge import bridge, kernels, reference
from kernelgauge.generate import build_workload, private_copy
from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.compiled import compiles_nothing
from kernelgauge.model.options import Size
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover


@pytest.mark.parametrize("name", reference.__all__)
def test_a_reference_takes_its_kernels_arguments(name):
    def defaults(function):
        parameters = inspect.signature(function).parameters.values()
        return [(one.name, one.default) for one in parameters if one.name not in ("fused", "group")]

    assert defaults(getattr(reference, name)) == defaults(getattr(kernels, name))


def test_causal_attention_aligns_the_last_query_with_the_last_key():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, length, 8) for length in (3, 7, 7))
    expected = F.scaled_dot_product_attention(query, key, value, causal_lower_right(3, 7))
    torch.testing.assert_close(reference.attention(query, key, value, causal=True), expected)
    assert not reference.attention(key, query, query, causal=True)[:, :, :4].any()


@pytest.mark.parametrize("name", ["adamw", "transformer_layer"])
def test_the_compiled_baseline_has_a_graph_and_computes_the_op(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    op = load(discover([name])[0])
    params = made_small(op, op.workloads[0]) | ({"tensors": 3} if op.mutates else {})
    inputs = build_workload(op, params, torch.float32, torch.device("cpu"))
    compiled = op.baselines["torch.compile"]
    torch.testing.assert_close(*outcomes(op, compiled, inputs), rtol=1e-3, atol=1e-3)
    assert not compiles_nothing(TimedCall(lambda: compiled(**inputs)))


def made_small(op, workload):
    params = {
        param: min(value, 16) if isinstance(op.params[param], Size) else value
        for param, value in workload.params.items()
    }
    return params | ({"heads": 2} if "heads" in params else {})


def outcomes(op, baseline, inputs):
    for function in (baseline, op.reference):
        copy = private_copy(inputs)
        result = function(**copy)
        yield [copy[changed] for changed in op.mutates] or result


# The baseline of `fp8_linear` is the product that is not quantised.
@pytest.mark.parametrize("name", [name for name in reference.__all__ if "fp8" not in name])
def test_the_torch_baseline_computes_the_op_at_each_workload_made_small(name):
    op = load(discover([name])[0])
    for workload in op.workloads:
        with bridge.impersonate():
            params = made_small(op, workload)
            inputs = build_workload(op, params, torch.float32, torch.device("cpu"))
            sides = list(outcomes(op, op.baselines["torch"], inputs))
        torch.testing.assert_close(*sides, rtol=1e-3, atol=1e-3)
