"""Kernels of the kinds in Triton's own test_core.py. Run with --kg-emulate."""

import torch
import triton
import triton.language as tl


def test_funnel_shift():
    @triton.jit
    def rotate(x_ptr, out_ptr):
        i = tl.arange(0, 4)
        x = tl.load(x_ptr + i)
        y = tl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $1, 8;", "=r,r", [x], tl.int32, True, 1
        )
        tl.store(out_ptr + i, y)

    x = torch.full((4,), 0x01020304, dtype=torch.int32, device="cuda")
    out = torch.empty_like(x)
    rotate[(1,)](x, out)
    assert out.tolist() == [0x02030401] * 4


def test_ptx_load_through_a_pointer():
    @triton.jit
    def copy(x_ptr, out_ptr):
        i = tl.arange(0, 4)
        x = tl.inline_asm_elementwise(
            "ld.global.b32 $0, [$1];", "=r,l", [x_ptr + i], tl.int32, False, 1
        )
        tl.store(out_ptr + i, x)

    x = torch.arange(4, dtype=torch.int32, device="cuda")
    out = torch.empty_like(x)
    copy[(1,)](x, out)
    assert torch.equal(out, x)


def test_smid():
    @triton.jit
    def where(out_ptr):
        tl.store(out_ptr + tl.program_id(0), tl.extra.cuda.smid())

    out = torch.empty(200, dtype=torch.int32, device="cuda")
    where[(200,)](out)
    assert out.min() >= 0 and out.max() < 132


def test_globaltimer():
    @triton.jit
    def clock(out_ptr):
        start = tl.extra.cuda.globaltimer()
        tl.store(out_ptr, tl.extra.cuda.globaltimer() - start)

    out = torch.empty(1, dtype=torch.int64, device="cuda")
    clock[(1,)](out)
    assert out.item() >= 0


@triton.jit
def _add(a, b):
    return a + b


def test_integer_combiner_in_debug_mode():
    """With debug on, Triton itself puts an overflow assert inside the combiner."""

    @triton.jit(debug=True)
    def total(x_ptr, out_ptr):
        x = tl.load(x_ptr + tl.arange(0, 8))
        tl.store(out_ptr, tl.reduce(x, 0, _add))
        tl.store(out_ptr + 1 + tl.arange(0, 8), tl.associative_scan(x, 0, _add))

    x = torch.arange(8, dtype=torch.int32, device="cuda")
    out = torch.empty(9, dtype=torch.int32, device="cuda")
    total[(1,)](x, out)
    assert out.tolist() == [28, *x.cumsum(0).tolist()]
