"""Inputs of float4 pairs and of e8m0 scales."""

import math
import runpy
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from checking import cli, kinds, load, search
from locations import INPUTS

from kernelgauge.bridge.torch.guard_bands import Fill, GuardBands
from kernelgauge.generate import private_copy
from kernelgauge.generate.copies import raw_bytes, same_bits
from kernelgauge.generate.float4 import FLOAT4, packed, unpacked
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.make import Make
from kernelgauge.generate.values import ALL_VALUES, E8M0, FAN_IN_SCALED
from kernelgauge.model.case import PLAIN, TensorSpec
from kernelgauge.model.errors import DeclarationError

OPS = INPUTS / "mxfp4_ops.py"
CPU = torch.device("cpu")


def maker(spec=PLAIN, seed=0, device=CPU):
    """With no `spec`, it makes the tensors of a workload."""
    return Make(torch.float32, device, 1, (seed,), spec and [spec])


def numbers(tensor):
    return unpacked(tensor) if tensor.dtype == FLOAT4 else tensor.double()


def test_every_byte_is_unpacked_low_nibble_first_and_packed_again():
    pairs = torch.arange(256, dtype=torch.uint8).view(16, 16).T.view(FLOAT4)
    assert unpacked(pairs).shape == (16, 16, 2)
    assert unpacked(pairs)[1, 15].tolist() == [0.5, -6]
    assert same_bits(packed(unpacked(pairs)), pairs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_packing_rounds_as_ml_dtypes_does(dtype):
    given = (torch.arange(-128, 128) / 16).view(-1, 2)
    expected = given.numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
    assert same_bits(unpacked(packed(given.to(dtype))), torch.from_numpy(expected))


def test_packing_saturates_and_wants_pairs():
    given = torch.tensor([[math.inf, -math.inf], [math.nan, -math.nan]])
    assert unpacked(packed(given)).tolist() == [[6, -6], [6, 6]]
    with pytest.raises(ValueError, match="pairs"):
        packed(torch.zeros(4))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "least", "largest"),
    [
        (FLOAT4, None, None, -6, 6),
        (FLOAT4, 0.1, 5, 0.5, 4),
        (FLOAT4, None, -3, -6, -3),
        (FLOAT4, 1.5, 1.5, 1.5, 1.5),
        (E8M0, None, None, 2**-14, 2**7),
        (E8M0, 0, 3, 2**-14, 2),
        (E8M0, 0.3, 0.5, 0.5, 0.5),
        (E8M0, None, 2**-40, 2**-44, 2**-40),
        (E8M0, 2**-127, 1e300, 2**-127, 2.0**127),
    ],
)
def test_every_kind_of_value_stays_in_range(dtype, low, high, least, largest):
    for seed, spec in enumerate([None, *map(TensorSpec, ALL_VALUES)]):
        for shape in [(), (0, 3), (5,), (2, 3, 17)]:
            made = maker(spec, seed).tensor(shape, dtype=dtype, low=low, high=high)
            assert (made.shape, made.dtype) == (shape, dtype)
            assert ((least <= numbers(made)) & (numbers(made) <= largest)).all()


@pytest.mark.parametrize("spec", [None, PLAIN, TensorSpec(FAN_IN_SCALED)])
def test_ordinary_values_have_every_float4_code_and_many_scales(spec):
    pairs = maker(spec).tensor(16, 32, dtype=FLOAT4).view(torch.uint8)
    assert len((pairs & 15).unique()) == len((pairs >> 4).unique()) == 16
    assert len(maker(spec).tensor(16, 32, dtype=E8M0).float().unique()) >= 8


@pytest.mark.parametrize("dtype", [FLOAT4, E8M0])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts_and_private_copies_keep_the_values(dtype, layout):
    plain = maker().tensor(3, 4, dtype=dtype)
    laid = maker(TensorSpec(layout=layout)).tensor(3, 4, dtype=dtype)
    assert (laid.stride(), laid.storage_offset()) != ((4, 1), 0)
    assert layout == "expanded" or same_bits(laid, plain)
    copy = private_copy(laid)
    assert copy.stride() == laid.stride()
    assert torch.equal(raw_bytes(copy), raw_bytes(laid))


@pytest.mark.parametrize("dtype", [FLOAT4, E8M0])
def test_a_dry_run_allocates_nothing(dtype):
    made = maker(None, device=torch.device("meta")).tensor(1 << 20, 1 << 20, dtype=dtype)
    assert (made.is_meta, made.shape, made.dtype) == (True, (1 << 20, 1 << 20), dtype)


@pytest.mark.parametrize("spec", [None, PLAIN])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": FLOAT4, "grad": True}, "cannot hold a gradient"),
        ({"dtype": E8M0, "grad": True}, "cannot hold a gradient"),
        ({"dtype": FLOAT4, "low": 4.1, "high": 5.9}, "its magnitudes are"),
        ({"dtype": FLOAT4, "low": 7}, "its magnitudes are"),
        ({"dtype": E8M0, "high": 0}, "powers of two"),
        ({"dtype": E8M0, "low": 5, "high": 7}, "powers of two"),
    ],
)
def test_what_cannot_be_made_is_refused(spec, options, message):
    with pytest.raises(DeclarationError, match=message):
        maker(spec).tensor(3, **options)


def test_integers_of_these_types_are_refused():
    with pytest.raises(DeclarationError, match=r"use make\.tensor"):
        maker().integers(3, low=0, high=4, dtype=FLOAT4)


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        (FLOAT4, Fill.NAN, -6),
        (FLOAT4, Fill.HIGH, 6),
        (FLOAT4, Fill.LOW, -6),
        (E8M0, Fill.NAN, math.nan),
        (E8M0, Fill.HIGH, 2.0**127),
        (E8M0, Fill.LOW, 2.0**-126),
    ],
)
def test_guard_bands_hold_extreme_values(dtype, fill, expected):
    bands = GuardBands(CPU, lambda _: fill)
    bands.copy(maker().tensor(5, dtype=dtype), "input x")
    found = numbers(bands._banded[0].bands.view(dtype)).flatten()[0].item()
    assert found == pytest.approx(expected, abs=0, nan_ok=True)
    assert bands.fault({}) is None


def test_a_right_dequantiser_passes():
    assert kinds(search(load(f"{OPS}::right"), torch.bfloat16)) == []


@pytest.mark.parametrize(
    ("name", "kind", "complaint"),
    [
        ("high_nibble_first", "mismatch", "elements are wrong"),
        ("wipes_scales", "input_modified", "scales was overwritten"),
    ],
)
def test_a_broken_twin_fails_and_replays(in_tmp, monkeypatch, name, kind, complaint):
    monkeypatch.delitem(sys.modules, f"my_{name}", raising=False)
    file = shutil.copy(OPS, in_tmp / f"my_{name}.py")
    result = search(load(f"{file}::{name}"), torch.bfloat16)
    assert kinds(result) == [kind]
    assert cli("repro", result.failures[0].bundle, "--export", "script.py")[0] == 1
    with pytest.raises(SystemExit, match=complaint):
        runpy.run_path("script.py", run_name="__main__")
