import pytest
import torch
from checking import declare, load, search
from host_kernels import add_one, add_one_kernel

import kernelgauge as kg
from kernelgauge.bridge import dry_run, impersonate, session


def wrapped(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty(x.shape, device="cuda")
    torch.library.wrap_triton(add_one_kernel)[(1,)](x, out, x.numel(), BLOCK=16)
    return out


opened = torch.library.triton_op("kg_bridge::opened", wrapped, mutates_args=())


def asks_about_the_gpu(x):
    assert x.is_cuda and torch.cuda.is_available() and torch.version.hip is None
    with torch.autocast("cuda"):
        product = x @ x
    size = torch.cuda.get_device_properties(x.device).multi_processor_count
    return product, size + torch.ones(1, device=x.device).cuda()


@pytest.mark.parametrize("function", [add_one, lambda x: opened(x) * 1])
def test_a_graph_with_a_triton_kernel_runs_it_in_the_emulator(function, caplog):
    with session("cpu") as s:
        result = torch.compile(function, fullgraph=True)(torch.ones(4, device="cuda"))
    assert result.tolist() == [2] * 4
    assert (s.launches[0].kernel, s.gaps) == ("add_one_kernel", [])
    assert "Encountered an exception" not in caplog.text  # torch could read the kernel


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_dry_run_sees_through_torch_compile(fullgraph):
    with dry_run() as dry:
        torch.compile(add_one, fullgraph=fullgraph)(torch.ones(1 << 30, device="cuda"))
    assert len(dry.launches) == 1


def test_wrap_triton_outside_an_operator_has_a_dry_run_and_an_exact_run():
    with dry_run() as dry:
        wrapped(torch.ones(1 << 30, device="cuda"))
    assert len(dry.launches) == 1
    x = torch.linspace(1, 2, 8).bfloat16()
    kg.assert_matches(wrapped, lambda x: x.float() + 1, {"x": x.float()})
    with pytest.raises(AssertionError, match="in float64"):
        kg.assert_matches(lambda x: wrapped(x).bfloat16(), lambda x: (x + 1) * 1.0001, {"x": x})


def test_traced_code_sees_fake_cuda():
    compiled = torch.compile(asks_about_the_gpu, fullgraph=True, backend="aot_eager")
    with session("cpu"):
        product, size = compiled(torch.ones(4))
    assert (product.dtype, size.item()) == (torch.float16, 133)


def test_a_graph_made_on_one_side_is_not_reused_on_the_other():
    compiled = torch.compile(lambda x: x + x.is_cuda, fullgraph=True, backend="eager")
    x = torch.zeros(())
    assert compiled(x) == 0
    with session("cpu"):
        assert compiled(x) == 1
    assert compiled(x) == 0


def test_inductors_kernels_are_emulated_forward_and_backward():
    x = torch.linspace(-2, 2, 300, requires_grad=True)
    with session("cpu") as s:
        torch.compile(lambda x: x.sin().square().sum())(x).backward()
    assert len(s.launches) == 2
    torch.testing.assert_close(x.grad, (2 * x).sin())


def test_code_that_was_compiled_for_the_cpu_is_not_taken_for_checked():
    compiled = torch.compile(lambda x: x @ x)  # which takes no C++ compiler
    with impersonate():
        compiled(torch.ones(3, 3))
    with session("cpu") as s:
        compiled(torch.ones(3, 3))
    assert "GPU code of a torch.compile graph was not checked" in s.gaps[0]


def test_a_compiled_op_passes_as_emulated(in_tmp, pytestconfig):
    op = load(pytestconfig.rootpath / "tests/inputs/emulator/compiled_function.py")
    result = search(op, torch.bfloat16, examples=6)
    assert (result.status, result.mode) == ("passed", "emulated")


def test_a_search_is_not_sent_to_eager_code_by_the_limit_on_recompiles(in_tmp):
    def doubled(x):
        return x + x

    op = declare(
        torch.compile(doubled, dynamic=False),
        doubled,
        lambda make, n: {"x": make.tensor(n, contiguous=True)},
        params={"n": [2, 3]},
    )
    with torch._dynamo.config.patch(recompile_limit=1):
        assert search(op, examples=4).status == "passed"
        assert torch._dynamo.config.recompile_limit == 1


def test_compiled_code_can_be_captured_and_runs_on_any_device(in_tmp):
    def centred(x):
        return (x - x.mean(0)).softmax(1)

    op = declare(
        torch.compile(centred),
        centred,
        lambda make: {"x": make.tensor(40, 24, contiguous=True)},
        params={},
        guarantees=["cuda_graph", "any_device"],
    )
    assert search(op, examples=2).status == "passed"
