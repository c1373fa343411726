import copy
import io
from unittest import mock

import pytest
import torch
import triton
from host_kernels import add_one
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.runtime import Autotuner, JITFunction

from kernelgauge.bridge import dry_run, emulate, impersonate, session, stubbed

CUDA = torch.device("cuda", 0)
real_device = torch._C.TensorBase.device.__get__


@pytest.fixture
def gpu():
    with impersonate():
        yield


def snapshot():
    owners = [
        *(torch, torch.cuda, torch.cuda.memory, torch.accelerator, torch.version, torch.fft),
        *(torch.Tensor, torch.autocast, torch.amp.GradScaler, torch.amp.autocast_mode),
        *(torch.library, torch.library.Library, torch.utils._device.DeviceContext),
        *(JITFunction, Autotuner, triton.runtime.driver),
    ]
    state = {
        (at, name): id(value)
        for at, owner in enumerate(owners)
        for name, value in {**vars(owner), "type": type(owner)}.items()
        if not isinstance(value, type(torch))  # submodules appear as torch imports them
    }
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return state, modes, torch.cuda.is_available(), torch.version.cuda, torch.ones(1).device


@pytest.mark.parametrize(
    "enter", [emulate, impersonate, dry_run, stubbed, lambda: session("cpu", "a100")]
)
def test_leaving_restores_everything_even_after_an_exception(enter):
    x = torch.ones(4)
    before = snapshot()
    with pytest.raises(ZeroDivisionError), enter():
        assert snapshot() != before
        add_one(x)
        raise ZeroDivisionError
    assert snapshot() == before


def test_leaving_undoes_a_default_device_set_inside():
    with emulate():
        torch.set_default_device("cuda")
        assert real_device(torch.ones(1)).type == "cpu"
        assert torch.get_default_device() == CUDA
    assert torch._C._len_torch_function_stack() == 0


def test_launch_modes_nest():
    with emulate("h100"):
        with emulate("a100"):
            assert torch.cuda.get_device_capability() == (8, 0)
            assert torch.cuda.get_device_properties(0).multi_processor_count == 108
            assert triton.runtime.driver.active.get_current_target().arch == 80
        assert "H100" in torch.cuda.get_device_name()
        utilities = triton.runtime.driver.active.utils
        assert utilities.get_device_properties(0)["multiprocessor_count"] == 132


def test_names_imported_inside_tell_the_truth_outside():
    with emulate():
        from torch import zeros
        from torch.cuda import is_available

        assert is_available()
    assert is_available() == torch.cuda.is_available()
    assert zeros(1).device.type == "cpu"


def test_queries(gpu):
    assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    assert (torch.cuda.device_count(), torch.cuda.current_device()) == (1, 0)
    assert torch.version.cuda and torch.version.hip is None
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.get_device_module() is torch.cuda
    assert triton.runtime.driver.active.get_active_torch_device() == CUDA
    with pytest.raises(RuntimeError, match="one GPU"):
        torch.zeros(1, device="cuda:1")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="cuda"),
        lambda: torch.ones(2, device=0),
        lambda: torch.tensor([1.0, 1.0], device=CUDA),
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).to("cuda:0", torch.float32, non_blocking=True),
        lambda: torch.ones(2, pin_memory=True).pin_memory().to(device="cuda"),
        lambda: torch.ones(2).new_ones(2, device="cuda"),
        lambda: torch.ones(2).half().type(torch.cuda.FloatTensor),
        lambda: torch.fft.fftfreq(2, device="cuda") * 0 + 1,
        lambda: torch.testing.make_tensor(2, dtype=torch.float32, device="cuda") * 0 + 1,
        lambda: torch.nn.LayerNorm(2, device="cuda").weight,
        lambda: copy.deepcopy(torch.nn.LayerNorm(2).cuda().to("cuda")).weight,
    ],
)
def test_ways_to_get_a_cuda_tensor(gpu, make):
    x = make()
    assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (CUDA, True, False, 0)
    assert real_device(x).type == "cpu"
    assert add_one(x).tolist() == [2, 2]


def test_a_default_device(gpu):
    with torch.device("cuda"):
        x = torch.ones(2, requires_grad=True)
    assert x.cuda() is x


def test_moves_copy_where_they_would_on_a_gpu(gpu):
    host = torch.zeros(2)
    device = host.cuda()
    back = device.cpu()
    device += 1
    assert host.tolist() == back.tolist() == [0, 0]
    assert (back.is_cuda, back.device.type, back.cuda().is_cuda) == (False, "cpu", True)
    assert device.cuda() is device
    assert host.to(device.device) is host
    assert torch.ones(1, device="meta").device.type == "meta"


def test_saving_and_loading(gpu):
    file = io.BytesIO()
    torch.save(torch.ones(2, device="cuda"), file)
    file.seek(0)
    assert torch.load(file, map_location="cuda").tolist() == [1, 1]


def test_generators_and_seeds(gpu):
    def draw():
        generator = torch.Generator(device="cuda").manual_seed(3)
        assert generator.device.type == "cuda"
        return torch.randn(4, device="cuda", generator=generator)

    assert torch.equal(draw(), draw())
    assert isinstance(torch.default_generator, torch.Generator)
    torch.cuda.manual_seed(5)
    state, first = torch.cuda.get_rng_state(), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[first.device]):
        torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), first)


@pytest.mark.parametrize(
    "find", [lambda: torch.Generator("cuda"), lambda: torch.cuda.default_generators[0]]
)
def test_a_kernel_can_take_a_seed_and_an_offset_from_a_generator(gpu, find):
    def take():
        state = generator.get_state()
        taken = state.view(torch.int64).tolist()
        state.view(torch.int64)[1] += 8
        generator.set_state(state)
        return taken

    generator = find()
    generator.manual_seed(7)
    first, second = take(), take()
    generator.manual_seed(7)
    assert [take(), take()] == [first, second]
    assert first[0] == second[0] == 7
    assert first[1] != second[1]


def test_a_generator_can_be_copied(gpu):
    generator = torch.Generator("cuda").manual_seed(1)
    twin = copy.deepcopy(generator)
    assert torch.equal(torch.rand(4, generator=generator), torch.rand(4, generator=twin))


def test_side_streams_that_wait_raise_no_alarm():
    with emulate():
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            assert torch.cuda.current_stream() is side
            out = add_one(torch.ones(2))
            out.record_stream(side)
        main.wait_event(side.record_event())
        torch.cuda.synchronize()
        assert torch.cuda.current_stream() is main


def test_a_test_can_still_patch_torch(gpu, monkeypatch):
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert not torch.cuda.is_available()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
        assert torch.cuda.get_device_capability() == (7, 5)
    assert torch.cuda.is_available()
    assert torch.cuda.get_device_capability() == (9, 0)


class Observed(torch.autograd.Function):
    """Declared outside fake CUDA, as in a library that was imported first."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return add_one(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, upstream):
        return add_one(upstream.contiguous())


def test_autocast_and_its_decorators(gpu):
    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    assert not torch.is_autocast_enabled()
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        product = x @ x
        result = Observed.apply(product)
    assert (product.dtype, result.dtype) == (torch.float16, torch.float32)
    result.sum().backward()
    assert x.grad.tolist() == [[8, 8], [8, 8]]
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.get_autocast_dtype("cuda") == (x @ x).dtype == torch.bfloat16


def test_autocast_widens_what_it_widens_on_cuda(gpu):
    x = torch.ones(2, 2, device="cuda", dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        wide = [x.softmax(-1), x.sum(), x.exp(), x**2, torch.nn.functional.layer_norm(x, (2,))]
        assert x.sum(dtype=torch.float16).dtype == torch.float16
    assert {result.dtype for result in wide} == {torch.float32}
    assert x.exp().dtype == torch.bfloat16


def test_ops_that_torch_has_only_for_cuda(gpu):
    x = torch.full((1, 2), 256.0, device="cuda", dtype=torch.float16)
    total = torch.mm(x, x.T, out_dtype=torch.float32)
    torch.addmm(total, x, x.T, out_dtype=torch.float32, alpha=2, out=total)
    assert (total.dtype, total.item()) == (torch.float32, 3 * 2**17)
    q = torch.ones(1, 1, 2, 8, device="cuda")
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.allclose(torch.nn.functional.scaled_dot_product_attention(q, q, q), q)


def test_a_training_loop(gpu):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=8.0)
    x, losses = torch.randn(8, 4, device="cuda"), []
    for _ in range(10):
        with torch.autocast("cuda"):
            loss = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def ones_beside(x: torch.Tensor) -> torch.Tensor:
    return x + torch.ones(x.shape, device=x.device)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "capture", [torch.jit.script, lambda f: make_fx(f, tracing_mode="fake")(torch.ones(2))]
)
def test_graph_capture(gpu, capture):
    assert capture(ones_beside)(torch.ones(2)).tolist() == [2, 2]


def test_function_transforms(gpu):
    def f(x):
        return (x * torch.empty_like(x).fill_(2) + torch.ones(3, device=x.device)).sum()

    assert torch.func.vmap(torch.func.grad(f))(torch.ones(2, 3)).tolist() == [[2] * 3] * 2
