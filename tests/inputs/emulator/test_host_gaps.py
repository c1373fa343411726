"""Host code that reaches into torch and Triton. Run with --kg-emulate."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def fill(out_ptr):
    tl.store(out_ptr, 1.0)


def test_inductor_device_properties():
    """Helion asks this for every kernel that has a matrix product."""
    from torch._inductor.runtime.hints import DeviceProperties

    assert DeviceProperties.create(torch.device("cuda", 0)).cc == 90


def test_traced_factory_keeps_its_device():
    """Helion compares these two for torch.zeros_like, ones and full inside a kernel."""
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(4, device="cuda")
    graph = make_fx(lambda x: torch.full([4], 2.0, device=x.device) + x)(x).graph
    (device,) = (node.kwargs["device"] for node in graph.nodes if "device" in node.kwargs)
    assert device == x.device


def test_allocation_in_inductor_output_code():
    assert torch._C._dynamo.guards._empty_strided_cuda((4, 2), (2, 1), torch.float32).is_cuda


def test_compiled_code_runs_as_triton():
    """As on a GPU, and not as C++."""
    from torch._inductor.utils import run_and_get_code

    x = torch.randn(8, 300, device="cuda")
    _, (code,) = run_and_get_code(torch.compile(lambda x: (x + 1).softmax(-1)), x)
    assert "@triton.jit" in code


def test_descriptor_scratch_is_per_descriptor():
    @triton.jit
    def copy(x_ptr, out_ptr):
        x = tl.make_tensor_descriptor(x_ptr, [8, 16], [16, 1], [8, 16])
        out = tl.make_tensor_descriptor(out_ptr, [8, 16], [16, 1], [8, 16])
        out.store([0, 0], x.load([0, 0]))

    asked = []
    triton.set_allocator(
        lambda n, *_: asked.append(n) or torch.empty(n, dtype=torch.int8, device="cuda")
    )
    x = torch.ones(8, 16, device="cuda")
    copy[(1,)](x, torch.empty_like(x))
    assert asked == [2 * 128]


def test_host_tensor_is_rejected():
    with pytest.raises(ValueError):
        fill[(1,)](torch.empty(1, device="cpu"))


def test_ptx_is_available():
    assert "st.global" in fill[(1,)](torch.empty(1, device="cuda")).asm["ptx"]


def test_name_follows_repr():
    @triton.jit(repr=lambda _: "custom")
    def kernel(out_ptr):
        pass

    assert kernel[(1,)](torch.empty(1, device="cuda")).name == "custom"


def test_jit_cache_hook_is_called():
    @triton.jit
    def kernel(out_ptr):
        pass

    seen = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **event: seen.append(event)
        kernel[(1,)](torch.empty(1, device="cuda"))
    assert seen
