"""Compile an emulated launch for its card, only as far as a question needs."""

import contextlib
import json
import re
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Final, NoReturn

from triton._C.libtriton import amd, ir, nvidia
from triton.runtime.cache import get_cache_manager

from kernelgauge.bridge.front_end import KernelCall
from kernelgauge.bridge.triton import aot
from kernelgauge.bridge.triton.annotations import without_hints_on
from kernelgauge.bridge.triton.binding import backend_of, source_of
from kernelgauge.bridge.triton.child import in_child
from kernelgauge.bridge.triton.ttir_cache import digest, toolchain
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine
from kernelgauge.model.gpus import Gpu

_FILE_NAME: Final = "kernelgauge-assembly.json"
_FORMAT: Final = 3
_REMEMBERED: Final = 256
_ASSEMBLY_STAGES: Final = ("ptx", "amdgcn")
# A line of PTX that ends in a semicolon, or one of AMDGCN up to its comment.
_INSTRUCTION: Final = re.compile(r"^.*;(?=[ \t]*$)|^\t[a-z]+_[^;\n]*", re.MULTILINE)

_answers: dict[str, dict[str, Any]] = {}


class Stage(StrEnum):
    MEMORY = "memory"  # shared and tensor memory are laid out
    ASSEMBLY = "assembly"  # PTX or AMDGCN
    BINARY = "binary"


class _Allocated(Exception):
    """Carries the passes that come before the lowering to LLVM."""


def _stop_lowering(passes: Any, *options: Any) -> NoReturn:
    raise _Allocated(passes)


def _run_stages(kernel: aot.BoundKernel, last: Stage, unhinted: int | None) -> dict[str, Any]:
    """Run the compiler's stages up to `last`. It patches Triton, so call it in a child process."""
    backend, options, context = backend_of(kernel.target), kernel.options, ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen, stages = backend.get_codegen_implementation(options), dict[str, Any]()
    with without_hints_on(unhinted):
        module = kernel.source.make_ir(
            backend.target, options, codegen, backend.get_module_map(), context
        )
    backend.add_stages(stages, options, kernel.source.language)
    if last is Stage.MEMORY:
        nvidia.passes.ttgpuir.add_to_llvmir = amd.passes.ttgpuir.add_to_llvmir = _stop_lowering
        if options.num_ctas == 1:  # placing barriers is slow, and only a cluster's take memory
            nvidia.passes.ttnvgpuir.add_proxy_fence_insertion = lambda *_: None
            nvidia.passes.ttgpuir.add_membar = lambda *_: None
    metadata, texts = {"target": backend.target, **vars(options)}, {}
    for name, stage in stages.items():
        try:
            module = stage(module, metadata)
        except _Allocated as allocated:
            allocated.args[0].run(module, name)
            metadata["shared"] = module.get_int_attr("ttg.shared")
            metadata["tmem_size"] = module.get_int_attr("ttg.tensor_memory_size")
            break
        if name == "ttgir" and last is not Stage.MEMORY:
            texts[name] = str(module)
        elif name in _ASSEMBLY_STAGES:
            texts["assembly"] = str(module)
            if last is Stage.ASSEMBLY:
                break
    return {
        **texts,
        "shared": metadata["shared"],
        "tensor_memory": metadata.get("tmem_size") or 0,
        "scratch": metadata.get("global_scratch_size") or metadata.get("profile_scratch_size") or 0,
    }


def _cached(key: str, kernel: aot.BoundKernel, last: Stage, unhinted: int | None) -> dict[str, Any]:
    with contextlib.suppress(OSError, TypeError, ValueError):  # not there, or damaged
        return json.loads(Path(get_cache_manager(key).get_file(_FILE_NAME)).read_text())
    answer = in_child(lambda: _run_stages(kernel, last, unhinted))
    with contextlib.suppress(OSError):  # a read-only cache costs only time
        get_cache_manager(key).put(json.dumps(answer), _FILE_NAME, binary=False)
    return answer


def _instructions(assembly: str) -> list[str]:
    return [line.strip() for line in _INSTRUCTION.findall(assembly)]


class LaunchCompiler:
    """Compiles one launch. Its `ttir` stands for the kernel's code in the cache's key."""

    def __init__(self, call: KernelCall, gpu: Gpu, ttir: str) -> None:
        self._call, self._gpu, self._ttir = call, gpu, ttir

    @cached_property
    def _as_launched(self) -> aot.BoundKernel:
        return aot.specialize(self._call.function, self._call.args, self._call.kwargs, self._gpu)

    @cached_property
    def _all_aligned(self) -> aot.BoundKernel:
        """The variant whose pointers and integers are multiples of 16: it buffers most loads."""
        kernel, source = self._as_launched, self._as_launched.source
        attributes = dict(source.attrs)
        for at, kind in enumerate(source.signature.values()):
            if isinstance(kind, str) and kind.startswith(("*", "i32", "i64", "u32", "u64")):
                divisible = backend_of(self._gpu).parse_attr("D")
                others = [known for known in attributes.get((at,), []) if known not in divisible]
                attributes[at,] = [*divisible, *others]
        aligned = source_of(source.fn, source.signature, source.constants, attributes)
        return aot.BoundKernel(self._gpu, aligned, kernel.options)

    def output(
        self, last: Stage, *, aligned: bool = False, unhinted: int | None = None
    ) -> dict[str, Any]:
        """The compiler's output up to `last`, with an "error" if the kernel does not compile."""
        kernel = self._all_aligned if aligned else self._as_launched
        attributes = sorted((path, hints) for path, hints in kernel.source.attrs.items() if hints)
        key = digest(
            _FORMAT, toolchain(), self._ttir, attributes, kernel.options.hash(), last, unhinted
        )
        if key not in _answers:
            if len(_answers) == _REMEMBERED:
                del _answers[next(iter(_answers))]
            _answers[key] = _cached(key, kernel, last, unhinted)
        return _answers[key]

    def require(self, last: Stage, unhinted: int | None = None) -> dict[str, Any]:
        if "error" in (output := self.output(last, unhinted=unhinted)):
            code = self._call.function.fn.__code__
            message = f"{code.co_name} does not compile for {self._gpu.arch}: {output['error']}"
            raise KernelFault(
                Kind.COMPILE, message, SourceLine(code.co_filename, code.co_firstlineno)
            )
        return output

    def assembly(self) -> tuple[str, str]:
        output = self.require(Stage.ASSEMBLY)
        return output["ttgir"], output["assembly"]

    def relies_on_hint(self, line: int) -> bool:
        without = self.require(Stage.ASSEMBLY, unhinted=line)["assembly"]
        return _instructions(without) != _instructions(self.assembly()[1])
