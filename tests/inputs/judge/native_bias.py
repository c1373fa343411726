"""Row means and a scaling in C, with no exact run. The broken twins are 1% and 0.5% too large."""

import ctypes
import functools
import subprocess
import tempfile

import kernelgauge as kg

SOURCE = """
typedef union { float value; unsigned bits; } word;
void means(const unsigned short *x, unsigned short *out, long rows, long cols, float factor) {
    for (long row = 0; row < rows; row++) {
        word total = {0};
        for (long col = 0; col < cols; col++)
            total.value += ((word){.bits = (unsigned)x[row * cols + col] << 16}).value;
        total.value *= factor / cols;
        out[row] = (total.bits + 0x7FFF + (total.bits >> 16 & 1)) >> 16;
    }
}
"""


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", f"{folder}/means.so", "-"]
        subprocess.run(command, input=SOURCE.encode(), check=True)
        loaded = ctypes.CDLL(f"{folder}/means.so")
    loaded.means.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_long] * 2, ctypes.c_float]
    return loaded


def means(x, factor):
    out = x.new_empty(len(x))
    library().means(x.data_ptr(), out.data_ptr(), *x.shape, factor)
    return out


def matrix(make, rows, cols):
    return {"x": make.tensor(rows, cols, contiguous=True)}


for name, factor, rows in (
    ("broken", 1.01, kg.size(1, 6)),
    ("fixed", 1.0, kg.size(1, 6)),
    ("broken_in_1000_elements", 1.005, [1000]),
    ("fixed_in_1000_elements", 1.0, [1000]),
):
    kg.op(
        name=name,
        kernel=functools.partial(means, factor=factor),
        reference=lambda x: x.mean(1),
        params={"rows": rows, "cols": kg.size(1, 100)},
        dtypes=["bfloat16"],
        devices=["cpu"],
    )(matrix)
