"""Tells Triton's kernels, whose shared memory and barriers are the compiler's, from Gluon's."""

import gc
from collections.abc import Iterable

from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction


def triton_kernel_names(launched: Iterable[str]) -> set[str]:
    """The names in `launched` and those of all that this process compiled, except Gluon's.

    The compiled ones add Inductor's kernels, which have a launcher of their own.
    """
    names, gluon = set(launched), set()
    for value in gc.get_objects():
        if issubclass(type(value), JITFunction) and value.is_gluon():
            gluon.add(value.__name__)
        elif issubclass(type(value), CompiledKernel):
            function = getattr(value.src, "fn", None)  # there is none for a file of IR
            if isinstance(function, JITFunction) and not function.is_gluon():
                names.add(value.name)
    return names - gluon
