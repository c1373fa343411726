"""Compiles CUDA text with no torch headers to PTX, and launches it on NumPy arrays."""

import contextlib
import functools
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kernelgauge.bridge.cuda.build import libdevice
from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
from kernelgauge.engines.core.native import cache_folder, digest_of, find_compiler, made_once
from kernelgauge.engines.core.records import UNWRITTEN, Buffer, LaunchOptions, Pointer
from kernelgauge.engines.ptx import PtxEngine, PtxModule
from kernelgauge.model.errors import KernelFault, Unsupported


@functools.cache
def ptx_of(source, *flags):
    """The PTX is kept on disk, since nvcc takes seconds. The test is skipped with no nvcc."""
    try:
        toolkit = find_toolkit()
    except Unsupported as error:
        pytest.skip(str(error))
    command = [toolkit.nvcc, "-ccbin", find_compiler()[0], "-ptx", "-arch=compute_80", "-lineinfo"]
    command += ["-std=c++17", *libdevice.call_flags(), *flags]
    folder = cache_folder("test-ptx", digest_of(source, str(toolkit.version), *map(str, command)))
    file = made_once(folder / "kernels.cu", lambda draft: draft.write_text(source))

    def compile_to(draft):
        done = subprocess.run([*command, file, "-o", draft], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return made_once(folder / "kernels.ptx", compile_to).read_text()


@functools.cache
def compile_cuda(source, *flags):
    return PtxModule(ptx_of(source, *flags))


def kernel_of(module, name):
    """By its mangled name, or as it was declared, as in `scale<true>`."""
    if name in module.kernel_names:
        return module.kernel(name)
    [kernel] = [each for each in map(module.kernel, module.kernel_names) if each.name == name]
    return kernel


def unwritten(shape, dtype=np.float32):
    """An array as `torch.empty` gives it under the emulator."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint16).fill(UNWRITTEN)
    return array


def pointer_to(array, name):
    """A view's buffer is the whole array that it was taken from."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    data = whole.reshape(-1, order="A").view(np.uint8)
    buffer = Buffer(data.ctypes.data, data.nbytes, data)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    offset = array.ctypes.data - buffer.address
    return Pointer(name, buffer, offset, array.shape, strides, array.itemsize, array.dtype.name)


def arguments_of(args):
    """The arrays are named `arg0`, `arg1` and so on, by their places."""
    return [
        pointer_to(arg, f"arg{at}") if isinstance(arg, np.ndarray) else arg
        for at, arg in enumerate(args)
    ]


def in_three_axes(extents):
    return (*np.atleast_1d(extents).tolist(), 1, 1)[:3]


def launch(module, name, grid, block, *args, shared=0, cooperative=False, resolve=None, **options):
    engine = PtxEngine(in_three_axes(block), shared, cooperative)
    kernel, arguments = kernel_of(module, name), arguments_of(args)
    return engine.run(kernel, in_three_axes(grid), arguments, resolve, LaunchOptions(**options))


def text_at(line):
    return Path(line.file).read_text().splitlines()[line.line - 1]


@contextlib.contextmanager
def faults(kind, match):
    """The fault must be blamed on a line that ends in `// here`."""
    with pytest.raises(KernelFault, match=match) as caught:
        yield caught
    assert caught.value.kind is kind, caught.value
    assert text_at(caught.value.source).endswith("// here"), caught.value
