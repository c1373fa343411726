from dataclasses import replace

import pytest
from run_files import cost, night_run, write_nights

from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import CheckRecord, FindingRecord, Note
from kernelgauge.reports.verdicts.assess import assess_folder

RACE = FindingRecord(kind="race", message="two programs write out")
PASSED = CheckRecord(op="norm", status="passed")
FAILED = CheckRecord(op="norm", status="failed", findings=(RACE,))
KNOWN = CheckRecord(op="norm", status="known", findings=(replace(RACE, known="benign"),))
UNCHECKED = CheckRecord(op="norm", status="unchecked", unchecked=("inline PTX",))


def assess(folder, checks):
    return assess_folder(write_nights(folder, "checks", [[check] for check in checks]))


@pytest.mark.parametrize(
    ("checks", "states", "code"),
    [
        ([PASSED], [], 0),
        ([FAILED], ["new"], 1),
        ([PASSED, FAILED], ["new"], 1),
        ([PASSED, FAILED, FAILED], ["standing"], 1),
        ([FAILED, UNCHECKED, FAILED], ["standing"], 1),
        ([FAILED, PASSED], ["fixed"], 0),
        ([FAILED] + [PASSED] * 9, [], 0),
        ([FAILED, UNCHECKED], [], 3),
        ([FAILED, KNOWN], ["known"], 0),
        ([KNOWN, FAILED], ["new"], 1),
        ([replace(FAILED, findings=())], ["new"], 1),
        ([replace(PASSED, status="of a later version")], [], 3),
    ],
)
def test_findings_have_a_history(tmp_path, checks, states, code):
    outcome = assess(tmp_path, checks)
    assert ([problem.state for problem in outcome.problems], outcome.exit_code) == (states, code)


def test_a_finding_is_dated_from_its_first_night(tmp_path):
    assert assess(tmp_path, [PASSED, PASSED, FAILED, FAILED]).problems[0].onset.by_commit == "c002"


def test_a_later_run_with_no_checks_clears_no_failure(tmp_path):
    record(night_run(0, checks=(FAILED,)), tmp_path)
    record(night_run(1, costs=(cost("launches", 1),)), tmp_path)
    assert assess_folder(tmp_path).exit_code == 1


@pytest.mark.parametrize(("kind", "count"), [("race", 1), ("compile", 2)])
def test_the_benchmarks_do_not_repeat_a_checks_finding(tmp_path, kind, count):
    note = Note(level="finding", op="norm", kind=kind, message="not timed")
    record(night_run(0, checks=(FAILED,), notes=(note,)), tmp_path)
    assert len(assess_folder(tmp_path).failures) == count


def test_ops_of_one_name_in_two_files_stay_apart(tmp_path):
    checks = (replace(FAILED, file="a.py"), replace(PASSED, file="b.py"))
    record(night_run(0, checks=checks), tmp_path)
    assert assess_folder(tmp_path).exit_code == 1


@pytest.mark.parametrize(
    ("margins", "was"),
    [
        ([0.2, 0.2, 0.2, 0.6, 0.7, 0.8], 0.2),
        ([0.2, 0.2, 0.2, 0.2, 0.2, 0.9], None),
        ([0.1, 0.1, 0.1, 0.3, 0.3, 0.3], None),
        ([0.7] * 6, None),
    ],
)
def test_creeping_margins(tmp_path, margins, was):
    outcome = assess(tmp_path, [replace(PASSED, margin=margin) for margin in margins])
    assert (outcome.checks[0].creep, outcome.exit_code) == (was, 0)
