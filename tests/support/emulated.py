"""Runs single IR operations, and Triton kernels, on the emulator alone."""

import numpy as np
import torch

from kernelgauge import bridge
from kernelgauge.bridge.triton import binding
from kernelgauge.bridge.triton.launch import TritonCall
from kernelgauge.engines import ttir
from kernelgauge.engines.core.records import UNWRITTEN, Buffer, Pointer
from kernelgauge.engines.ttir import ir
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu

ELEMENTS = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pointer(name, tensor):
    storage = tensor.untyped_storage()
    address, data = storage._cdata << 8, None
    if not tensor.is_meta:
        address = storage.data_ptr()
        data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    buffer = Buffer(address, storage.nbytes(), data)
    offset = tensor.storage_offset() * tensor.itemsize
    return Pointer(name, buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.itemsize)


def unwritten(*shape, dtype=torch.float32):
    tensor = torch.empty(*shape, dtype=dtype)
    tensor.view(-1).view(torch.int16).fill_(UNWRITTEN)
    return tensor


def prepare(function, *args, **constants):
    """The kernel and its arguments. No integer may be 1, which Triton makes a constant."""
    stand_ins = [torch.empty(1, dtype=arg.dtype) if torch.is_tensor(arg) else arg for arg in args]
    kernel = ttir.Kernel(ir.parse(ttir_text(function, *stand_ins, **constants)))
    named = zip(function.arg_names, args, strict=False)
    return kernel, [pointer(name, arg) if torch.is_tensor(arg) else arg for name, arg in named]


def launch(function, grid, *args, **constants):
    kernel, bound = prepare(function, *args, **constants)
    return ttir.launch(kernel, grid, bound)


def survey(function, grid, *args, **constants):
    kernel, bound = prepare(function, *args, **constants)
    return ttir.survey(kernel, grid, bound)


def apply(name, *operands, attributes="", dtype=None, shape=None, region=""):
    """The result of one operation, in a kernel that loads its operands and stores that."""
    result = torch.zeros(
        operands[0].shape if shape is None else shape, dtype=dtype or operands[0].dtype
    )
    tensors, lines, types = [*(x.contiguous() for x in operands), result], [], []
    for at, tensor in enumerate(tensors):
        element, count = ELEMENTS[tensor.dtype], tensor.numel()
        flat, dims = f"tensor<{count}x!tt.ptr<{element}>>", "".join(f"{n}x" for n in tensor.shape)
        indices = f"tensor<{count}xi32>"
        types.append(f"tensor<{dims}{element}>")
        lines += [
            f'%i{at} = "tt.make_range"() <{{start = 0, end = {count}}}> : () -> {indices}',
            f'%s{at} = "tt.splat"(%a{at}) : () -> {flat}',
            f'%f{at} = "tt.addptr"(%s{at}, %i{at}) : () -> {flat}',
            f'%p{at} = "tt.reshape"(%f{at}) : () -> tensor<{dims}!tt.ptr<{element}>>',
        ]
    count = len(operands)
    lines += [f'%x{at} = "tt.load"(%p{at}) : () -> {types[at]}' for at in range(count)]
    uses = ", ".join(f"%x{at}" for at in range(count))
    body = f" ({{\n{region}\n}})" if region else ""
    lines += [
        f'%y = "{name}"({uses}) <{{{attributes}}}>{body} : () -> {types[-1]} loc("one.py":7:1)',
        f'"tt.store"(%p{count}, %y) : () -> ()',
        '"tt.return"() : () -> ()',
    ]
    parameters = ", ".join(f"%a{at}: !tt.ptr<{ELEMENTS[x.dtype]}>" for at, x in enumerate(tensors))
    text = "\n".join(
        ['"builtin.module"() ({', '"tt.func"() <{sym_name = "one"}> ({', f"^bb0({parameters}):"]
        + lines
        + ["}) : () -> ()"] * 2
    )
    args = [_written(pointer(f"a{at}", tensor)) for at, tensor in enumerate(tensors)]
    ttir.launch(ttir.Kernel(ir.parse(text)), (1,), args)
    return result


def _written(arg):
    """Random bits may spell the pattern of memory that nobody wrote."""
    buffer = Buffer(arg.buffer.address, arg.buffer.nbytes, arg.buffer.data, fresh=False)
    return Pointer(arg.name, buffer, arg.offset, arg.shape, arg.strides, arg.itemsize)


def samples(dtype, seed, count=4096):
    """Random bit patterns, ordinary values and the edge cases, shuffled."""
    random = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(count, generator=random) < 0.5
    raw = np.random.default_rng(seed).bytes(count * dtype.itemsize)
    values = torch.frombuffer(bytearray(raw), dtype=dtype)
    values[: count // 2] = (torch.randn(count // 2, generator=random) * 8).to(dtype)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        edges = [0.0, -0.0, 1, -1, 0.5, 2.5, info.max, info.tiny, np.inf, -np.inf, np.nan]
    else:
        edges = [0, 1, -1, 2, torch.iinfo(dtype).max, torch.iinfo(dtype).min]
    wide = torch.float64 if dtype.is_floating_point else dtype
    values[: 24 * len(edges)] = torch.tensor(edges, dtype=wide).repeat(24).to(dtype)
    return values[torch.randperm(count, generator=random)]


def every_value(dtype):
    return torch.arange(1 << 8 * dtype.itemsize).to(SAME_SIZE[dtype.itemsize]).view(dtype)


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = actual.view(SAME_SIZE[actual.itemsize]) == expected.view(SAME_SIZE[actual.itemsize])
    same |= actual.double().isnan() & expected.double().isnan()
    assert same.all(), f"{actual.double()[~same][:5]} should be {expected.double()[~same][:5]}"


def flushed(x):
    """With the subnormals of float32 as zeros, as the PTX has them for some functions."""
    return x.where(~(x.abs() < torch.finfo(x.dtype).tiny), x * 0) if x.dtype == torch.float32 else x


def ttir_text(function, /, *args, **kwargs):
    """The generic-form TTIR that a launch of a `@triton.jit` function would run."""
    with bridge.impersonate():
        call = TritonCall(function, None, args, kwargs, warmup=True)
        return binding.bind(call, find_gpu(DEFAULT_GPU))[1].lowered.text
