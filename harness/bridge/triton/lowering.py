"""Run Triton's front end: from a specialised kernel to TTIR text in MLIR's generic form."""

from dataclasses import dataclass
from typing import Any

from triton._C.libtriton import ir
from triton.compiler.compiler import filter_traceback

from kernelgauge.bridge.triton.annotations import annotating
from kernelgauge.engines.ttir.ir import markers
from kernelgauge.model.gpus import Gpu

# Below 90, `make_ttir` lowers tensor descriptors to pointers, which the emulator can check.
_CAPABILITY_WITHOUT_TMA = 80

# An empty function of this name ends every module: see `_generic_form`.
SENTINEL = "kernelgauge_generic_form"

# The options in which autotune configs differ, and which most kernels' TTIR does not depend on.
SCHEDULING_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "maxnreg"})


@dataclass(frozen=True)
class Lowered:
    text: str
    reads_scheduling: bool  # the TTIR holds only for these values of SCHEDULING_OPTIONS
    descriptors_made: int  # on a GPU with TMA, each takes memory from `triton.set_allocator`
    uses_descriptors: bool


class _WatchedOptions:
    """The backend's options, noting which of them the code generator reads."""

    def __init__(self, options: Any) -> None:
        self._options = options
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self._options, name)


def lower(source: Any, backend: Any, options: Any, gpu: Gpu) -> Lowered:
    """Compile an `ASTSource`. A faulty kernel raises what it raises on a GPU."""
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    watched = _WatchedOptions(options)
    codegen = backend.get_codegen_implementation(options)
    try:
        with annotating(gpu.has_tma):
            module = source.make_ir(
                backend.target, watched, codegen, backend.get_module_map(), context
            )
    except Exception as error:
        filter_traceback(error)
        raise
    as_written = module.str_nodebug()
    if source.fn.is_gluon():
        return Lowered(_generic_form(module, context), True, 0, False)  # Gluon has no TTIR.
    if gpu.is_amd:
        backend.make_ttir(module, {}, options)
        module.set_attr(markers.FOR_AMD, ir.builder(context).get_int32_attr(1))
    else:
        backend.make_ttir(module, {}, options, _CAPABILITY_WITHOUT_TMA)
    reads_scheduling = not SCHEDULING_OPTIONS.isdisjoint(watched.read)
    return Lowered(
        _generic_form(module, context),
        reads_scheduling,
        as_written.count("tt.make_tensor_descriptor"),
        "!tt.tensordesc" in as_written,
    )


def _generic_form(module: Any, context: Any) -> str:
    """No flag prints the generic form, but MLIR falls back on it for an invalid module."""
    builder = ir.builder(context)
    no_arguments = builder.get_function_ty([], [])
    unterminated = builder.get_or_insert_function(module, SENTINEL, no_arguments, "private", False)
    module.push_back(unterminated)
    unterminated.add_entry_block()
    return str(module)
