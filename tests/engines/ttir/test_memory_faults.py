import linecache

import pytest
import torch
import triton
import triton.language as tl
from emulated import launch, unwritten

from kernelgauge.model.errors import KernelFault


def fault_of(function, grid, *args, **constants):
    with pytest.raises(KernelFault) as caught:
        launch(function, grid, *args, **constants)
    return caught.value


def text_at(fault):
    return linecache.getline(fault.source.file, fault.source.line)


@triton.jit
def _copy(x_ptr, out_ptr, shift, count):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    x = tl.load(x_ptr + shift + at, at < count)
    tl.store(out_ptr + at, x, at < count)


@pytest.mark.parametrize(
    ("source", "shift", "program", "offset", "words"),
    [
        (torch.ones(20), 2, 2, 20, "past its end"),
        (torch.ones(20), -2, 0, -2, "before its first element"),
        (torch.ones(64)[8:28], 2, 2, 20, "past its end"),
        (torch.ones(64)[8:28], -2, 0, -2, "before its first element"),
        (torch.ones(4, 16)[:, :10], 0, 1, 10, "in a gap"),
        (torch.ones(1).expand(20), 0, 0, 1, "past its end"),
        (torch.ones(0), 0, 0, 0, "past its end"),
        (torch.ones(20), 2**40, 0, 2**40, "past its end"),
    ],
)
def test_a_stray_read_is_placed(source, shift, program, offset, words):
    fault = fault_of(_copy, (3,), source, torch.zeros(20), shift, 20)
    assert (fault.kind, fault.argument, fault.offset) == ("out_of_bounds", "x_ptr", offset)
    assert fault.program == (program, 0, 0)
    assert words in fault.message and "tl.load" in text_at(fault)


def test_a_stray_write_is_stopped_before_it_lands():
    storage = torch.zeros(32)
    fault = fault_of(_copy, (3,), torch.ones(24), storage[:20], 0, 24)
    assert (fault.argument, fault.offset) == ("out_ptr", 20) and "tl.store" in text_at(fault)
    assert not storage[20:].any()


def test_a_pointer_may_reach_another_arguments_view_of_its_storage():
    storage = torch.arange(16.0)
    launch(_copy, (1,), storage[:4], storage[4:], 0, 8)
    assert storage[4:12].tolist() == list(range(8))


@triton.jit
def _far(x_ptr, a, b):
    lane = tl.arange(0, 4)
    tl.store(x_ptr + (lane * a + lane * b), 1)


def test_an_offset_wraps_in_a_tensor_beyond_int32():
    x = torch.empty(2**31 + 2**20, dtype=torch.int8)  # never touched, so it takes no memory
    half = 2**31 // 6 + 2
    fault = fault_of(_far, (1,), x, half, half + 1)
    assert (fault.kind, fault.offset) == ("out_of_bounds", 6 * half + 3 - 2**32)


@triton.jit
def _read_word(address_ptr, bytes_ptr, out_ptr, shift, DIRECT: tl.constexpr):
    word = bytes_ptr + shift if DIRECT else tl.load(address_ptr)
    tl.store(out_ptr, tl.load(word.to(tl.pointer_type(tl.int32))))


def test_misaligned_and_wild_pointers():
    raw, out = torch.arange(16, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32)
    launch(_read_word, (1,), torch.tensor([0]), raw, out, 4, DIRECT=True)
    assert out.item() == 0x07060504
    fault = fault_of(_read_word, (1,), torch.tensor([0]), raw, out, 6, DIRECT=True)
    assert (fault.kind, fault.offset) == ("misaligned", 6)
    for address in (0, 0xBAD0, -8):
        fault = fault_of(_read_word, (1,), torch.tensor([address]), raw, out, 0, DIRECT=False)
        assert fault.kind == "out_of_bounds" and "lies in no tensor" in fault.message


@triton.jit
def _use(x_ptr, out_ptr, kept, HOW: tl.constexpr):
    row, col = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + row * 16 + col)
    y = tl.zeros((16, 16), tl.float32)
    if HOW == "where":
        y = tl.where(row < kept, x, 0)
    elif HOW == "maximum":
        y = tl.where(row < kept, tl.maximum(x, 0), 0)
    elif HOW == "dot":
        y = tl.where(row < kept, tl.dot(x.to(tl.float16), y.to(tl.float16)), 0)
    elif HOW == "sum":
        y += tl.sum(tl.where(tl.arange(0, 16) < kept, tl.sum(x, 1), 0))
    elif HOW == "scan":
        y = tl.where(col < kept, tl.cumsum(x.T, 1), 0)
    elif HOW == "mask":
        y = tl.load(x_ptr + col + row * 0, (row < kept) & (x > 0), 0)
    elif HOW == "address":
        y = tl.load(x_ptr + (x > 0), row < kept, 0)
    elif HOW == "branch":
        if tl.max(tl.where(row < kept, x, 0)) > 0:
            tl.store(out_ptr, 1)
    elif HOW == "loop":
        for at in range(kept):
            y += tl.where(row == at, x, 0)
    tl.store(out_ptr + row * 16 + col, y)


@pytest.mark.parametrize(
    "how", ["where", "maximum", "dot", "sum", "scan", "mask", "address", "branch", "loop"]
)
def test_unwritten_memory_is_a_fault_only_if_it_matters(how):
    x = unwritten(16, 16)
    x[:10] = 1
    launch(_use, (1,), x, torch.zeros(16, 16), 10, HOW=how)
    fault = fault_of(_use, (1,), x, torch.zeros(16, 16), 11, HOW=how)
    assert (fault.kind, fault.argument, fault.offset // 16) == ("uninitialized", "x_ptr", 10)
    assert "x = tl.load" in text_at(fault)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32], ids=str
)
def test_unwritten_memory_is_placed(dtype):
    x = unwritten(24, dtype=dtype)
    x[:19] = 1
    fault = fault_of(_copy, (3,), x, torch.zeros(24, dtype=dtype), 0, 24)
    assert (fault.kind, fault.program, fault.offset) == ("uninitialized", (2, 0, 0), 19)


def test_an_ordinary_nan_was_written():
    out = torch.zeros(8)
    launch(_copy, (1,), torch.full((8,), torch.nan), out, 0, 8)
    assert out.isnan().all()


@triton.jit
def _count(out_ptr, limit):
    tl.device_assert(tl.program_id(1) < limit, "too many")
    tl.atomic_add(out_ptr, 1.0)


def test_an_atomic_needs_a_value_to_start_from():
    assert fault_of(_count, (2,), unwritten(1), 9).kind == "uninitialized"


def test_device_assert():
    fault = fault_of(_count, (2, 5), torch.zeros(1), 3)
    assert (fault.kind, fault.program) == ("device_assert", (0, 3, 0)) and "too many" in str(fault)


def test_grid_limits():
    out = torch.zeros(1)
    for grid in [(1, 65536), (1, 1, 65536), (2**31,), (-1,)]:
        assert fault_of(_count, grid, out, 2**20).kind == "grid_limit"
    launch(_count, (0, 5), out, 2**20)
    launch(_count, (2, 65535), out, 2**20)
    assert out.item() == 2 * 65535


@triton.jit
def _gather_by_bytes(x_ptr, at_ptr, out_ptr):
    lane = tl.arange(0, 16)
    tl.store(out_ptr + lane, tl.load(x_ptr + tl.load(at_ptr + lane)))


def test_int8_offsets_that_wrap_are_not_consecutive():
    at = torch.arange(120, 136).to(torch.int8)
    assert fault_of(_gather_by_bytes, (1,), torch.ones(200), at, torch.ones(16)).offset == -128
