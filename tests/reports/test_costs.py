import pytest
from run_files import cost, write_nights

from kernelgauge.reports.verdicts.assess import assess_folder


def rows(folder, *nights):
    return assess_folder(write_nights(folder, "costs", nights)).rows


def whole(metric, **parts):
    return [cost(metric, sum(parts.values()), parts=parts)]


def kernels(metric, worse="higher", **values):
    return [cost(metric, v, kernel=name, target="sm_90", worse=worse) for name, v in values.items()]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (whole("bytes_read", a=64), whole("bytes_read", a=64, **{"aten.clone": 64}), "extra copy"),
        (whole("bytes_read", a=64), whole("bytes_read", a=128), "pass over memory; a 64 B → 128 B"),
        (whole("launches", fused=1), whole("launches", a=1, b=1), "split; a is new (1), b is new"),
        (whole("launches", a=1), whole("launches", a=1, **{"aten.mul": 1}), "more torch ops"),
        (whole("compiles", fused=1), whole("compiles", a=1, b=1), "more kernels to compile"),
        (whole("compiles", a=1), whole("compiles", a=7), "constexpr"),
        (whole("host_syncs"), whole("host_syncs", item=1), ".item()"),
        ([cost("compiles", 1)], [cost("compiles", 9, detail="n is a constexpr")], "n is a const"),
        ([cost("host_growth", 1)], [cost("host_growth", 2)], "quadratic"),
        (kernels("spills", a=0), kernels("spills", a=64), "spill"),
        (kernels("spills", a=0), kernels("spills", a=0, b=8), "spill"),
        (kernels("spills", a=32), kernels("spills", b=40), "b takes the place of a"),
        (kernels("width", "lower", a=128), kernels("width", "lower", a=32), ""),
        (kernels("spills", a=99, b=20), kernels("spills", c=99, d=30), "d takes the place"),
    ],
)
def test_a_worse_figure_is_a_regression_with_its_cause(tmp_path, before, after, words):
    worst = rows(tmp_path, before, after)[0]
    assert worst.verdict == "regressed"
    assert words in worst.reason


@pytest.mark.parametrize(
    ("before", "after", "verdicts"),
    [
        (kernels("registers", a=32), kernels("registers", b=32), ["unchanged"]),
        (kernels("registers", a=32), kernels("registers", a=32, b=64), ["new", "unchanged"]),
        (kernels("registers", a=32, b=8), kernels("registers", a=32), ["unchanged"]),
        (
            kernels("tensor_cores", "lower", fused=2),
            kernels("tensor_cores", "lower", matmul=2, epilogue=0),
            ["new", "unchanged"],
        ),
        (whole("launches", a=2), whole("launches", a=1), ["improved"]),
        ([cost("host_steps", 100)], [cost("host_steps", 104, slack=5)], ["unchanged"]),
        ([cost("flops", 1)], [cost("flops", 2, worse="neither")], ["unchanged"]),
        ([cost("flops", 1), cost("launches", 1)], [cost("flops", 1)], ["missing", "unchanged"]),
    ],
)
def test_changes_that_are_no_regression(tmp_path, before, after, verdicts):
    assert [row.verdict for row in rows(tmp_path, before, after)] == verdicts


@pytest.mark.parametrize(
    ("values", "verdict", "before", "commit"),
    [
        ([4, 4, 6, 6, 6], "regressed", 4, "c002"),
        ([4, 8, 6], "regressed", 4, "c001"),
        ([8, 4, 6], "regressed", 4, "c002"),
        ([4, 6, 4, 5], "regressed", 4, "c003"),
        ([4, 6, 4, 4], "improved", 6, "c002"),
        ([4, 4.4, 4.8], "regressed", 4, "c002"),
    ],
)
def test_a_history_is_held_to_its_best(tmp_path, values, verdict, before, commit):
    (row,) = rows(tmp_path, *([cost("launches", value, slack=0.5)] for value in values))
    assert (row.verdict, row.before, row.onset.by_commit) == (verdict, before, commit)


def tuned(**spills):
    configs = spills if len(set(spills.values())) > 1 else {}
    facts = {"kernel": "k", "configs": configs, "config_count": len(spills)}
    return [cost("spills", max(spills.values()), **facts)]


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (tuned(a=0, b=0), tuned(a=0, b=8), "regressed"),
        (tuned(a=64, b=0), tuned(a=64, b=8), "regressed"),
        (tuned(a=64, b=0), tuned(a=32, b=32), "regressed"),
        (tuned(a=64, b=0), tuned(b=0, a=64), "unchanged"),
        (tuned(a=64, b=0), tuned(a=32, b=0), "improved"),
        (tuned(a=0), tuned(a=0, b=8), "regressed"),
        # An earlier release judged the first config alone.
        ([cost("spills", 0, kernel="k")], tuned(a=0, b=8), "unchanged"),
        ([cost("spills", 0, kernel="k")], tuned(a=4, b=8), "regressed"),
    ],
)
def test_every_config_that_fits_is_judged(tmp_path, before, after, verdict):
    assert rows(tmp_path, before, after)[0].verdict == verdict
