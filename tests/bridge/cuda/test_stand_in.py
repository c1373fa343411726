"""What the stand-in runtime answers, and what it refuses."""

import pytest
import torch
from cuda_inputs import line_with, load_extension

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind

ONE = [1, 1, 1]
KIB = 1 << 10


@pytest.fixture(scope="module")
def extension():
    return load_extension()


@pytest.fixture
def x(extension):
    with bridge.session("cpu", emulation=bridge.Emulation(host_apart=True)):
        yield torch.arange(1.0, 7.0, device="cuda")


@pytest.mark.parametrize(
    ("gpu", "facts"), [("a100", [8, 108, 163 * KIB, 4, 512]), ("h100", [9, 132, 227 * KIB, 5, 512])]
)
def test_the_card_is_the_one_that_is_named(extension, gpu, facts):
    with kg.emulate(gpu):
        assert extension.describe_card() == facts


@pytest.mark.parametrize(
    ("grid", "block", "shared", "kind", "words"),
    [
        ([0, 1, 1], ONE, 0, Kind.GRID_LIMIT, "is empty"),
        ([1, 65536, 1], ONE, 0, Kind.GRID_LIMIT, "65,536 blocks along y"),
        (ONE, [32, 33, 1], 0, Kind.GRID_LIMIT, "1,056 threads, and the limit is 1,024"),
        (ONE, [1, 1, 65], 0, Kind.GRID_LIMIT, "65 threads along z"),
        (ONE, [513, 1, 1], 0, Kind.GRID_LIMIT, "__launch_bounds__ allows 512"),
        (ONE, ONE, 48 * KIB + 1, Kind.COMPILE, "cudaFuncSetAttribute"),
    ],
)
def test_a_launch_that_the_card_refuses(extension, x, grid, block, shared, kind, words):
    with pytest.raises(KernelFault, match=words) as caught:
        extension.launch_with(grid, block, shared, 48 * KIB)
    assert caught.value.kind is kind
    assert caught.value.source == line_with("idle_kernel() {}", "runtime.cu")


def test_shared_memory_is_granted_up_to_the_cards_own_limit(extension):
    with kg.emulate("h100"):
        extension.launch_with([1, 2, 1], [512, 1, 1], 200 * KIB, 200 * KIB)
    with kg.emulate("a100"), pytest.raises(RuntimeError, match="CUDA error: invalid argument"):
        extension.launch_with(ONE, ONE, 200 * KIB, 200 * KIB)


@pytest.mark.parametrize("how", ["cudaMalloc", "cached", "from_blob"])
def test_memory_that_is_no_tensor(extension, x, how):
    assert extension.through_scratch(x, how).tolist() == (6 * x).tolist()


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("too small", Kind.OUT_OF_BOUNDS, "out"),
        ("unwritten", Kind.UNINITIALIZED, "x"),
        ("freed", Kind.OUT_OF_BOUNDS, "24 bytes from cudaMalloc, which has been freed"),
        ("dangling", Kind.OUT_OF_BOUNDS, "`empty_like`, which has been freed"),
    ],
)
def test_its_faults(extension, x, how, kind, words):
    with pytest.raises(KernelFault, match=words) as caught:
        extension.through_scratch(x, how)
    assert caught.value.kind is kind


def test_copies_and_fills_keep_to_their_tensors(extension, x):
    on_host = torch.zeros(2)
    extension.copy_bytes(on_host, x[4:], 8)
    extension.fill_bytes(x[:2], 0, 8)
    extension.fill_bytes(x[2:], 0x40, 4)
    assert on_host.tolist() == [5, 6]
    assert x.view(torch.int32)[:3].tolist() == [0, 0, 0x40404040] and x[3] == 4
    with pytest.raises(KernelFault, match="reads 4 bytes past the end of argument 2"):
        extension.copy_bytes(x.clone(), x[:2], 12)
    with pytest.raises(KernelFault, match="writes between the elements of argument 1"):
        extension.fill_bytes(x[::2], 0, 12)
    with pytest.raises(KernelFault, match="it is a CPU tensor"):
        extension.fill_bytes(on_host, 0, 8)


def test_a_constant_is_copied_to_and_from_its_symbol(extension, x):
    assert extension.scale_by_symbol(x, 5).tolist() == (5 * x).tolist()


@pytest.mark.parametrize("how", ["event", "blocking"])
def test_streams_that_are_in_order(extension, x, how):
    assert extension.scale_on_stream(x, how).tolist() == (6 * x).tolist()


def test_a_stream_that_does_not_wait_races(extension, x):
    with pytest.raises(KernelFault, match="on another stream") as caught:
        extension.scale_on_stream(x, "at once")
    assert caught.value.kind is Kind.RACE


def test_a_graph_replays_the_launches_on_its_own_stream(extension, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = extension.scale(x, 2)
    x += 1
    graph.replay()
    assert out.tolist() == (2 * x).tolist()


def test_philox_follows_the_seed_and_advances(extension, x):
    torch.manual_seed(7)
    first, second = extension.draw_philox(), extension.draw_philox()
    torch.manual_seed(7)
    assert extension.draw_philox() == first
    assert first[0] == second[0] == 7 and first[1] != second[1]
