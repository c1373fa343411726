"""Cases just outside a declaration give warnings, which `--strict` makes findings."""

import json
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from checking import cli, declare, search, write_ops

import kernelgauge as kg
from kernelgauge.check.phases.beyond import integers_near


@triton.jit
def _sums_from(x_ptr, out_ptr, n, step, MASKS_START: tl.constexpr):
    start = tl.program_id(0) * step
    at = start // 16 * 16 + tl.arange(0, 256)
    wanted = (at < n) & (at >= start) if MASKS_START else at < n
    tl.store(out_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + at, wanted, 0.0)))


def sums_from(x, step, masks_start):
    out = x.new_empty(triton.cdiv(len(x), step))
    _sums_from[(len(out),)](x.contiguous(), out, len(x), step, masks_start)
    return out


def stepping(kernel, **options):
    def reference(x, step):
        return torch.stack([x[start:].sum() for start in range(0, len(x), step)])

    def build(make, n, step):
        return {"x": make.tensor(n), "step": step}

    params = {"n": kg.size(1, 200), "step": [32, 64]}
    return declare(kernel, reference, build, params=params, **options)


def refusing(x, step):
    if step % 16:
        raise ValueError("step must be a multiple of 16")
    return sums_from(x, step, False)


def test_an_integer_between_the_choices_gets_a_warning_with_its_line(in_tmp):
    result = search(stepping(partial(sums_from, masks_start=False)), examples=4)
    [warning] = result.warnings
    assert result.status == "passed"
    assert warning.finding.message.startswith("With step=33, which is none of its listed choices")
    assert (warning.case, warning.finding.source.file) == ("n=34, step=33", __file__)
    assert warning.bundle


@pytest.mark.parametrize(
    ("kernel", "where"),
    [
        (partial(sums_from, masks_start=True), None),
        (refusing, None),
        (partial(sums_from, masks_start=False), lambda step: step % 32 == 0),
    ],
)
def test_a_kernel_that_is_right_there_or_refuses_gets_none(kernel, where, in_tmp):
    result = search(stepping(kernel, where=where), examples=4)
    assert (result.status, result.warnings) == ("passed", [])


@pytest.mark.parametrize(("strict", "status"), [(False, "passed"), (True, "known")])
@pytest.mark.parametrize("probes", [True, False])
def test_a_known_may_cover_a_warning_and_is_not_stale(strict, status, probes, in_tmp):
    known = kg.known("aligned steps only", "mismatch", when=lambda step: step % 16)
    op = stepping(partial(sums_from, masks_start=False), known=[known], dtypes=["float32"])
    result = search(op, examples=4, strict=strict, probes=probes)
    assert (result.status, result.warnings) == (status if probes else "known", [])


@pytest.mark.parametrize(
    ("choices", "near"),
    [
        ((64, 128), [65, 16, 96, 48, 32, 256]),
        ((None, -1, 8), [9, 2, 6, 4, 16]),
        ((0, 1, 2), []),
        ((0, 2**31 - 1), []),
        ((False, True), []),
        ((0.5, "fast"), []),
    ],
)
def test_only_sizes_have_neighbours(choices, near):
    assert integers_near(choices) == near


def matrix(make, n):
    return {"x": make.tensor(4, n)}


def last_argmax(x):
    return x.shape[1] - 1 - x.flip(1).argmax(1)


def padded_argmax(x):
    return last_argmax(torch.nn.functional.pad(x, (0, 1), value=-torch.inf))


def unshifted_where_all_is_masked(x):
    return torch.where(x.amax(1, keepdim=True) == -torch.inf, 0, x.softmax(1))


@pytest.mark.parametrize(
    ("kernel", "reference", "is_warned"),
    [
        (padded_argmax, last_argmax, True),
        (lambda x: torch.where(x > 0, x, 0), torch.relu, True),  # it swallows NaN
        (lambda x: x * (x > 0), torch.relu, True),  # -inf becomes NaN
        (unshifted_where_all_is_masked, lambda x: x.softmax(1), False),  # nothing is right there
        (lambda x: x[:, :1].clone(), lambda x: x[:, :1] + 0 * x.sum(1, keepdim=True), False),
        (lambda x: x * 3 - x, lambda x: x * 2, False),  # NaN for inf is as loud
    ],
)
def test_only_plain_errors_on_infinities_and_nan_get_a_warning(
    kernel, reference, is_warned, in_tmp
):
    result = search(declare(kernel, reference, matrix, params={"n": kg.size(2, 40)}), examples=2)
    assert result.status == "passed"
    assert [each.finding.subject for each in result.warnings] == ["nonfinite_inputs"] * is_warned


@triton.jit
def _relu(x_ptr, out_ptr, n):
    at = tl.arange(0, 64)
    tl.store(out_ptr + at, tl.maximum(tl.load(x_ptr + at, at < n), 0.0), at < n)


def test_a_nan_that_a_kernel_swallows_gets_its_line(in_tmp):
    def kernel(x):
        out = x.new_empty(x.shape)
        _relu[(1,)](x.contiguous(), out, len(x))
        return out

    [warning] = search(declare(kernel, torch.relu), examples=2).warnings
    assert warning.finding.source.line == _relu.fn.__code__.co_firstlineno + 3


def test_a_cast_of_nan_to_an_integer_is_nobodys_fault(in_tmp):
    def kernel(x):
        return (x.sin() * 50).nan_to_num(7).to(torch.int32)

    op = declare(kernel, lambda x: (x.sin() * 50).to(torch.int32), matrix)
    assert search(op, examples=2).warnings == []


@pytest.mark.slow
def test_strict_makes_a_warning_a_finding_whose_bundle_replays(in_tmp):
    write_ops(
        in_tmp / "ops.py",
        """
        SPEC = dict(reference=lambda x: x.relu(), dtypes=["float32"])
        build = lambda make: {"x": make.tensor(4, 9)}
        kg.op(name="broken", kernel=lambda x: torch.where(x > 0, x, 0), **SPEC)(build)
        kg.op(name="fixed", kernel=lambda x: torch.where(x < 0, 0, x), **SPEC)(build)
        """,
    )
    options = ("ops.py::broken", "--examples=2", "--json=out.json")
    code, output = cli("check", *options)
    [op] = json.loads((in_tmp / "out.json").read_text())["ops"]
    assert (code, op["findings"], "  warning  " in output) == (0, [], True), output
    bundle = op["warnings"][0]["bundle"]
    assert cli("repro", bundle)[0] == 1
    assert cli("repro", bundle, "--target=ops.py::fixed")[0] == 0

    code, output = cli("check", *options, "--strict")
    [op] = json.loads((in_tmp / "out.json").read_text())["ops"]
    assert (code, op["replayed"], op["findings"][0]["bundle"]) == (1, 0, bundle), output
