"""The one screen that ends the terminal's report and begins the Markdown."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from rich.cells import cell_len
from run_files import CARD, cli, cost, night_run, timing

from kernelgauge.exit_codes import ExitCode
from kernelgauge.reports.render import pages, terminal
from kernelgauge.reports.render.invocation import Invocation
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import CheckRecord, FindingRecord, Note
from kernelgauge.reports.verdicts.assess import assess_folder

OPS = [f"fused_attention_{number:02}" for number in range(100)]
FAILING, REGRESSED, UNCHECKED = OPS[:30], OPS[30:55], OPS[55:90]
NO_GPU = replace(CARD, gpu="")


def repro(op):
    return f"kernelgauge repro .kernelgauge/report/bundles/{op}-float32-0ed64794.kgb"


def bad_night_check(op):
    check = CheckRecord(op=op, dtype="float32", file="suites/attention.py", status="passed")
    if op in FAILING:
        message = "result: 3 of 3 elements are wrong. " * 9
        finding = FindingRecord(kind="mismatch", message=message, repro=repro(op))
        return replace(check, status="failed", findings=(finding,))
    if op in UNCHECKED:
        return replace(check, status="unchecked", unchecked=("the search was cut short; " * 9,))
    return replace(check, warnings=(FindingRecord(kind="mismatch", message="wrong for -inf"),))


@pytest.fixture(scope="module")
def bad_night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    passes = tuple(
        CheckRecord(op=op, dtype="float32", file="suites/attention.py", status="passed")
        for op in OPS
    )
    costs = tuple(cost("launches", 1, op=op) for op in OPS)
    record(night_run(0, machine=NO_GPU, checks=passes, costs=costs), folder)
    run = night_run(
        1,
        machine=NO_GPU,
        seed=7,
        checks=tuple(map(bad_night_check, OPS)),
        costs=tuple(cost("launches", 2 if op in REGRESSED else 1, op=op) for op in OPS),
        notes=tuple(Note(level="info", message=f"remark {number}") for number in range(200)),
    )
    record(run, folder)
    return assess_folder(folder)


def last_screen(lines, width, height):
    """The whole lines that are in view above the shell's next prompt."""
    shown, rows = [], 1
    for text, _ in reversed(list(lines)):
        rows += max(1, -(-cell_len(text) // width))
        if rows > height:
            break
        shown.insert(0, text)
    return "\n".join(shown)


def assert_is_enough_on_call(screen):
    assert "30 ops failing, 25 ops regressed; no device time was taken" in screen
    for text in (
        repro(FAILING[0]),
        f"kernelgauge bisect suites/attention.py::{REGRESSED[0]} --good c000 --bad c001",
        f"kernelgauge accept history {REGRESSED[0]} --reason WHY",
        f"kernelgauge check suites/attention.py::{UNCHECKED[0]} --seed 7",
        "not checked (1 of 35)",
        "more failed",
        "35 warnings, 200 notes",
    ):
        assert text in screen


@pytest.mark.parametrize("size", [(80, 24), (100, 40)])
def test_the_last_screen_of_a_bad_night_is_enough(bad_night, size):
    lines = terminal.lines(bad_night, Invocation(inputs=("history",)), Path("o/index.html"), size)
    assert_is_enough_on_call(last_screen(lines, *size))


def test_the_markdown_of_a_bad_night_folds_after_one_screen(bad_night):
    text = pages.to_markdown(bad_night, Invocation(inputs=("history",)))
    unfolded, _, folded = text.partition("<details>")
    lines = [(line, "") for line in unfolded.replace("<br>", "\n").replace("`", "").splitlines()]
    assert_is_enough_on_call(last_screen(lines, 100, 24))
    assert all(op in folded for op in (*FAILING, *REGRESSED, *UNCHECKED))


def test_the_terminal_has_all_that_gates_further_up(bad_night):
    text = "\n".join(line for line, _ in terminal.lines(bad_night))
    assert all(repro(op) in text for op in FAILING)
    assert all(f"{op} --good" in text for op in REGRESSED)
    assert all(f"not checked  {sentence}" in text for sentence in bad_night.unchecked)


@pytest.mark.parametrize("op", ["norm", "-it's a $name"])
@pytest.mark.parametrize("command", ["report", "compare"])
def test_the_suggested_command_accepts_the_regression(in_tmp, command, op):
    files = [
        record(night_run(night, costs=(cost("launches", 1 + night, op=op),)), Path("my history"))
        for night in range(2)
    ]
    arguments = [command, *(files if command == "compare" else ["my history"]), "--threshold=7%"]
    result = cli(*arguments)
    [suggested] = [line for line in result.output.splitlines() if "--reason" in line]
    assert (result.exit_code, result.output.count("launches 1 → 2")) == (1, 1)
    assert "--good c000 --bad c001 --metric launches" in result.output
    assert "--threshold 7%" in suggested
    cli(*shlex.split(suggested)[1:])
    assert cli(*arguments).exit_code == 0


@pytest.mark.parametrize("command", ["report", "compare"])
def test_the_suggested_command_accepts_a_lost_series(in_tmp, command):
    both = (cost("launches", 1), cost("launches", 1, phase="backward"))
    files = [record(night_run(night, costs=both[: 2 - night]), Path("h")) for night in range(2)]
    arguments = [command, *(files if command == "compare" else ["h"])]
    result = cli(*arguments)
    suggested = [line for line in result.output.splitlines() if "--reason" in line][-1]
    assert result.exit_code == 3
    cli(*shlex.split(suggested)[1:])
    assert cli(*arguments).exit_code == 0


def test_an_unreadable_last_run_says_what_to_do(in_tmp):
    for night in range(2):
        file = record(night_run(night, costs=(cost("launches", 1),)), Path("h"))
    file.write_bytes(file.read_bytes()[:-40])
    ending = cli("report", "h").output.rpartition("\n\n")[2]
    assert "Repair the unreadable run file" in ending
    assert "not everything was checked" in ending.splitlines()[-1]


@pytest.mark.parametrize(
    ("code", "status", "headline", "step"),
    [
        (ExitCode.INTERRUPTED, "passed", "Interrupted", "Run it again"),
        (ExitCode.ERROR, "error", "Error", "kernelgauge check ops.py::norm"),
        (ExitCode.FAILED, "failed", "This run has findings", "kernelgauge check ops.py::norm"),
        (ExitCode.UNCHECKED, "unchecked", "not everything", "kernelgauge check ops.py::norm"),
    ],
)
def test_a_run_that_is_worse_than_its_history_says_so(tmp_path, code, status, headline, step):
    record(night_run(0, costs=(cost("launches", 1),)), tmp_path)
    outcome = assess_folder(tmp_path)
    check = CheckRecord(op="norm", dtype="float32", file="ops.py", status=status)
    invocation = Invocation(recorded=night_run(0, checks=(check,)), recorded_code=code)
    *earlier, (last, style) = terminal.lines(outcome, invocation)
    assert (outcome.exit_code, headline in last, "green" in style) == (0, True, False)
    assert any(step in text for text, _ in earlier)
    title = pages.to_markdown(outcome, invocation).splitlines()[0]
    assert (headline in title, "✅" in title) == (True, False)
    assert f"<title>kernelgauge: {last}</title>" in pages.to_html(outcome, invocation)
    document = json.loads(pages.to_json(outcome, invocation))
    assert (document["headline"], document["exit_code"]) == (last, code)


@pytest.mark.parametrize(
    ("gpu_nights", "caveat"),
    [
        ([], "; no device time was taken"),
        ([0], "; no device time was taken since 2026-01-01"),
        ([0, 1], ""),
    ],
)
def test_the_headline_says_when_no_device_time_was_taken(tmp_path, gpu_nights, caveat):
    for night in range(2):
        record(night_run(night, 5, machine=NO_GPU, costs=(cost("launches", 1),)), tmp_path)
    for night in gpu_nights:
        record(night_run(night, timings=(timing("norm", 1e-3),)), tmp_path)
    outcome = assess_folder(tmp_path)
    headline = f"No regression found{caveat}"
    assert list(terminal.lines(outcome))[-1][0] == headline
    assert pages.to_markdown(outcome).splitlines()[0].endswith(headline)
    assert f"{headline}</title>" in pages.to_html(outcome)
    assert json.loads(pages.to_json(outcome))["headline"] == headline
