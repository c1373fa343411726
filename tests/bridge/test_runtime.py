"""Host memory, streams and graphs of the fake GPU, as a user's own tests meet them."""

import gc
import warnings
import weakref

import pytest
import torch
from checking import declare, search
from host_kernels import add_one, add_one_kernel

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.model.errors import UsageError


def strictly():
    return bridge.session("cpu", emulation=bridge.Emulation(host_apart=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4),
        lambda: torch.ones(4, device="cpu") * 2,
        lambda: torch.ones(4, device="cuda").cpu() + 1,
        lambda: torch.ones(4, device="cuda").to("cpu"),
        lambda: torch.ones_like(torch.ones(4)),
        lambda: torch.nn.Linear(4, 4).bias,
    ],
)
def test_a_host_tensor_says_so_and_is_refused(make):
    with strictly():
        assert not make().is_cuda
        with pytest.raises(ValueError, match="x_ptr of add_one_kernel is a CPU tensor"):
            add_one_kernel[(1,)](make(), torch.ones(4, device="cuda"), 4, BLOCK=16)


@pytest.mark.parametrize(
    "make",
    [
        lambda there: (torch.ones(4) * 1).cuda(),
        lambda there: torch.ones(4).to(there.device),
        lambda there: torch.ones(4).long().to("cuda:0", torch.float32),
        lambda there: torch.ones(4).to(there),
        lambda there: torch.ones(4).type_as(there),
        lambda there: torch.ones(4).type(there.type()),
        lambda there: torch.ones(4).pin_memory(),
        lambda there: torch.ones(4, pin_memory=True),
        lambda there: torch.ones_like(torch.ones(4), device="cuda"),
        lambda there: torch.as_tensor(torch.ones(4), device="cuda"),
        lambda there: torch.tensor(1.0) * there,
        lambda there: there[torch.arange(4)],
        lambda there: torch.nn.LayerNorm(4).to(there.device).weight,
        lambda there: torch.nn.LayerNorm(4, device="cuda").weight,
        lambda there: torch.autograd.grad((2 * there.requires_grad_().cpu()).sum() / 2, there)[
            0
        ].contiguous(),
    ],
)
def test_a_tensor_that_a_kernel_can_reach_is_taken(make):
    with strictly():
        out = torch.ones(4, device="cuda")
        add_one_kernel[(1,)](make(torch.ones(4, device="cuda")), out, 4, BLOCK=16)
        assert out.tolist() == [2] * 4


def test_what_a_builder_makes_is_on_the_device(in_tmp):
    def builder(make, n):
        return {"x": torch.randn(n + 1), "norm": torch.nn.LayerNorm(4)}

    op = declare(
        lambda x, norm: add_one(x) * add_one(norm.weight.detach())[0],
        lambda x, norm: 2 * x + 2,
        builder,
    )
    assert search(op, examples=5).status == "passed"


def test_streams_may_share_a_tensor_but_no_element():
    def halves(overlap):
        x, out = torch.ones(32, device="cuda"), torch.zeros(32, device="cuda")
        torch.cuda.synchronize()
        for start in (0, 16 - overlap):
            with torch.cuda.stream(torch.cuda.Stream()):
                add_one_kernel[(1,)](x, out[start:], 16, BLOCK=16)
        torch.cuda.synchronize()
        return out.sum()

    with kg.emulate():
        assert halves(0) == 64
    with (
        pytest.raises(kg.KernelFault, match="may still be writing on another stream"),
        kg.emulate(),
    ):
        halves(1)


def test_a_graph_does_nothing_until_it_is_replayed():
    with kg.emulate():
        x, count = torch.zeros(4, device="cuda"), torch.zeros((), device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            assert torch.cuda.is_current_stream_capturing()
            count += 1
            out = add_one(x) * count
        assert count == 0
        for value in (3, 5):
            x.fill_(value)
            graph.replay()
        assert (count.item(), out.tolist()) == (2, [12] * 4)


def test_a_waived_fault_is_a_warning_with_its_reason():
    x = torch.ones(4)
    out, waive = torch.zeros(8), {"out_of_bounds": "it is padded"}
    with (
        pytest.warns(UserWarning, match="Waived, since it is padded: .*reads x_ptr"),
        kg.emulate(waive=waive),
    ):
        add_one_kernel[(1,)](x, out, 8, BLOCK=16)
    assert out[:4].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("waive", "said"),
    [
        ({"race": " "}, "give a reason"),
        ({"hang": "why"}, "cannot waive 'hang'"),
        (["race"], "a dict"),
    ],
)
def test_a_waiver_needs_a_kind_and_a_reason(waive, said):
    with pytest.raises(UsageError, match=said), kg.emulate(waive=waive):
        pass


def test_a_fault_that_a_library_swallows_is_reported():
    library = {}
    exec("def call(f):\n    try: f()\n    except Exception: pass", library)

    def overread():
        add_one(torch.ones(4), n=8)

    with pytest.warns(UserWarning, match="caught this fault"), kg.emulate():
        library["call"](overread)
    with warnings.catch_warnings(action="error"), kg.emulate(), pytest.raises(kg.KernelFault):
        overread()


def test_a_traced_graph_says_cuda_and_runs():
    from torch.fx.experimental.proxy_tensor import make_fx

    with kg.emulate():
        x = torch.ones(4, device="cuda")
        graph = make_fx(lambda x: torch.full([4], 2.0, device=x.device) + x)(x)
        assert "cuda" in graph.code
        assert graph(x).tolist() == [3] * 4


def test_a_session_is_freed_once_it_has_ended():
    with strictly() as session:
        ended = weakref.ref(session)
    del session
    gc.collect()
    assert ended() is None
