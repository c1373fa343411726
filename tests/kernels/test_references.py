"""The references, and the baselines, against what torch itself computes."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from kernelgauge import bridge, kernels, reference
from kernelgauge.generate import build_workload, private_copy
from kernelgauge.model.options import Size
from kernelgauge.runner.process.modules import load
from kernelgauge.runner.process.targets import discover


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


@pytest.mark.parametrize("name", reference.__all__)
def test_the_torch_baseline_computes_the_op_at_each_workload_made_small(name):
    op = load(discover([name])[0])
    for workload in op.workloads:
        params = {
            param: min(value, 16) if isinstance(op.params[param], Size) else value
            for param, value in workload.params.items()
        }
        params |= {"heads": 2} if "heads" in params else {}
        sides = []
        with bridge.impersonate():
            inputs = build_workload(op, params, torch.float32, torch.device("cpu"))
            for function in (op.baselines["torch"], op.reference):
                copy = private_copy(inputs)
                result = function(**copy)
                sides.append([copy[changed] for changed in op.mutates] or result)
        torch.testing.assert_close(*sides, rtol=1e-3, atol=1e-3)
