"""What host code and a launch meet as on an MI300X, and how that differs from an H100."""

import contextlib
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice
from triton.runtime.errors import OutOfResources

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.bridge.torch.guard_bands import Fill, _pattern
from kernelgauge.judge.numerics import ulp
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.gpus import most_like

FNUZ = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@triton.jit
def _apply(x_ptr, out_ptr, FUNCTION: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out_ptr + at, FUNCTION(tl.load(x_ptr + at)))


@triton.jit
def _same(x):
    return x


def apply(function, x, gpu="mi300x", dtype=None, **options):
    out = torch.zeros(len(x), dtype=dtype or x.dtype)
    with kg.emulate(gpu):
        _apply[(1,)](x, out, function, len(x), **options)
    return out


def test_host_code_sees_rocm():
    with kg.emulate("mi300x"):
        card, driver = torch.cuda.get_device_properties(0), triton.runtime.driver.active
        target, properties = driver.get_current_target(), driver.utils.get_device_properties(0)
        assert torch.version.hip and torch.version.cuda is None
        assert torch.cuda.get_device_capability() == (9, 4)
    assert card.gcnArchName.startswith("gfx942:") and properties["arch"] == card.gcnArchName
    assert (card.warp_size, card.shared_memory_per_block) == (64, 64 << 10)
    assert (target.backend, target.arch, target.warp_size) == ("hip", "gfx942", 64)
    assert properties["max_threads_per_sm"] == 2048


def test_the_emulator_beside_a_real_card_is_of_its_maker():
    cards = [most_like(arch) for arch in ("gfx942", "gfx950", "sm_90", "sm_94")]
    assert cards == ["mi300x", "mi300x", "h100", "h100"]


@pytest.mark.parametrize(
    ("options", "accepts", "refuses"),
    [
        ({"waves_per_eu": 2, "matrix_instr_nonkdim": 16, "kpack": 2}, "mi300x", "h100"),
        ({"maxnreg": 128}, "h100", "mi300x"),
    ],
)
def test_each_maker_has_its_own_launch_options(options, accepts, refuses):
    x = torch.ones(4)
    assert apply(_same, x, accepts, **options).equal(x)
    with pytest.raises(KeyError, match="unrecognised"):
        apply(_same, x, refuses, **options)


def test_a_program_has_at_most_16_wavefronts():
    apply(_same, torch.ones(4), num_warps=16)
    with pytest.raises(OutOfResources, match="threads"):
        apply(_same, torch.ones(4), num_warps=32)


@pytest.mark.parametrize(
    ("grid", "warps", "fits"),
    [((2**24 - 1,), 4, True), ((2**24,), 4, False), ((2**24,), 2, True), ((1, 65537), 4, False)],
)
def test_a_grid_is_limited_by_its_threads(grid, warps, fits):
    x = torch.ones(4)
    with bridge.dry_run("mi300x") as dry:
        _apply[grid](x, x, _same, 4, num_warps=warps)
    with contextlib.nullcontext() if fits else pytest.raises(KernelFault, match="HIP allows"):
        dry.launches[0].kernel.check_grid(grid)


@triton.jit
def _square(a_ptr, b_ptr, out_ptr, depth, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    side, step = tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, DEPTH):
        a = tl.load(a_ptr + side[:, None] * depth + start + step[None, :])
        b = tl.load(b_ptr + (start + step[:, None]) * BLOCK + side[None, :])
        total = tl.dot(a, b, total)
    tl.store(out_ptr + side[:, None] * BLOCK + side[None, :], total)


def test_tiles_must_fit_64_kib():
    a, out = torch.ones(64, 128, dtype=torch.float16), torch.empty(64, 64)
    with kg.emulate("mi300x"):
        _square[(1,)](a, a, out, 128, 64, 128, num_stages=2)
        with pytest.raises(OutOfResources, match="limit: 65536"):
            _square[(1,)](a, a, out, 128, 64, 128, num_stages=4)


@triton.jit
def _times_identity(x_ptr, PRECISION: tl.constexpr):
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    at, identity = x_ptr + row * 16 + column, (row == column).to(tl.float32)
    if PRECISION is None:
        tl.store(at, tl.dot(tl.load(at), identity))
    else:
        tl.store(at, tl.dot(tl.load(at), identity, input_precision=PRECISION))


def test_a_float32_product_is_tf32_by_default_and_never_tf32x3():
    x = torch.full((16, 16), 1 + 2**-20)
    with kg.emulate("mi300x"):
        _times_identity[(1,)](x, "ieee")
        assert x[0, 0] > 1
        _times_identity[(1,)](x, None)
        assert x[0, 0] == 1
        with pytest.raises(triton.CompilationError, match="input_precision must be one of"):
            _times_identity[(1,)](x, "tf32x3")


def test_the_last_bits_of_a_product_are_not_claimed():
    a, out = torch.eye(16).half(), torch.empty(16, 16)
    with pytest.warns(match="not modelled bit for bit"), kg.emulate("mi300x", exact_dot=True):
        _square[(1,)](a, a, out, 16, 16, 16)
    assert out.equal(torch.eye(16))


@triton.jit
def _library(x):
    whole = libdevice.pow(x, 2) + libdevice.isinf(x) + libdevice.cyl_bessel_i0(x)
    return whole + libdevice.tanh(x) + libdevice.abs(-x) + libdevice.fast_expf(x)


def test_libdevice_has_amds_names():
    x = torch.tensor([0.25, 0.5, 1, 2])
    torch.testing.assert_close(apply(_library, x), x * x + x.i0() + x.tanh() + x + x.exp())


@triton.jit
def _nvidias_tanh(x):
    return cuda_libdevice.tanh(x)


@triton.jit
def _amds_tanh(x):
    return hip_libdevice.tanh(x)


@triton.jit
def _ptx(x):
    return tl.inline_asm_elementwise("neg.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _ptx_register(x):
    return x + tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, True, 1)


@triton.jit
def _amdgcn(x):
    return tl.inline_asm_elementwise("v_rcp_f32 $0, $1", "=v,v", [x], tl.float32, True, 1)


@pytest.mark.parametrize(
    ("function", "gpu"),
    [(_ptx, "mi300x"), (_ptx_register, "mi300x"), (_nvidias_tanh, "mi300x"), (_amds_tanh, "h100")],
)
def test_the_other_makers_code_does_not_compile(function, gpu):
    with pytest.raises(KernelFault, match="does not compile for"):
        apply(function, torch.ones(4), gpu)


def test_amdgcn_is_unchecked_by_name():
    with pytest.raises(Unsupported, match=r"inline AMDGCN assembly `v_rcp_f32"):
        apply(_amdgcn, torch.ones(4))


@triton.jit
def _remainder_and_ceiling(x):
    return x % 3.0 + tl.ceil(x * 1e-30 * 1e-20)


def test_a_remainder_is_exact_and_a_ceiling_sees_a_subnormal():
    x = torch.tensor([1e10, 3e9 + 256])
    assert apply(_remainder_and_ceiling, x).equal(x.fmod(3) + 1)
    assert not apply(_remainder_and_ceiling, x, "h100").equal(x.fmod(3) + 1)


@pytest.mark.parametrize("dtype", FNUZ)
def test_fnuz_saturates_finite_values_alone(dtype):
    out = apply(_same, torch.tensor([1e6, -math.inf, -0.0, 1.0]), dtype=dtype)
    assert out[0].float() == torch.finfo(dtype).max
    assert out.view(torch.uint8)[1:].tolist() == [0x80, 0, 0x40]


@pytest.mark.parametrize("dtype", FNUZ)
def test_the_judge_knows_the_step_and_the_nan_of_fnuz(dtype):
    values = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    assert ulp(values[:-1], dtype).equal(values.diff())
    assert torch.tensor(_pattern(dtype, Fill.NAN, 1), dtype=torch.int8).view(dtype).float().isnan()


@triton.jit
def _through_descriptor(x_ptr, out_ptr):
    rows = tl.make_tensor_descriptor(x_ptr, [4, 5], [8, 1], [4, 4])
    tl.store(out_ptr + tl.arange(0, 16).reshape(4, 4), rows.load([0, 1]))


def test_a_descriptor_needs_no_allocator_and_no_aligned_offset():
    x, out = torch.arange(32.0).view(4, 8), torch.empty(4, 4)
    with kg.emulate("mi300x"):
        _through_descriptor[(1,)](x, out)
    assert out.equal(x[:, 1:5])


@triton.jit
def _reverse(x_ptr, scratch_ptr, COUNT: tl.constexpr, BETWEEN: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(scratch_ptr + at, tl.load(x_ptr + at))
    if BETWEEN == "barrier":
        tl.debug_barrier()
    elif BETWEEN == "sum":  # Across warps, it has a barrier of its own.
        tl.store(scratch_ptr + COUNT, tl.sum(tl.load(x_ptr + at)))
    tl.store(x_ptr + at, tl.load(scratch_ptr + COUNT - 1 - at))


def test_a_race_between_wavefronts_is_found_unless_a_barrier_orders_them():
    x, scratch = torch.arange(256.0), torch.zeros(257)
    with kg.emulate("mi300x"):
        _reverse[(1,)](x, scratch, 256, "barrier")
        _reverse[(1,)](x, scratch, 256, "sum")
        with pytest.raises(KernelFault, match="another of its threads"):
            _reverse[(1,)](x, scratch, 256, "nothing")


@triton.jit
def _reverse_in_place(x_ptr):
    at = tl.arange(0, 64)
    tl.store(x_ptr + at, tl.load(x_ptr + 63 - at))


def test_64_lanes_load_together():
    with kg.emulate("mi300x"):
        _reverse_in_place[(1,)](torch.arange(64.0))
    with kg.emulate("h100"), pytest.raises(KernelFault, match="another of its threads"):
        _reverse_in_place[(1,)](torch.arange(64.0))


def test_assert_matches_keeps_to_the_surrounding_card():
    def copy(x):
        out = torch.empty_like(x)
        _apply[(1,)](x, out, _same, 16, waves_per_eu=2)
        return out

    with bridge.emulate("mi300x"):
        kg.assert_matches(copy, lambda x: x.clone(), {"x": torch.arange(16.0)})
