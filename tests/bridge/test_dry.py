import pytest
import torch
from host_kernels import add_one, add_one_kernel, fill_table_kernel, tuned_sum

from kernelgauge.bridge import Tuning, dry_run, stubbed
from kernelgauge.model.errors import Unsupported

HUGE = 1 << 34


class AddOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return add_one(x)

    @staticmethod
    def backward(ctx, upstream):
        return add_one(upstream.contiguous())


def test_forward_and_backward_are_recorded_without_memory():
    with dry_run() as dry:
        x = torch.randn(HUGE, device="cuda", requires_grad=True)
        AddOne.apply(x).sum().backward()
    assert [launch.grid for launch in dry.launches] == [(HUGE // 16, 1, 1)] * 2
    source, target, n = dry.launches[0].args
    assert (source.buffer.data, source.buffer.nbytes, n) == (None, 4 * HUGE, HUGE)
    assert source.buffer.address != target.buffer.address
    assert dry.launches[0].kernel.name == "add_one_kernel"


def test_small_integer_tensors_keep_their_values_beside_meta_ones():
    with dry_run() as dry:
        x = torch.empty(1 << 16, 1 << 16, device="cuda")
        lengths = torch.tensor([3, 4], device=x.device)
        offsets = lengths.cumsum(0)
        assert offsets[-1].item() == 7
        assert (x[offsets] * lengths[:, None]).shape == (2, 1 << 16)
        assert x[:2][lengths > 3].shape == (1, 1 << 16)
        assert offsets.new_zeros(HUGE).shape == (HUGE,)
        positions = torch.arange(1 << 19, device="cuda")
        assert (positions[:, None] >= positions).shape == (1 << 19, 1 << 19)
        add_one(offsets)
        offsets += 1
    assert dry.launches[0].args[0].buffer.data.view("int64").tolist() == [3, 7]


@pytest.mark.parametrize(
    "need",
    [
        lambda x, counts: x.sum().item(),
        lambda x, counts: x.tolist(),
        lambda x, counts: x.cpu(),
        lambda x, counts: x.nonzero(),
        lambda x, counts: x[x > 0],
        lambda x, counts: add_one(counts).tolist(),
        lambda x, counts: int(add_one(counts)[0]),
        lambda x, counts: counts.add_(x.argmax())[0].item(),
    ],
)
def test_needing_values_is_unsupported(need):
    with dry_run() as dry, pytest.raises(Unsupported, match="needs values"):
        need(torch.ones(4, device="cuda"), torch.ones(4, dtype=torch.int64, device="cuda"))
    assert isinstance(dry.problem, Unsupported)


def test_a_pointer_table_resolves():
    with dry_run() as dry:
        rows = [torch.empty(n, device="cuda") for n in (4, HUGE)]
        fill_table_kernel[(2,)](torch.tensor([row.data_ptr() for row in rows]).cuda(), BLOCK=4)
    (launch,) = dry.launches
    addresses = launch.args[0].buffer.data.view("int64").tolist()
    assert [launch.resolve(address).nbytes for address in addresses] == [16, 4 * HUGE]
    assert launch.resolve(addresses[0] + 16) is None


def test_specializations_are_those_of_a_gpu():
    with dry_run() as dry:
        for n in (16, 32, 33, 1):
            add_one(torch.empty(n, device="cuda"))
    first, second, third, fourth = (launch.specialization for launch in dry.launches)
    assert first == second
    assert len({first, third, fourth}) == 3


def test_an_amd_gpu_and_the_configs_of_an_autotuner():
    tuned, _ = tuned_sum(16, 32)
    with dry_run("mi300x", Tuning(pick=1)) as dry:
        assert torch.version.hip and torch.cuda.get_device_properties().warp_size == 64
        tuned[(1,)](torch.empty(8, device="cuda"), torch.empty(1, device="cuda"), 8)
    (launch,) = dry.launches
    assert launch.call.kwargs["BLOCK"] == 32
    assert [keywords["BLOCK"] for _, keywords in launch.configs] == [16, 32]


def test_an_observer_sees_launches_ops_and_waits():
    seen = []

    class Observer:
        sync = seen.append

        def launch(self, launch):
            seen.append(launch.name)

        def op(self, op, args, kwargs, run):
            seen.append(str(op))
            return run()

    with dry_run(observer=Observer()) as dry:
        add_one(torch.ones(4, device="cuda"))
        torch.cuda.synchronize()
    ops = ["aten.ones.default", "aten.empty.memory_format"]
    assert seen == [*ops, "add_one_kernel", "torch.cuda.synchronize()"]
    assert not dry.launches


def test_a_stubbed_launch_binds_and_does_nothing():
    x, out = torch.ones(4), torch.zeros(4)
    with stubbed(device="cpu"):
        add_one_kernel[(1,)](x, out, 4, BLOCK=16)
        with pytest.raises(TypeError, match="BLOCK"):
            add_one_kernel[(1,)](x, out, 4)
    assert not out.any()
