import pytest
import torch

import kernelgauge as kg
from kernelgauge import kernels
from kernelgauge.bridge.triton import fit
from kernelgauge.bridge.triton.assembly import Stage


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_memory_is_laid_out_as_in_a_whole_compilation(gpu, monkeypatch):
    compilers = []
    monkeypatch.setattr(fit, "require_fit", lambda _, compiler, gpu: compilers.append(compiler))
    with kg.emulate(gpu=gpu):
        x = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
        kernels.linear(x, x)
        early, whole = (compilers[0].require(stage) for stage in (Stage.MEMORY, Stage.ASSEMBLY))
    assert early["shared"] == whole["shared"] > 0
    assert early["tensor_memory"] == whole["tensor_memory"]
