"""A front end over PTX alone, so that the judge can be shown a CUDA kernel with no torch build."""

import struct

import torch
from ptx import in_three_axes, kernel_of

from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall, UncompiledLaunch
from kernelgauge.bridge.launch_mode import current
from kernelgauge.engines.ptx import PtxEngine


class _PtxLaunch(CompiledLaunch, UncompiledLaunch):
    def __init__(self, call):
        self._call = call
        self.engine = PtxEngine(call.function[1])

    @property
    def code(self):
        return self._call.function[0]

    def grid(self):
        return self._call.grid

    def arguments(self, pointer):
        """A float arrives as its bytes, as from an extension."""

        def convert(at, value):
            if isinstance(value, torch.Tensor):
                return pointer(f"arg{at}", value)
            return struct.pack("<f", value) if isinstance(value, float) else value

        return [convert(at, value) for at, value in enumerate(self._call.args)]

    def variant(self):
        return ""

    def require_fit(self):
        pass

    def allocate_scratch(self, grid):
        pass

    def result(self):
        return None


class _PtxCall(KernelCall):
    @property
    def name(self):
        return self.function[0].name

    def bind(self, gpu):
        return _PtxLaunch(self)

    compile = bind

    def do_host_work(self, gpu):
        pass

    def uncompiled_result(self):
        return None

    def run_on_gpu(self, listener, *, with_assertions):
        raise NotImplementedError


def launch_on_tensors(module, name, grid, block, *args):
    """The innermost launch mode runs it."""
    function = kernel_of(module, name), in_three_axes(block)
    current().launch(_PtxCall(function, in_three_axes(grid), args, {}, warmup=False))
