"""Runs a few lines of PTX in every thread, on one element of each array. It needs no nvcc."""

import numpy as np
from ptx import launch

from kernelgauge.engines.ptx import PtxModule

BLOCK = 32


def kernel_around(lines, results, sources):
    """The lines find their sources in `a`, `b`, `c` and so on, and leave results in `r0`, `r1`...

    An array with two dimensions gives a vector of registers, such as `a_0` and `a_1`.
    """
    arrays = {f"r{at}": array for at, array in enumerate(results)}
    arrays |= dict(zip("abcde", sources, strict=False))
    before, after = [], []
    for name, array in arrays.items():
        size, count = array.itemsize, array.shape[1] if array.ndim == 2 else 1
        before.append(f".reg .b64 to_{name}; ld.param.u64 to_{name}, [{name}_array];")
        before.append(f"mad.wide.u32 to_{name}, thread, {size * count}, to_{name};")
        for at in range(count):
            register = f"{name}_{at}" if array.ndim == 2 else name
            address = f"[to_{name}+{at * size}]"
            before.append(f".reg .b{max(8 * size, 16)} {register};")
            if name.startswith("r"):
                after.append(f"st.global.b{8 * size} {address}, {register};")
            else:
                before.append(f"ld.global.b{8 * size} {register}, {address};")
    parameters = ", ".join(f".param .u64 {name}_array" for name in arrays)
    body = "\n".join([*before, lines, *after])
    return f""".visible .entry test({parameters}) {{
        .reg .b32 thread, block, t<8>; .reg .pred p, q;
        mov.u32 thread, %tid.x; mov.u32 block, %ctaid.x; mad.lo.u32 thread, block, {BLOCK}, thread;
        {body}
        ret;
    }}"""


def run_lines(lines, result_types, *sources, declarations="", **options):
    """Returns one array, or a list if `result_types` is one. A type may be `(dtype, count)`."""
    threads = len(sources[0])
    assert threads % BLOCK == 0
    types = result_types if isinstance(result_types, list) else [result_types]
    results = [np.zeros(threads, type_) for type_ in types]
    sources = [np.ascontiguousarray(source) for source in sources]
    header = ".version 8.0\n.target sm_80\n.address_size 64\n"
    module = PtxModule(header + declarations + kernel_around(lines, results, sources))
    launch(module, "test", threads // BLOCK, BLOCK, *results, *sources, **options)
    return results if isinstance(result_types, list) else results[0]


def run_instruction(mnemonic, result_type, *sources):
    operands = ", ".join(["r0", *"abcde"[: len(sources)]])
    return run_lines(f"{mnemonic} {operands};", result_type, *sources)


def vector(name, count):
    return "{" + ", ".join(f"{name}_{at}" for at in range(count)) + "}"
