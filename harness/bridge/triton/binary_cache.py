"""Keep Triton's own disk cache from serving the binary of a kernel that has since been edited."""

from typing import Any

from triton._C.libtriton import ir
from triton.compiler import ASTSource, compiler

from kernelgauge.bridge.triton.description import describe
from kernelgauge.bridge.triton.ttir_cache import digest

_real_key = compiler.get_cache_key


def _front_end_output(source: Any, backend: Any, options: Any) -> str:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    try:
        module = source.make_ir(backend.target, options, codegen, backend.get_module_map(), context)
    except Exception as error:
        compiler.filter_traceback(error)
        raise
    return module.str_nodebug()


def _complete_key(source: Any, backend: Any, options: Any, env_vars: Any) -> str:
    """Where a kernel has no description, its IR stands for it: that costs less than a binary."""
    key = _real_key(source, backend, options, env_vars)
    if not isinstance(source, ASTSource):
        return key
    if description := describe(source):
        return key + digest(description.code)
    return key + digest(_front_end_output(source, backend, options))


COMPLETE_KEY = (compiler, "get_cache_key", _complete_key)  # a patch: owner, name and replacement
