"""What the stand-in card models, seen from one process."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]

MIB = 1 << 20


@triton.jit
def _add_one(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at) + 1)


def test_tensors_are_on_their_device_and_do_not_mix():
    first, second = torch.ones(4, device="cuda"), torch.ones(4, device="cuda:1")
    assert (first.device.index, (second * 2).device.index) == (0, 1)
    assert (first + second.to(first.device)).tolist() == [2] * 4
    for other in (second, torch.ones(4)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    with pytest.raises(TypeError, match="cuda:0"):
        first.numpy()
    with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
        torch.ones(4, device="cuda:2")


def test_each_thread_has_a_current_device():
    with torch.cuda.device(1), ThreadPoolExecutor() as pool:
        assert torch.empty(1, device="cuda").device.index == 1
        assert torch.accelerator.current_device_index() == 1
        assert pool.submit(torch.cuda.current_device).result() == 0


def test_backward_runs_on_the_thread_of_its_device():
    seen = []
    x = torch.ones(2, device="cuda:1", requires_grad=True)
    y = x * 3
    y.register_hook(lambda _: seen.extend([threading.get_ident(), torch.cuda.current_device()]))
    y.sum().backward()
    assert seen[0] != threading.get_ident()
    assert (seen[1], x.grad.tolist()) == (1, [3, 3])


def test_each_device_has_a_generator():
    torch.manual_seed(0)
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    first = torch.randn(4, device="cuda").tolist()
    assert torch.randn(4, device="cuda").tolist() != first
    assert torch.randn(4, device="cuda:1").tolist() == first
    torch.cuda.set_rng_state(state, 0)
    assert torch.randn(4, device="cuda").tolist() == first
    own = torch.Generator("cuda").manual_seed(0)
    assert torch.randn(4, device="cuda", generator=own).tolist() == first
    torch.dropout(torch.ones(4, device="cuda"), 0.5, True)
    assert torch.equal(torch.get_rng_state(), host)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.randn(4, device="cuda", generator=torch.Generator())


def test_deepcopy_and_saving_keep_the_device(tmp_path):
    x = torch.arange(4.0, device="cuda:1")[1:]
    torch.save(x, tmp_path / "x.pt")
    for twin in (copy.deepcopy(x), torch.load(tmp_path / "x.pt")):
        assert (twin.device, twin.tolist()) == (x.device, [1, 2, 3])
        assert twin.data_ptr() != x.data_ptr()


def test_a_storage_can_be_resized():
    x = torch.ones(4, device="cuda:1")
    assert x.untyped_storage().resize_(4096).nbytes() == 4096
    assert (x.untyped_storage().device, x.tolist()) == (x.device, [1] * 4)


def test_autocast():
    x = torch.ones(4, 4, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        product = x @ x
        probabilities = product.softmax(-1)
    assert (product.dtype, probabilities.dtype) == (torch.float16, torch.float32)
    probabilities.sum().backward()


def test_a_compiled_function_runs_forward_and_backward():
    x = torch.full((4,), 3.0, device="cuda", requires_grad=True)
    torch.compile(lambda x: (x * x).sum(), fullgraph=True)(x).backward()
    assert x.grad.tolist() == [6] * 4


def test_a_kernel_takes_pinned_memory_and_no_other_host_memory():
    out = torch.empty(4, device="cuda")
    pinned = torch.ones(4).pin_memory()
    _add_one[(1,)](pinned, out, 4)
    assert pinned.is_pinned() and out.tolist() == [2] * 4
    with pytest.raises(ValueError, match="cpu tensor"):
        _add_one[(1,)](torch.ones(4), out, 4)


def test_an_access_that_leaves_its_tensor_lands_beside_it():
    whole = torch.zeros(8, device="cuda")
    _add_one[(1,)](whole[:2], whole[:2], 4)
    assert whole.tolist() == [1] * 4 + [0] * 4
    _add_one[(1,)](torch.empty(1, device="cuda"), torch.empty(1024, device="cuda"), 1024)
    torch.cuda.synchronize()


@triton.jit
def _careless(out_ptr, zero):
    tl.device_assert(zero > 0)
    tl.store(out_ptr, tl.program_id(0))
    tl.store(out_ptr + 1, 7 // zero)


def test_a_race_a_zero_divisor_and_an_assert_without_debug_go_unreported():
    out = torch.zeros(2, dtype=torch.int32, device="cuda")
    _careless[(2,)](out, 0)
    assert out[0].item() in (0, 1)
    assert out[1].item() == -1


@triton.jit
def _follow(table_ptr, out_ptr):
    at = tl.program_id(0)
    tl.store(out_ptr + at, tl.load(tl.load(table_ptr + at).to(tl.pointer_type(tl.float32))))


def test_a_pointer_table():
    tensors = [torch.full((1,), value, device="cuda") for value in (3.0, 5.0)]
    table = torch.tensor([tensor.data_ptr() for tensor in tensors], device="cuda")
    out = torch.empty(2, device="cuda")
    _follow[(2,)](table, out)
    assert out.tolist() == [3, 5]


@triton.jit
def _square(x_ptr, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + at)
    corner = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)
    tl.store(x_ptr + corner, tl.dot(x, x.T))


def test_the_limits_of_a_launch():
    x = torch.zeros(4, device="cuda")
    with pytest.raises(RuntimeError, match="invalid argument"):
        _add_one[(1, 65536)](x, x, 4)
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        _square[(1,)](x, 64, num_warps=16)


@triton.jit
def _described(x_ptr):
    tl.make_tensor_descriptor(x_ptr, [32], [1], [32]).store([0], tl.full([32], 1, tl.float32))


def test_a_descriptor_asks_the_allocator_of_the_calling_thread():
    x, sizes = torch.zeros(32, device="cuda"), []

    def allocate(size, alignment, stream):
        sizes.append(size)
        return torch.empty(size, dtype=torch.int8, device="cuda")

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="no allocator was set"):
            pool.submit(_described[(2,)], x).result()
        pool.submit(triton.set_allocator, allocate)
        pool.submit(_described[(2,)], x).result()
    assert (sizes, x.sum().item()) == ([256], 32)


def test_launch_hooks_are_called(monkeypatch):
    x, seen = torch.zeros(4, device="cuda"), []

    def hook(metadata):
        seen.append((metadata.get()["name"], x[0].item()))

    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", hook)
    monkeypatch.setattr(triton.knobs.runtime, "launch_exit_hook", hook)
    _add_one[(1,)](x, x, 4)
    assert seen == [("_add_one", 0), ("_add_one", 1)]


def test_the_autotuner_picks_the_config_that_does_least():
    configs = [triton.Config({"BLOCK": block}) for block in (64, 4, 16)]
    tuned = triton.autotune(configs, key=[])(_add_one)
    x = torch.zeros(64, device="cuda")
    tuned[(1,)](x, x)
    assert tuned.best_config.kwargs == {"BLOCK": 4}


def test_events_time_the_work_of_their_stream():
    def elapsed(size, stream):
        x = torch.empty(size, device="cuda")
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        with torch.cuda.stream(stream):
            x.zero_()
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end)

    home = torch.cuda.current_stream()
    assert elapsed(10, home) == pytest.approx(elapsed(10, home))
    assert elapsed(1000, torch.cuda.Stream()) == 0 < elapsed(10, home) < elapsed(1000, home)


def test_a_graph_runs_when_it_is_replayed():
    x, graph, factor = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), torch.tensor(2.0)
    with torch.cuda.graph(graph):
        x.add_(1)
        out = x * factor
        _add_one[(1,)](out, out, 4)
        noise = torch.rand(4, device="cuda")
    assert x.tolist() == [0] * 4
    factor.zero_()
    graph.replay()
    first_noise = noise.tolist()
    graph.replay()
    assert out.tolist() == [5] * 4
    assert noise.tolist() != first_noise


def test_only_a_stream_that_joins_is_captured():
    x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    joined, apart = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        joined.wait_stream(torch.cuda.current_stream())
        for element, stream in zip(x, (joined, apart), strict=True):
            with torch.cuda.stream(stream):
                element.add_(1)
        torch.cuda.current_stream().wait_stream(joined)
    assert x.tolist() == [0, 1]
    graph.replay()
    assert x.tolist() == [1, 1]


def test_graphs_share_a_pool_that_other_tensors_stay_out_of():
    pool, graphs, addresses = torch.cuda.graph_pool_handle(), [], []
    for _ in range(2):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            addresses.append(torch.ones(4, device="cuda").data_ptr())
    assert addresses[0] == addresses[1] != torch.ones(4, device="cuda").data_ptr()


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_make_graphed_callables():
    x = torch.ones(4, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(lambda x: x * x, (x,))
    y = torch.full((4,), 3.0, device="cuda", requires_grad=True)
    assert torch.autograd.grad(graphed(y).sum(), y)[0].tolist() == [6] * 4


def capture_again(x):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.zero_()


def replace_the_state(x):
    generator = torch.cuda.default_generators[0]
    generator.graphsafe_set_state(generator.clone_state())


@pytest.mark.parametrize("mend", [capture_again, replace_the_state])
@pytest.mark.parametrize("wait", [torch.Tensor.item, lambda x: torch.cuda.synchronize()])
def test_a_failed_capture_leaves_its_stream_and_spoils_the_generator(wait, mend):
    x, home = torch.zeros(1, device="cuda"), torch.cuda.current_stream()
    failure = pytest.raises(torch.AcceleratorError, match="previous error during capture")
    with failure, torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(x)
    assert torch.cuda.current_stream() != home
    torch.cuda.set_stream(home)
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="Offset increment outside graph capture"):
        x.normal_()
    mend(x)
    x.normal_()


def test_memory_is_cached_until_the_cache_is_emptied():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    x = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == allocated + x.nbytes
    del x
    assert torch.cuda.memory_allocated() == allocated
    assert torch.cuda.max_memory_allocated() == allocated + 256 * MIB
    assert torch.accelerator.memory_reserved() == reserved + 256 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved


def test_memory_runs_out():
    total = torch.cuda.mem_get_info()[1]
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(total + 1, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1, device="cuda").expand(1 << 40).sin()
    torch.cuda.set_per_process_memory_fraction(0.25)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="allowed"):
            torch.empty(total // 2, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
