import numpy as np
import pytest
import torch
from checking import declare
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kernelgauge.generate import build_workload, private_copy
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.layouts import LAYOUTS, lay_out
from kernelgauge.generate.make import Make
from kernelgauge.generate.values import VALUES, fill
from kernelgauge.model.case import Case, TensorSpec
from kernelgauge.model.errors import DeclarationError

CPU = torch.device("cpu")
shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
ranges = st.sampled_from(
    [(None, None), (0, None), (None, -3), (0.1, 0.2), (1e-6, 1), (-7.3, 1e3), (2, 2), (3e4, None)]
)


def maker(*specs, seed=0):
    return Make(torch.float32, CPU, 1, (seed,), specs or [TensorSpec()])


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(st.sampled_from(list(VALUES)), shapes, dtypes, ranges, st.integers(0, 1000))
def test_values_are_finite_and_in_range_after_rounding(kind, shape, dtype, bounds, number):
    low, high = bounds
    values = fill(kind, shape, dtype, np.random.default_rng(number), low, high)
    assert (values.shape, values.dtype) == (shape, dtype)
    values = values.double()
    assert values.isfinite().all()
    assert (values >= (-1e4 if low is None else low)).all()
    assert (values <= ((1e4 if not low else 65504) if high is None else high)).all()


def test_a_range_that_the_dtype_cannot_hit_is_refused():
    with pytest.raises(DeclarationError, match="bfloat16 value lies in"):
        fill("normal", (3,), torch.bfloat16, np.random.default_rng(0), 1.001, 1.002)


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(st.sampled_from(LAYOUTS), shapes, st.booleans(), st.integers(0, 1000))
def test_a_layout_keeps_the_values_and_a_copy_keeps_the_layout(layout, shape, rows, number):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(number))
    laid = lay_out(values, layout, np.random.default_rng(number), whole_rows=rows)
    assert laid.shape == shape
    assert layout == "expanded" or torch.equal(laid, values)
    assert not (rows and shape and laid.numel()) or laid.stride(-1) == 1
    copy = private_copy(laid)
    assert (copy.stride(), copy.storage_offset()) == (laid.stride(), laid.storage_offset())
    assert torch.equal(copy, laid)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_contiguous_fixes_the_layout(layout):
    make = maker(TensorSpec(layout=layout))
    free, fixed = make.tensor(3, 4), make.tensor(3, 4, contiguous=True)
    assert (free.stride(), free.storage_offset()) != ((4, 1), 0)
    assert (fixed.stride(), fixed.storage_offset()) == ((4, 1), 0)


def test_copies_keep_aliasing_and_cut_the_graph():
    base = torch.arange(6.0, requires_grad=True)
    copy = private_copy({"a": base, "same": base, "tail": base[3:], "derived": base * 2})
    assert copy["a"] is copy["same"]
    assert all(copy[name].is_leaf and copy[name].requires_grad for name in copy)
    copy["a"].data[4] = -1
    assert (copy["tail"][1], base[4]) == (-1, 4)


def test_offsets_cover_the_total_and_leave_segments_empty():
    drawn = [maker(seed=number).offsets(5, 1000) for number in range(30)]
    assert all(len(o) == 6 and o[0] == 0 and o[-1] == 1000 and o.diff().min() >= 0 for o in drawn)
    assert any(o.diff().min() == 0 for o in drawn)
    assert any(o.diff().min() > 0 for o in drawn)


def test_integers_reach_both_ends_and_no_further():
    drawn = torch.cat([maker(seed=n).integers(8, low=-1, high=50_000) for n in range(30)])
    assert (drawn.min(), drawn.max()) == (-1, 49_999)


def test_plain_torch_calls_are_seeded_and_leave_the_callers_generator_alone():
    op = declare(abs, abs, lambda make, n: {"x": torch.randperm(n)})
    before = torch.get_rng_state()
    first, again, other = (
        build_sample(op, Case({"n": 30}, torch.float32, number), CPU).steps[0]["x"]
        for number in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("layout", "builder", "options"),
    [
        ("transposed", lambda make, n: {"x": make.tensor(n, n).view(-1)}, {}),
        ("expanded", lambda make, n: {"x": make.tensor(n).fill_(2)}, {}),
        ("expanded", lambda make, n: {"x": make.tensor(n)}, {"mutates": ["x"]}),
    ],
)
def test_a_layout_that_cannot_work_is_dropped(layout, builder, options):
    case = Case({"n": 3}, torch.float32, specs=(TensorSpec(layout=layout),))
    assert build_sample(declare(abs, abs, builder, **options), case, CPU).steps[0][
        "x"
    ].stride() == (1,)


def test_a_workload_on_meta_allocates_only_its_integers():
    op = declare(abs, abs, lambda make, n: {"x": make.tensor(n, n), "at": make.offsets(4, n)})
    inputs = build_workload(op, {"n": 1 << 20}, torch.float16, "meta")
    assert inputs["x"].is_meta
    assert inputs["at"][-1] == 1 << 20
