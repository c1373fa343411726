import shutil
from pathlib import Path

import numpy as np
import pytest
from run_files import cli, cost, noisy, write_nights, write_times

from kernelgauge.model.errors import UsageError
from kernelgauge.reports.verdicts.assess import assess_folder


def write(folder, kind, shape, first=0):
    if kind == "time":
        write_times(folder, {"norm": noisy(shape, 0.01, first)}, first)
    else:
        write_nights(folder, "costs", [[cost("launches", 10 * k)] for k in shape], first)


@pytest.mark.parametrize("kind", ["time", "cost"])
@pytest.mark.parametrize(
    ("later", "code"), [([1.3] * 5, 0), ([1.3] * 40, 0), ([1.6] * 5, 1), ([1] * 8 + [1.3] * 5, 1)]
)
def test_accepting_covers_that_level_and_no_later_regression(tmp_path, kind, later, code):
    write(tmp_path, kind, [1] * 10 + [1.3] * 5)
    assert assess_folder(tmp_path).exit_code == 1
    assert cli("accept", tmp_path, "norm", "--reason", "more exact").exit_code == 0
    outcome = assess_folder(tmp_path)
    assert (outcome.exit_code, outcome.rows[0].accepted, outcome.skipped) == (0, "more exact", ())
    write(tmp_path, kind, later, first=15)
    assert assess_folder(tmp_path).exit_code == code


def test_a_drift_that_goes_on_is_reported_again(tmp_path):
    drift = np.linspace(1, 1.4, 60)
    write(tmp_path, "time", drift[:30])
    cli("accept", tmp_path, "*", "--reason", "known")
    assert assess_folder(tmp_path).exit_code == 0
    write(tmp_path, "time", drift[30:], first=30)
    assert assess_folder(tmp_path).regressions[0].change == pytest.approx(0.17, abs=0.03)


def test_only_what_matches_is_accepted(tmp_path):
    nights = [[cost("launches", n, op=op) for op in ("t[a]", "t[b]")] for n in (1, 2)]
    cli("accept", write_nights(tmp_path, "costs", nights), "t[a]", "--reason", "fine")
    assert [row.series.op for row in assess_folder(tmp_path).regressions] == ["t[b]"]


@pytest.mark.parametrize(
    ("pattern", "reason", "message"), [("nrom", "why", "Ops with one: norm"), ("norm", " ", "why")]
)
def test_refusals(tmp_path, pattern, reason, message):
    write(tmp_path, "cost", [1, 2])
    with pytest.raises(UsageError, match=message):
        cli("accept", tmp_path, pattern, "--reason", reason)
    assert not (tmp_path / "accepted").exists()


def test_version_1_stays_readable_beside_a_damaged_file(tmp_path):
    write(tmp_path, "cost", [1, 2])
    (tmp_path / "accepted").mkdir()
    (tmp_path / "accepted" / "bad.json").write_text("{}")
    shutil.copy(Path(__file__).with_name("samples") / "acceptance-v1.json", tmp_path / "accepted")
    outcome = assess_folder(tmp_path)
    assert outcome.rows[0].accepted == "the second launch fixes a race"
    assert "bad.json" in outcome.skipped[0]
