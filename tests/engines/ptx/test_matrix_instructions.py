"""Matrix instructions, with fragments that are laid out by the formulas of the PTX manual."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from ptx_instructions import run_lines, vector

from kernelgauge.engines.ttir.ops.tensor_cores import UNITS
from kernelgauge.model.errors import Unsupported

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32}
DTYPES |= {"f64": np.float64, "s32": np.int32, "s8": np.int8, "u8": np.uint8}
SUB_BYTE = {"s4": 4, "u4": 4, "b1": 1}
LANES = np.arange(32)[:, None]
GROUP, PLACE = LANES // 4, LANES % 4


def registers(elements, type_):
    """Each lane's elements, packed from the low bits on."""
    if width := SUB_BYTE.get(type_):
        fields = (elements % 2**width).reshape(32, -1, 32 // width)
        return (fields << width * np.arange(32 // width)).sum(-1).astype(np.uint32)
    packed = np.ascontiguousarray(elements.astype(DTYPES[type_]))
    return packed if type_ == "f64" else packed.view(np.uint32)


def places(m, k, type_):
    """The rows and the columns of each lane's elements of A, of B and of C."""
    in_register = (
        32 // SUB_BYTE[type_]
        if type_ in SUB_BYTE
        else max(4 // np.dtype(DTYPES[type_]).itemsize, 1)
    )
    bands = m // 8
    register, element = np.divmod(np.arange(m * k // 32), in_register)
    a = GROUP + 8 * (register % bands), (register // bands * 4 + PLACE) * in_register + element
    register, element = np.divmod(np.arange(8 * k // 32), in_register)
    b = (register * 4 + PLACE) * in_register + element, GROUP
    index = np.arange(2 * bands)
    return a, b, (GROUP + 8 * (index // 2), 2 * PLACE + index % 2)


def multiply(mnemonic, types, matrices, where, **options):
    """`types` are those of D, A, B and C, and `where` has the places of their elements."""
    given = [
        registers(x[at], type_) for x, at, type_ in zip(matrices, where[1:], types[1:], strict=True)
    ]
    d = np.zeros(matrices[2].shape)
    like = registers(d[where[0]], types[0])
    names = zip(["r0", *"abc"], [like, *given], strict=True)
    lines = f"{mnemonic} {', '.join(vector(name, x.shape[1]) for name, x in names)};"
    found = run_lines(lines, (like.dtype, (like.shape[1],)), *given, **options)
    d[where[0]] = found.view(DTYPES[types[0]])
    return d


def mma(m, k, types, matrices, suffix="", **options):
    a, b, c = places(m, k, types[1])
    mnemonic = f"mma.sync.aligned.m{m}n8k{k}.row.col.{'.'.join(types)}{suffix}"
    return multiply(mnemonic, types, matrices, (c, a, b, c), **options)


def small_integers(type_, *shape):
    low, high = {"b1": (0, 2), "u4": (0, 16), "u8": (0, 256), "s8": (-128, 128)}.get(type_, (-8, 8))
    return np.random.default_rng([*shape, *type_.encode()]).integers(low, high, shape)


FORMS = [
    *((16, k, (d, "f16", "f16", d)) for k in (8, 16) for d in ("f16", "f32")),
    *((16, k, ("f32", "bf16", "bf16", "f32")) for k in (8, 16)),
    *((16, k, ("f32", "tf32", "tf32", "f32")) for k in (4, 8)),
    (8, 4, ("f64", "f64", "f64", "f64")),
    *(
        (m, k, ("s32", a, b, "s32"))
        for m, k in [(8, 16), (16, 16), (16, 32)]
        for a, b in [("s8", "u8"), ("u8", "s8")]
    ),
    *((m, k, ("s32", "s4", "u4", "s32")) for m, k in [(8, 32), (16, 32), (16, 64)]),
]


@pytest.mark.parametrize(("m", "k", "types"), FORMS, ids=str)
def test_each_shape_and_type(m, k, types):
    a, b, c = (
        small_integers(types[1], m, k),
        small_integers(types[2], k, 8),
        small_integers("s32", m, 8),
    )
    assert (mma(m, k, types, (a, b, c)) == a @ b + c).all()


@pytest.mark.parametrize(("m", "k"), [(8, 128), (16, 128), (16, 256)])
def test_single_bits(m, k):
    a, b, c = small_integers("b1", m, k), small_integers("b1", k, 8), small_integers("s32", m, 8)
    types = ("s32", "b1", "b1", "s32")
    assert (mma(m, k, types, (a, b, c), ".and.popc") == a @ b + c).all()
    assert (mma(m, k, types, (a, b, c), ".xor.popc") == (a[:, :, None] ^ b).sum(1) + c).all()


def test_integers_wrap_unless_they_are_to_saturate():
    matrices = np.ones((8, 16)), np.ones((16, 8)), np.full((8, 8), 2**31 - 1)
    types = ("s32", "s8", "s8", "s32")
    assert (mma(8, 16, types, matrices) == 15 - 2**31).all()
    assert (mma(8, 16, types, matrices, ".satfinite") == 2**31 - 1).all()


@pytest.mark.parametrize(
    ("k", "d", "factor"), [(16, "f32", "bf16"), (16, "f16", "f16"), (8, "f32", "tf32")]
)
def test_the_cards_own_sums_are_those_of_the_other_engine(k, d, factor):
    rng = np.random.default_rng(0)
    a, b = (
        (rng.standard_normal(shape) ** 3).astype(np.float16).astype(DTYPES[factor])
        for shape in [(16, k), (k, 8)]
    )
    c = rng.standard_normal((16, 8)).astype(DTYPES[d])
    found = mma(16, k, (d, factor, factor, d), (a, b, c), exact_dot=True)
    assert (found == UNITS[80][a.itemsize].multiply(a, b, c)).all()
    assert (found != mma(16, k, (d, factor, factor, d), (a, b, c))).any()


def test_tf32_ignores_the_low_bits():
    matrices = np.full((16, 4), 1 + 2.0**-11), np.ones((4, 8)), np.zeros((16, 8))
    assert (mma(16, 4, ("f32", "tf32", "tf32", "f32"), matrices) == 4).all()


@pytest.mark.parametrize("layouts", list(itertools.product(["row", "col"], repeat=2)), ids=str)
@pytest.mark.parametrize(("d", "c"), [("f16", "f16"), ("f32", "f16"), ("f32", "f32")])
def test_four_products_of_m8n8k4(layouts, d, c):
    quad, high, four, eight = GROUP % 4, LANES // 16 * 4, np.arange(4), np.arange(8)
    of_a = (PLACE + high, four) if layouts[0] == "row" else (four + high, PLACE)
    of_b = (PLACE, four + high) if layouts[1] == "row" else (four, PLACE + high)
    sums = {
        "f16": (PLACE + high, eight),
        "f32": ((LANES & 1) + (eight & 2) + high, (eight & 4) + (LANES & 2) + (eight & 1)),
    }
    where = [(quad, *place) for place in (sums[d], of_a, of_b, sums[c])]
    matrices = [small_integers("f16", 4, *shape) for shape in [(8, 4), (4, 8), (8, 8)]]
    mnemonic = f"mma.sync.aligned.m8n8k4.{'.'.join(layouts)}.{d}.f16.f16.{c}"
    found = multiply(mnemonic, (d, "f16", "f16", c), matrices, where)
    assert (found == matrices[0] @ matrices[1] + matrices[2]).all()


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_ldmatrix(count, transposed):
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    lines = f""".shared .align 16 .b8 tile[512];
        mov.u32 t0, tile; mad.lo.u32 t0, thread, 16, t0; st.shared.v4.b32 [t0], {vector("a", 4)};
        bar.sync 0;
        ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {vector("r0", count)}, [t0];"""
    found = run_lines(lines, (np.uint32, (count,)), matrices.reshape(32, 8).view(np.uint32))
    wanted = matrices.transpose(0, 2, 1) if transposed else matrices
    assert (np.ascontiguousarray(found.T).view(np.uint16).reshape(-1, 8, 8) == wanted[:count]).all()


def test_movmatrix():
    matrix = np.arange(64, dtype=np.uint16)
    found = run_lines(
        "movmatrix.sync.aligned.m8n8.trans.b16 r0, a;", np.uint32, matrix.view(np.uint32)
    )
    assert (found.view(np.uint16).reshape(8, 8) == matrix.reshape(8, 8).T).all()


def test_a_newer_cards_product_is_unsupported_by_name():
    with pytest.raises(Unsupported, match=r"mma\.sync\.aligned\.m16n8k32\.row\.col\.f32\.e4m3"):
        run_lines(
            "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {r0, t0, t1, t2}, {a, a, a, a}, "
            "{a, a}, {a, a, a, a};",
            np.uint32,
            np.zeros(32, np.uint32),
        )
