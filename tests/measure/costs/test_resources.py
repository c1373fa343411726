import os

import pytest
import torch
import triton
import triton.language as tl
from scaling import by_metric, plan_for, scale

from kernelgauge.bridge import targets
from kernelgauge.bridge.triton import aot_binary, child
from kernelgauge.measure.costs.resources import measure_resources
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import TARGETS

SM_90, GFX942 = "sm_90", "gfx942"


@triton.jit
def _product(x_ptr, out_ptr, depth, TILE: tl.constexpr):
    at = tl.arange(0, TILE)[:, None] * depth + tl.arange(0, 64)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, 64):
        left, right = tl.load(x_ptr + start + at), tl.load(x_ptr + TILE * depth + start + at)
        total = tl.dot(left, right.T, total)
    tl.store(out_ptr + tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :], total)


@triton.jit
def _needs_hopper(out_ptr):
    tl.store(out_ptr, tl.load(out_ptr).to(tl.float8e4nv).to(tl.float32))


def product(kernel, **options):
    def wrapper(x, weight):
        kernel[(1,)](x.half(), torch.empty_like(x), x.shape[1], **options)

    return plan_for(wrapper)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("sm_80", "mma.sync"), ("sm_90", "wgmma"), ("sm_100", "tcgen05"), ("gfx942", "v_mfma")],
)
def test_a_matrix_product_on_each_target(name, instruction):
    fit = measure_resources(product(_product, TILE=64), name)
    found = by_metric(fit.figures)
    assert fit.problems == {}
    assert instruction in found["tensor_cores"].detail
    assert 16 < found["registers"].value < 255
    assert found["shared_memory"].value > 0
    assert (found["access_width"].value, found["spills"].value) == (128, 0)


@pytest.mark.parametrize("target", [SM_90, GFX942])
def test_an_odd_row_length_narrows_the_accesses(target):
    for cols, bits in ((1024, 128), (1023, 32)):
        fit = measure_resources(plan_for(scale, workload={"rows": 8, "cols": cols}), target)
        found = by_metric(fit.figures)
        assert found["store_width"].value == bits
        assert found["tensor_cores"].value == 0


def test_a_kernel_that_does_not_fit_is_a_problem_unless_another_config_does():
    deep, shallow = (triton.Config({"TILE": 64}, num_stages=stages) for stages in (16, 2))
    fit = measure_resources(product(triton.autotune([deep], key=[])(_product)), SM_90)
    assert "bytes of shared memory, of 232,448" in fit.problems["_product"]

    fit = measure_resources(product(triton.autotune([deep, shallow], key=[])(_product)), SM_90)
    assert fit.problems == {}
    assert "num_stages=2" in by_metric(fit.figures)["shared_memory"].detail


def test_a_kernel_that_does_not_compile_for_one_target():
    plan = plan_for(lambda x, weight: _needs_hopper[(1,)](x))
    problem = measure_resources(plan, "sm_80").problems["_needs_hopper"]
    assert problem.startswith("on sm_80, _needs_hopper does not compile")
    assert "fp8e4nv" in problem
    assert measure_resources(plan, SM_90).problems == {}


def test_the_wrapper_sees_the_target_that_it_is_compiled_for():
    seen = []

    def wrapper(x, weight):
        seen.append((torch.cuda.get_device_capability(x.device)[0], bool(torch.version.hip)))

    for target in TARGETS:
        measure_resources(plan_for(wrapper), target)
    assert seen == [(8, False), (9, False), (10, False), (8, False), (9, True)]


def test_a_second_build_comes_from_the_disk(monkeypatch):
    first = measure_resources(plan_for(scale), SM_90)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("compiled again"))
    assert measure_resources(plan_for(scale), SM_90) == first


def test_a_compiler_that_aborts_or_hangs_leaves_this_process_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton, "compile", lambda *_: (os.write(2, b"LLVM ERROR: x"), os.abort()))
    problem = measure_resources(plan_for(scale), SM_90).problems["scale_kernel"]
    assert "the compiler crashed (LLVM ERROR: x)" in problem

    monkeypatch.setattr(triton, "compile", lambda *_: os.read(os.pipe()[0], 1))
    monkeypatch.setattr(child, "COMPILE_LIMIT_S", 0.1)
    with pytest.raises(Unsupported, match="the compiler took more than"):
        measure_resources(plan_for(scale), SM_90)


def test_the_main_width_is_the_one_that_carries_most_bytes():
    ptx = """
        ld.global.L1::evict_last.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];
        @%p1 ld.global.b16 { %rs1 }, [ %rd2 + 0 ];
        cp.async.ca.shared.global [ %r5 + 0 ], [ %rd3 + 0 ], 0x8, %r6;
        ld.shared.v4.b32 { %r1, %r2, %r3, %r4 }, [ %r7 ];
        @%p1 st.global.v2.b32 [ %rd4 + 0 ], { %r1, %r2 };
    """
    assert aot_binary.ptx_accesses(ptx) == ([128, 16, 64], [64])
    assert targets.main_width([128, 32]) == 128
    assert targets.main_width([128, *[16] * 8]) == 16
    assert targets.main_width([]) == 0
