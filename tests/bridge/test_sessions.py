import contextlib
import contextvars
import gc
import threading
import weakref

import pytest
import torch
import triton
import triton.language as tl
from host_kernels import add_one, add_one_kernel, fill_table_kernel, tuned_sum
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgauge import bridge
from kernelgauge.bridge import Tuning, emulate, session, unwritten
from kernelgauge.engines.ttir import launcher
from kernelgauge.model.errors import KernelFault, Unsupported, UsageError
from kernelgauge.model.findings import Kind


@triton.jit
def copy_tile(source, out_ptr):
    at = tl.arange(0, 8)
    tl.store(out_ptr + at[:, None] * 8 + at[None, :], source.load([0, 0]))


@triton.jit
def copy_tile_on_device(x_ptr, out_ptr):
    copy_tile(tl.make_tensor_descriptor(x_ptr, [8, 8], [8, 1], [8, 8]), out_ptr)


@triton.jit
def weighted_sum(pointers, weights, bias_ptr, out_ptr):
    total = tl.load(pointers[0]) * weights[0] + tl.load(pointers[1]) * weights[1]
    if bias_ptr is not None:
        total += tl.load(bias_ptr)
    tl.store(out_ptr, total)


@triton.jit
def widen(out_ptr, n):
    tl.store(out_ptr, n.to(tl.int64))


@triton.jit
def names_torch(out_ptr, DTYPE: tl.constexpr):
    if torch.float32 == DTYPE and torch.version.hip is None:
        tl.store(out_ptr, 1)


def test_a_kernel_may_name_torch():
    out = torch.zeros(1)
    with emulate():
        names_torch[(1,)](out, torch.float32)
    assert out.item() == 1


def test_a_launch_runs_and_is_recorded():
    x = torch.arange(40.0)
    with session("cpu") as s:
        assert torch.equal(add_one(x), x + 1)
    (launch,) = s.launches
    assert (launch.kernel, launch.grid) == ("add_one_kernel", (3, 1, 1))
    assert launch.lines_reached == launch.lines
    assert {line.file for line in launch.lines} == {add_one_kernel.fn.__code__.co_filename}


def test_a_fault_is_kept_when_the_wrapper_swallows_it():
    with session("cpu") as s, contextlib.suppress(Exception):
        add_one(torch.ones(10), n=11)
    assert s.problem.kind is Kind.OUT_OF_BOUNDS
    assert len(s.launches) == 1


def test_a_failure_of_the_emulator_is_not_blamed_on_the_kernel(monkeypatch):
    monkeypatch.setattr(launcher, "launch", lambda *args, **kwargs: [][0])
    with emulate(), pytest.raises(Unsupported, match="emulator failed with IndexError"):
        add_one(torch.ones(4))


def test_views_start_at_their_offset_and_stay_resizable():
    x = torch.arange(12.0)
    with emulate():
        assert add_one(x[8:]).tolist() == [9, 10, 11, 12]
    assert x.resize_(100).numel() == 100


def test_a_launch_keeps_no_tensor_alive():
    _, total = tuned_sum(16, 32)
    gc.disable()
    try:
        with emulate():
            x = torch.ones(100)
            storage = weakref.ref(x.untyped_storage())
            total(x)
            del x
            assert storage() is None
    finally:
        gc.enable()


def test_tuples_and_none():
    two, three, out = torch.tensor([2.0]), torch.tensor([3.0]), torch.zeros(1)
    with emulate():
        weighted_sum[(1,)]((two, three), (1, 10), None, out)
        assert out.item() == 32
        weighted_sum[(1,)]((two, three), (0.5, 2), three, out)
        assert out.item() == 10


def test_a_reinterpreted_tensor():
    bits = torch.ones(4).view(torch.int32)
    out = torch.zeros(4)
    with emulate():
        add_one_kernel[(1,)](triton.reinterpret(bits, tl.float32), out, 4, BLOCK=16)
    assert out.tolist() == [2] * 4


@pytest.mark.parametrize("padding", ["zero", "nan"])
def test_a_host_descriptor(padding):
    x, out = torch.randn(5, 8), torch.ones(8, 8)
    with emulate():
        copy_tile[(1,)](TensorDescriptor.from_tensor(x, [8, 8], padding), out)
    assert torch.equal(out[:5], x)
    assert (out[5:].isnan() if padding == "nan" else out[5:] == 0).all()


def test_a_device_descriptor_needs_an_allocator_where_there_is_tma():
    x, out = torch.randn(8, 8), torch.zeros(8, 8)
    sizes = []

    def with_allocator():
        triton.set_allocator(lambda size, alignment, stream: sizes.append(size))
        copy_tile_on_device[(1,)](x, out)

    with emulate("a100"):
        copy_tile_on_device[(1,)](x, torch.zeros(8, 8))
    with emulate("h100"):
        with pytest.raises(RuntimeError, match="no allocator"):
            contextvars.Context().run(copy_tile_on_device[(1,)], x, out)
        contextvars.Context().run(with_allocator)
    assert torch.equal(out, x)
    assert sizes == [128]


@pytest.mark.parametrize("inside", [True, False])
def test_a_pointer_table_reaches_any_live_tensor(inside):
    rows = [torch.zeros(4), torch.zeros(12)[8:]]
    with emulate() if inside else contextlib.nullcontext():
        table = torch.tensor([row.data_ptr() for row in rows])
    with emulate():
        fill_table_kernel[(2,)](table, BLOCK=4)
    assert [row.tolist() for row in rows] == [[1] * 4, [2] * 4]


def test_a_pointer_table_with_a_wild_address_is_a_fault():
    with emulate(), pytest.raises(KernelFault):
        fill_table_kernel[(1,)](torch.tensor([4096]), BLOCK=4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_output_left_unwritten_is_marked(device, dtype):
    with session(device):
        x = torch.ones(10, dtype=dtype, device="cuda")
        partial, whole = add_one(x, n=7), add_one(x)
        others = [x.new_empty(3), torch.empty_like(x), torch.empty_strided((2,), (3,), dtype=dtype)]
    assert unwritten(partial).tolist() == [False] * 7 + [True] * 3
    assert unwritten(whole) is None
    assert all(unwritten(tensor).all() for tensor in others)


def test_using_unwritten_memory_is_a_fault():
    with emulate(), pytest.raises(KernelFault) as caught:
        add_one(torch.empty(4, device="cuda"))
    assert caught.value.kind is Kind.UNINITIALIZED


def test_compile_errors_are_tritons_own():
    out = torch.zeros(1, dtype=torch.int64)
    with emulate():
        widen[(1,)](out, 2)
        with pytest.raises(triton.CompilationError):  # an argument equal to 1 is a constant
            widen[(1,)](out, 1)
        with pytest.raises(triton.CompilationError, match="power of 2"):
            add_one_kernel[(1,)](out, out, 1, BLOCK=3)
        with pytest.raises(bridge.COMPILE_ERRORS, match="threads"):
            widen[(1,)](out, 2, num_warps=64)
        with pytest.raises(KeyError, match="num_waves"):
            widen[(1,)](out, 2, num_waves=2)
        with pytest.raises(TypeError):
            widen[(1.5,)](out, 2)


def test_a_warmed_up_kernel_launches_later():
    x, out = torch.ones(20), torch.zeros(20)
    with session("cpu") as s:
        compiled = add_one_kernel.warmup(torch.float32, torch.float32, 20, BLOCK=16, grid=(1,))
        assert not s.launches
        assert compiled.metadata.num_warps == 4
        compiled[(2, 1, 1)](x, out, 20, 16)
        with pytest.raises(Unsupported, match="no cubin"):
            compiled.asm["cubin"]
    assert out.tolist() == [2] * 20


def test_launches_that_share_compiled_code_share_a_hash():
    def hash_of(n, **options):
        return add_one_kernel.warmup(torch.float32, torch.float32, n, grid=(1,), **options).hash

    with session("cpu"):
        assert hash_of(20, BLOCK=16) == hash_of(21, BLOCK=16) != hash_of(20, BLOCK=32)
        assert hash_of(20, BLOCK=16) != hash_of(20, BLOCK=16, num_warps=8)


def test_another_thread_shares_the_session():
    with session("cpu") as s:
        worker = threading.Thread(target=add_one, args=(torch.ones(4),))
        worker.start()
        worker.join()
    assert len(s.launches) == 1


def test_a_native_session_passes_launches_to_triton(monkeypatch):
    grids = []

    def run(function, *args, grid, warmup, **kwargs):
        grids.append(grid({**dict(zip(function.arg_names, args, strict=False)), **kwargs}))

    monkeypatch.setattr("kernelgauge.bridge.triton.launch._real_run", run)
    with emulate(), session("cuda", tuning=Tuning(pick=1)) as s:
        assert not torch.ones(1).is_cuda
        tuned_sum(16, 32)[1](torch.ones(100))
    assert grids == [(4, 1, 1)]
    assert s.launches[0].constants == {"BLOCK": 32}


def test_a_session_without_fake_cuda_still_emulates():
    x, out = torch.ones(4), torch.zeros(4)
    with session("cpu", gpu=None):
        assert not x.is_cuda
        add_one_kernel[(1,)](x, out, 4, BLOCK=16)
    assert out.tolist() == [2] * 4


@pytest.mark.parametrize("gpu", ["v100", "gfx942", 90])
def test_an_unknown_gpu_is_refused(gpu):
    with pytest.raises(UsageError, match="choose one of a100, h100, b200"), emulate(gpu):
        pass


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "4.0.0", "nightly"])
def test_an_unknown_triton_is_refused(monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    with pytest.raises(UsageError, match=rf"Triton {version} is installed.*3\.6 to 3\.9"):
        bridge.versions.require_known_triton()
