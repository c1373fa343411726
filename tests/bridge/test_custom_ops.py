import pytest
import torch
from host_kernels import add_one

from kernelgauge.bridge import dry_run, emulate, session


@torch.library.custom_op("kg_bridge::cuda_only", mutates_args=(), device_types="cuda")
def cuda_only(x: torch.Tensor) -> torch.Tensor:
    return add_one(x)


cuda_only.register_fake(torch.empty_like)
cuda_only.register_autograd(lambda ctx, upstream: cuda_only(upstream.contiguous()))
cuda_only.register_autocast("cuda", torch.float16)


@torch.library.custom_op("kg_bridge::anywhere", mutates_args=())
def anywhere(x: torch.Tensor) -> torch.Tensor:
    return add_one(x)


@pytest.fixture
def library():
    with torch.library._scoped_library("kg_scoped", "DEF") as scoped:
        scoped.define("both(Tensor x) -> Tensor")
        yield scoped


def test_an_op_for_cuda_runs_forward_and_backward_and_only_inside():
    x = torch.ones(4, requires_grad=True)
    with session("cpu") as s:
        cuda_only(x).sum().backward()
    assert x.grad.tolist() == [2] * 4
    assert len(s.launches) == 2
    with pytest.raises(NotImplementedError):
        cuda_only(x)


def test_its_autocast_rule_applies():
    with emulate(), torch.autocast("cuda"):
        assert cuda_only(torch.ones(4)).dtype == torch.float16


@pytest.mark.parametrize("keys", [("CUDA", "CPU"), ("CPU", "CUDA")])
@pytest.mark.parametrize("registered_before", [0, 1, 2])
def test_the_cuda_kernel_wins_over_the_cpu_one(library, keys, registered_before, capfd):
    kernels = {"CUDA": add_one, "CPU": torch.neg}
    for key in keys[:registered_before]:
        library.impl("both", kernels[key], key)
    with emulate():
        for key in keys[registered_before:]:
            library.impl("both", kernels[key], key)
        assert torch.ops.kg_scoped.both(torch.ones(1)).item() == 2
    assert torch.ops.kg_scoped.both(torch.ones(1)).item() == -1
    assert not capfd.readouterr().err


@pytest.mark.parametrize("op", [cuda_only, anywhere])
def test_a_dry_run_enters_the_real_body(op):
    with dry_run() as dry:
        assert op(torch.empty(1 << 30, device="cuda")).shape == (1 << 30,)
    assert [launch.grid for launch in dry.launches] == [(1 << 26, 1, 1)]
