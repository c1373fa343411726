"""The judge's verdicts on CUDA kernels, which are launched with no torch build."""

import pytest
import torch
import torch.nn.functional as F
from checking import declare, search
from locations import INPUTS
from ptx import compile_cuda, text_at
from ptx_launches import launch_on_tensors

import kernelgauge as kg
from kernelgauge.engines.ptx import PtxEngine

pytestmark = pytest.mark.usefixtures("in_tmp")

TYPES = {torch.float32: "float", torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
FAST = ("--use_fast_math",)


@pytest.fixture(autouse=True)
def no_dry_runs(monkeypatch):
    """The search for size limits has no part in these verdicts, and takes a process of its own."""
    monkeypatch.setattr(PtxEngine, "offers_dry_run", False)


def module(*flags):
    return compile_cuda((INPUTS / "ptx/exact.cu").read_text(), *flags)


def rows(make, m, n):
    return {"x": make.tensor(m, 8 * n)}


def by_rows(name, reference, *scalars, flags=(), sums=False):
    compiled = module(*flags)

    def kernel(x):
        x = x.clone(memory_format=torch.contiguous_format)
        out = x.new_zeros(len(x)) if sums else torch.empty_like(x)
        launch_on_tensors(
            compiled, name.format(TYPES[x.dtype]), len(x), 64, x, out, x.shape[1], *scalars
        )
        return out

    return declare(kernel, reference, rows, params={"m": kg.size(1, 40), "n": kg.size(1, 60)})


def product(flags):
    compiled = module(*flags)

    def kernel(a, b):
        a, b = (x.clone(memory_format=torch.contiguous_format) for x in (a, b))
        out = a.new_empty(len(a), 16, dtype=torch.float32)
        launch_on_tensors(
            compiled, f"product<{TYPES[a.dtype]}>", len(a) // 16, 32, a, b, out, a.shape[1]
        )
        return out.to(a.dtype)

    def build(make, m, k):
        return {"a": make.tensor(16 * m, 16 * k), "b": make.tensor(16, 16 * k)}

    sizes = {"m": kg.size(1, 3), "k": kg.size(1, 12)}
    return declare(
        kernel, lambda a, b: a @ b.T, build, params=sizes, tolerance=kg.tol(precision="tf32")
    )


RIGHT = {
    "softmax": lambda flags: by_rows(
        "softmax<{}>", lambda x: (x.float() * 0.5).softmax(1).to(x.dtype), 0.5, flags=flags
    ),
    "layer_norm": lambda flags: by_rows(
        "layer_norm<{}>", lambda x: F.layer_norm(x, x.shape[1:]), 1e-5, flags=flags
    ),
    "gelu": lambda flags: by_rows("gelu<{}>", lambda x: F.gelu(x), flags=flags),
    "product": product,
}


def right_cases():
    for name in RIGHT:
        for dtype in TYPES:
            for flags in ((), FAST):
                is_usual = (dtype, flags) == (torch.bfloat16, FAST)
                marks = () if is_usual else pytest.mark.long
                yield pytest.param(name, dtype, flags, marks=marks, id=f"{name}-{dtype}-{flags}")


@pytest.mark.parametrize(("name", "dtype", "flags"), list(right_cases()))
def test_a_right_kernel_passes_with_an_exact_run(name, dtype, flags):
    result = search(RIGHT[name](flags), dtype)
    assert result.status == "passed", result
    assert not any("exact run" in note for note in result.notes)


@pytest.mark.parametrize(
    "name", ["plainly", "in_packed_vectors", "rounding_in_software", "copying_bytes"]
)
def test_a_scaling_by_1_0001_is_caught_in_bfloat16(name):
    assert search(by_rows(name, lambda x: x * 0.3, 1.0), torch.bfloat16, examples=8).failures == []
    [failure] = search(by_rows(name, lambda x: x * 0.3, 1.0001), torch.bfloat16).failures
    assert "1.0001 times the expected values" in failure.finding.message
    assert "out" in text_at(failure.finding.source)


@pytest.mark.parametrize("name", ["round_a_loop", "by_swapping"])
def test_a_bfloat16_accumulator_is_named_by_its_line(name):
    [failure] = search(by_rows(name, lambda x: x.sum(1), sums=True), torch.bfloat16).failures
    assert "accumulates in bfloat16" in failure.finding.message
    assert text_at(failure.finding.source).endswith("// here")


def test_its_twin_in_float32_passes():
    op = by_rows("in_float32", lambda x: x.sum(1), sums=True)
    assert search(op, torch.bfloat16).status == "passed"
