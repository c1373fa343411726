"""A launch of Triton's whose PTX runs in the PTX engine. This is how Gluon kernels are emulated.

That engine has no instruction of Hopper's, so a launch for a later card runs the PTX of an earlier
one. The kernel still sees the card that is faked, if it asks for its target.
"""

import re
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Final

import torch

from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall, PointerMaker, UncompiledLaunch
from kernelgauge.bridge.libdevice import renamed_copy
from kernelgauge.bridge.triton import binding, fit, ptx_text
from kernelgauge.bridge.triton.assembly import LaunchCompiler, Stage
from kernelgauge.bridge.triton.launch import (
    CompiledTriton,
    TritonCall,
    TritonLaunch,
    UncompiledTriton,
)
from kernelgauge.engines.core.records import Argument
from kernelgauge.engines.ptx import PtxEngine, PtxKernel, PtxModule
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import GPUS, Gpu

_HOPPER: Final = 90
# The IR of NVIDIA's own dialect, apart from the mbarriers that Ampere has too.
_NEEDS_HOPPER: Final = re.compile(
    r'(?<=")ttng\.(?!(init|inval|wait|arrive)_barrier|async_copy_mbarrier_arrive)\w+(?="\()'
    r'|(?<=")ttg\.warp_specialize(?="\()|(?<=!)tt\.tensordesc'
)
# Only ptxas can tell whether the card has the instructions of these.
_CARD_SPECIFIC: Final = re.compile(r'"(ttng\.\w+|tt\.elementwise_inline_asm)"')
_LIBRARY_FUNCTIONS: Final = re.compile(r'"(math\.\w+|tt\.extern_elementwise)"')
_ASSERTIONS: Final = re.compile(r'"tt\.assert"')
# With these the kernel's author, and not a layout, says where a thread stores in shared memory.
_OWN_ADDRESSES: Final = re.compile(r'"ttg\.local_\w*scatter\w*"|st\.shared')
_NARROW_FLOATS: Final = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SCRATCH_POINTERS: Final = (0, 0)  # Triton adds two parameters, for global and profile scratch.
_PREPARED_KERNELS: Final = 128


class PtxCall(TritonCall):
    def bind(self, gpu: Gpu) -> UncompiledLaunch:
        return _UncompiledPtx(self, gpu)

    def compile(self, gpu: Gpu) -> CompiledLaunch:
        return CompiledPtx(self, gpu)


class _PtxLaunch(TritonLaunch):
    def arguments(self, pointer: PointerMaker) -> list[Argument]:
        return [*super().arguments(pointer), *_SCRATCH_POINTERS]

    def _scalar(self, kind: str, value: Any) -> Argument:
        """The engine knows only the size of a parameter."""
        if kind in _NARROW_FLOATS:
            bits = torch.tensor(value, dtype=_NARROW_FLOATS[kind], device="cpu").view(torch.int16)
            return int(bits)
        return float(value) if kind.startswith("f") else value


def _engine(options: Any) -> PtxEngine:
    return PtxEngine((32 * options.num_warps, 1, 1), cooperative=options.launch_cooperative_grid)


class _UncompiledPtx(_PtxLaunch, UncompiledTriton):
    def __init__(self, call: TritonCall, gpu: Gpu) -> None:
        super().__init__(call, gpu)
        self.engine = _engine(call.for_target(gpu).options)


class CompiledPtx(_PtxLaunch, CompiledTriton):
    inlines_libdevice = False  # Triton itself inlines it, but no exact run can follow that code.

    def __init__(self, call: KernelCall, gpu: Gpu) -> None:
        if gpu.is_amd:
            raise Unsupported(f"{call.name} is a Gluon kernel, which is emulated only for NVIDIA")
        super().__init__(call, gpu)
        self.engine = _engine(self._specialization.options)

    @cached_property
    def code(self) -> PtxKernel:
        checked, launched = self._with_assertions, None
        if _uses(_ASSERTIONS, self._specialization.lowered.text):
            launched = self._output(self._call.kwargs)["assembly"]
        picks_addresses = _uses(_OWN_ADDRESSES, self._specialization.lowered.text) is not None
        return _load(checked["assembly"], checked["shared"], launched, picks_addresses)

    def require_fit(self) -> None:
        output = self._with_assertions
        if _uses(_CARD_SPECIFIC, self._specialization.lowered.text):
            output = self._compiler.require(Stage.BINARY)
        if error := fit.excess(output, self._gpu):
            raise error

    @cached_property
    def _with_assertions(self) -> dict[str, Any]:
        return self._output(binding.with_assertions(self._call))

    def _output(self, keywords: dict[str, Any]) -> dict[str, Any]:
        name, text = self._call.name, self._specialization.lowered.text
        options = self._specialization.options
        if feature := "a cluster of blocks" if options.num_ctas > 1 else _uses(_NEEDS_HOPPER, text):
            raise Unsupported(
                f"{name} is a Gluon kernel that needs Hopper or a later GPU, which is not "
                f"emulated: it uses {feature}"
            )
        if not self.inlines_libdevice and _uses(_LIBRARY_FUNCTIONS, text):
            libraries = dict(options.extern_libs)
            libraries["libdevice"] = _with_calls(libraries["libdevice"])
            keywords = {**keywords, "extern_libs": libraries}
        target = _target_for(self._gpu, text)
        compiler = LaunchCompiler(replace(self._call, kwargs=keywords), target, text)
        output = compiler.output(Stage.ASSEMBLY)
        if "error" in output:
            self._compiler.require(Stage.ASSEMBLY)
            why = f"does not compile for {target.arch}, whose PTX the emulator runs"
            raise Unsupported(f"{name} {why}: {output['error']}")
        if output["scratch"]:
            raise Unsupported(f"{name} takes scratch memory from Triton, which is not emulated")
        return output


@lru_cache(5 * _PREPARED_KERNELS)
def _uses(operations: re.Pattern[str], text: str) -> str | None:
    """The first of these operations in a kernel's IR."""
    match = operations.search(text)
    return match[0] if match else None


def _target_for(gpu: Gpu, text: str) -> Gpu:
    if gpu.capability < _HOPPER:
        return gpu
    return GPUS["l40s" if "f8E4M3FN" in text else "a100"]  # An A100 lacks that type.


@cache
def _with_calls(libdevice: str) -> str:
    return str(renamed_copy(Path(libdevice)))


@lru_cache(_PREPARED_KERNELS)
def _load(
    ptx: str, shared_bytes: int, without_assertions: str | None, picks_addresses: bool
) -> PtxKernel:
    if without_assertions is not None:
        ptx = ptx_text.with_barriers_of(without_assertions, ptx)
    if not picks_addresses:
        ptx = ptx_text.with_replicated_stores(ptx)
    ptx = ptx_text.with_callers(ptx_text.without_lines_in_assembly(ptx))
    module = PtxModule(ptx_text.with_shared_size(ptx, shared_bytes))
    [name] = module.kernel_names
    return module.kernel(name)
