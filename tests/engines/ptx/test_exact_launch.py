"""The exact run of single launches: its values, its sites, and what a rounder does there."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from locations import INPUTS
from ptx import arguments_of, compile_cuda, kernel_of, launch, text_at
from scipy import special

from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.records import LaunchOptions, Pointer
from kernelgauge.engines.core.sites import Rounded
from kernelgauge.engines.ptx import PtxEngine
from kernelgauge.judge.oracle.rounders import Perturbation, SomeRoundings, rounded
from kernelgauge.model.errors import Unsupported

BF16 = ml_dtypes.bfloat16
TYPES = {"float": np.float32, "__half": np.float16, "__nv_bfloat16": BF16}
ROWS, COLUMNS = 4, 200
TRICKS = [
    *("plainly", "in_packed_vectors", "rounding_in_software", "rounding_stochastically"),
    *("with_the_sign_apart", "copying_bytes"),
]


def module(*flags):
    return compile_cuda((INPUTS / "ptx/exact.cu").read_text(), *flags)


def normal(dtype, shape=(ROWS, COLUMNS), seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def float32(value):
    return np.float32(value).tobytes()


def exactly(name, *args, casts=None, shadows=None, flags=(), block=64):
    """The shadows of the last array, and the sites. `shadows` has those of any of the others."""
    arguments, wide = arguments_of(args), None
    for at, pointer in enumerate(arguments):
        if isinstance(pointer, Pointer):
            wide = (shadows or {}).get(at, args[at]).astype(np.float64)
            buffer = replace(pointer.buffer, fresh=False, shadow=lambda _, x=wide: x.reshape(-1))
            arguments[at] = replace(pointer, buffer=buffer)
    kernel, options = kernel_of(module(*flags), name), LaunchOptions(audits=False)
    engine = PtxEngine((block, 1, 1))
    sites = engine.run_exactly(kernel, (ROWS, 1, 1), arguments, None, options, casts or BitCasts())
    return wide, sites


def assert_exact(found, wanted):
    assert np.abs(found - wanted).max() <= 2e-15 * np.abs(wanted).max()


@pytest.mark.parametrize("flags", [(), ("--use_fast_math",)], ids=str)
@pytest.mark.parametrize("type_", TYPES)
def test_it_agrees_with_float64(type_, flags):
    x = normal(TYPES[type_])
    wide, out = x.astype(float), np.zeros_like(x)
    found, _ = exactly(f"softmax<{type_}>", x, out, COLUMNS, float32(0.7), flags=flags)
    assert_exact(found, special.softmax(0.7 * wide, 1))
    assert (out == found.astype(np.float32).astype(x.dtype)).all()
    found, _ = exactly(f"layer_norm<{type_}>", x, out, COLUMNS, float32(1e-5), flags=flags)
    assert_exact(found, (wide - wide.mean(1)[:, None]) / np.sqrt(wide.var(1) + 1e-5)[:, None])
    found, _ = exactly(f"gelu<{type_}>", x, out, COLUMNS, flags=flags)
    assert_exact(found, wide * special.ndtr(wide))


@pytest.mark.parametrize("type_", TYPES)
def test_a_product_on_tensor_cores_takes_its_operands_shadows(type_):
    a, b = normal(float, (16 * ROWS, 64)), normal(float, (16, 64), seed=1)
    given = a.astype(TYPES[type_]), b.astype(TYPES[type_]), np.zeros((16 * ROWS, 16), np.float32)
    found, sites = exactly(f"product<{type_}>", *given, 64, shadows={0: a, 1: b}, block=32)
    assert_exact(found, a @ b.T)
    operand = {"float": "tf32", "__half": "float16", "__nv_bfloat16": "bfloat16"}[type_]
    assert {(site.format, site.rounded) for site in sites} == {
        (operand, Rounded.OPERAND),
        ("float32", Rounded.RESULT),
    }


@pytest.mark.parametrize("name", TRICKS)
def test_a_shadow_follows_its_bits(name):
    x, casts = normal(BF16), BitCasts()
    found, sites = exactly(name, x, np.zeros_like(x), COLUMNS, float32(1.1), casts=casts)
    assert_exact(found, x.astype(float) * 0.3 * 1.1)
    assert "bfloat16" in {site.format for site in sites}
    assert casts.has_restored == name.startswith("rounding")
    assert not casts.keeps_narrow_rounding


@pytest.mark.parametrize("name", [*TRICKS, "layer_norm<__nv_bfloat16>"])
def test_with_every_rounding_on_it_gives_the_kernels_own_bits(name):
    x, out, casts = normal(BF16), np.zeros((ROWS, COLUMNS), BF16), BitCasts(SomeRoundings(bool))
    found, _ = exactly(name, x, np.zeros_like(x), COLUMNS, float32(1.1), casts=casts)
    launch(module(), name, ROWS, 64, x, out, COLUMNS, 1.1)
    assert (found == out).all()


def test_a_literal_run_takes_no_trick_for_a_rounding():
    x, out, casts = normal(BF16), np.zeros((ROWS, COLUMNS), BF16), BitCasts(is_literal=True)
    found, _ = exactly("rounding_in_software", x, out, COLUMNS, float32(1), casts=casts)
    assert (found == (x.astype(np.float32) * np.float32(0.3)).astype(BF16)).all()


class _FixedPlans(Perturbation):
    """Gives each site the same plan every time, whether it is asked or called."""

    def __init__(self, rounder):
        self._rounder, self._plans = rounder, {}

    def plan(self, site):
        return self._plans.setdefault(site, self._rounder.plan(site))


@pytest.mark.parametrize(
    "rounder",
    [Perturbation(0), Perturbation(1, spares_lossless=True), SomeRoundings(bool, 2, "bfloat16")],
)
def test_a_plan_that_is_followed_natively_is_the_rounder_itself(rounder):
    x, planned = normal(np.float16), _FixedPlans(rounder)
    args = "layer_norm<__half>", x, np.zeros_like(x), COLUMNS, float32(1e-5)
    native, _ = exactly(*args, casts=BitCasts(planned))
    called, _ = exactly(*args, casts=BitCasts(planned.__call__))
    assert (native == called).all()
    assert (native != exactly(*args)[0]).any()


def test_what_a_rounder_raises_comes_out():
    def failing(site, x):
        return rounded(site, x) if site.source is None else 1 / 0

    with pytest.raises(ZeroDivisionError):
        exactly("gelu<float>", normal("f4"), normal("f4"), COLUMNS, casts=BitCasts(failing))


@pytest.mark.parametrize(
    "name", ["round_a_loop", "through_shuffles", "through_shared_memory", "by_swapping"]
)
def test_an_accumulator_is_known_however_it_is_carried(name):
    # Most of these addends are too small to change the bits of the sum.
    x = normal(BF16)
    x[:, 0] = 1000
    found, sites = exactly(name, x, np.zeros(ROWS, BF16), COLUMNS)
    assert_exact(found, x.astype(float).sum(1))
    lines = [text_at(site.source) for site in sites if site.rounded is Rounded.ACCUMULATOR]
    assert any(line.endswith("// here") for line in lines)


def test_a_sum_in_float32_is_no_accumulator():
    _, sites = exactly("in_float32", normal(BF16), np.zeros(ROWS, BF16), COLUMNS)
    assert {site.rounded for site in sites} == {Rounded.RESULT, Rounded.CAST}


def test_atomics_work_on_shadows():
    x = normal(np.float32)
    thirds = x.astype(float) / 3
    assert_exact(exactly("add_atomically", x, np.zeros(ROWS, "f4"), COLUMNS)[0], thirds.sum(1))
    assert_exact(
        exactly("largest_by_bits", x, np.zeros(ROWS, "f4"), COLUMNS)[0], abs(thirds).max(1)
    )


def test_magic_numbers_round_and_dequantise():
    x, casts = normal(np.float32), BitCasts()
    found, _ = exactly("by_magic_numbers", x, np.zeros_like(x), COLUMNS, casts=casts)
    assert_exact(found, np.rint(x.astype(float) * 5) / 3)
    assert not casts.keeps_narrow_rounding


@pytest.mark.parametrize(("narrow", "is_kept"), [(0.5, False), (0.3, True)])
def test_floats_in_a_struct_keep_their_roundings(narrow, is_kept):
    x, scales = normal(BF16), float32(0.7) + BF16(narrow).tobytes() + bytes(2)
    args, casts = ("scale_by_struct", x, np.zeros_like(x), COLUMNS, scales), BitCasts()
    found, _ = exactly(*args, casts=casts)
    assert_exact(found, x.astype(float) * float(np.float32(0.7)) * float(BF16(narrow)))
    assert casts.keeps_narrow_rounding == is_kept
    perturbed, _ = exactly(*args, casts=BitCasts(Perturbation(0)))
    assert (np.abs(perturbed / found - 1).max() > 1e-5) == is_kept


def test_a_narrow_float_that_is_taken_apart_has_no_exact_run():
    x = normal(BF16)
    with pytest.raises(Unsupported, match="takes apart the bits") as caught:
        exactly("exponents", x, np.zeros_like(x), COLUMNS)
    assert text_at(caught.value.source).endswith("// here")


def test_shadows_that_were_moved_count_and_the_bits_stay():
    x = normal(BF16)
    moved, before = x.astype(float) * 1.2, x.copy()
    found, _ = exactly("plainly", x, np.zeros_like(x), COLUMNS, float32(1), shadows={0: moved})
    assert_exact(found, moved * 0.3)
    assert (x == before).all()
