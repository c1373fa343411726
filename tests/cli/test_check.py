import json
import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch
from checking import cli, write_ops
from locations import FAULTS

pytestmark = pytest.mark.usefixtures("in_tmp")

OPS = """
def declare(name, kernel, reference=lambda x: x * 2, **options):
    options.setdefault("dtypes", ["float32"])
    kg.op(name=name, kernel=kernel, reference=reference, params={"n": kg.size(1, 9)}, **options)(
        lambda make, n: {"x": make.tensor(n)}
    )
"""
GOOD = OPS + 'declare("good", lambda x: x + x)\n'


def statuses(file="out.json"):
    with open(file) as stream:  # noqa: PTH123
        return {op["name"]: op["status"] for op in json.load(stream)["ops"]}


def test_every_status_reaches_json_and_junit(in_tmp):
    text = """
declare("<b>&[red]\\x07", lambda x: x * 3)
declare("void", lambda x: x * 0, lambda x: x * 0)
declare("expected", lambda x: x * 3, known=[kg.known("a reason")])
declare("elsewhere", lambda x: x, devices=["cuda"])
"""
    file = write_ops(in_tmp / "ops.py", GOOD + text)
    arguments = ("--device", "cpu", "--examples", 5, "--json", "out.json", "--junit", "out.xml")
    code, output = cli("check", file, *arguments)
    assert code == 1
    assert list(statuses().values()) == ["passed", "failed", "unchecked", "known", "skipped"]
    assert "FAILED <b>&[red]" in output
    [finding] = json.loads((in_tmp / "out.json").read_text())["ops"][1]["findings"]
    assert f"kernelgauge repro {os.path.relpath(finding['bundle'])}" in output
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(n) for n in ("tests", "failures", "errors", "skipped")] == list("5112")

    assert cli("check", f"{file}::void", "--examples", 3)[0] == 3
    assert cli("check", f"{file}::void", "--examples", 3, "--allow-unchecked")[0] == 0


def test_a_crash_or_a_hang_costs_that_op_alone(in_tmp):
    text = """
declare("crashes", lambda x: os.kill(os.getpid(), 11))
declare("hangs", lambda x: time.sleep(1000))
declare("exits", lambda x: os._exit(0))
"""
    file = write_ops(in_tmp / "fatal.py", OPS + text + 'declare("good", lambda x: x + x)')
    code, _ = cli("check", file, "--examples", 3, "--timeout", 5, "--json", "out.json")
    ops = json.loads((in_tmp / "out.json").read_text())["ops"]
    assert code == 1
    assert [[f["kind"] for f in op["findings"]] for op in ops] == [
        ["crash"],
        ["hang"],
        ["crash"],
        [],
    ]
    assert ops[3]["status"] == "passed"
    code, output = cli("repro", ops[0]["findings"][0]["bundle"])
    assert (code, "SIGSEGV" in output, "in the same way" in output) == (1, True, True)


def test_ctrl_c_keeps_the_results_so_far(in_tmp):
    slow = 'declare("slow", lambda x: (open("started", "w").close(), time.sleep(1000)))'
    file = write_ops(in_tmp / "slow.py", GOOD + slow)
    command = [sys.executable, "-m", "kernelgauge", "check", file, "-j1", "--json", "out.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while not (in_tmp / "started").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, b"Traceback" in output) == (130, False)
    assert statuses() == {"good": "passed", "slow": "unchecked"}


def test_a_pass_says_what_it_did_not_reach(in_tmp):
    source = (FAULTS / "empty_group_unwritten.py").read_text().replace("kg.size(1, 16)", "[1]")
    (in_tmp / "one_group.py").write_text(
        source.replace(
            "if first == last:\n", "if first > last:\n            tl.store(out_ptr, 0.0)\n"
        )
    )
    code, output = cli("check", "one_group.py::broken", "--examples", 3, "--dtype", "fp16")
    assert code == 0
    assert "3 cases emulated (float16), 1 dry run, 1 workload in slices; largest error" in output
    assert "not run    lines one_group.py:22" in output


def test_shards_split_the_ops_and_pyproject_gives_defaults(in_tmp):
    write_ops(in_tmp / "ops/many.py", OPS + 'for n in "abc": declare(n, lambda x: x + x)')
    (in_tmp / "ops/unrelated.py").write_text("raise SystemExit")
    (in_tmp / "pyproject.toml").write_text('[tool.kernelgauge]\ntargets = ["ops"]\nexamples = 2')
    code, output = cli("check", "--shard", "1/2", "--json", "out.json")
    assert (code, statuses()) == (0, {"a": "passed", "c": "passed"})
    assert "2 cases" in output
    assert "4 cases" in cli("check", "--shard", "2/2", "--examples", 4)[1]


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        ("", ["gone.py"], "no such file or folder: gone.py"),
        ("", ["rms_nrom"], "did you mean rms_norm?"),
        ("", ["bad.py"], "bad.py declares no ops"),
        ("def f(:\n", ["bad.py"], "bad.py:4: syntax error"),
        ("import no_such_thing", ["bad.py"], "ModuleNotFoundError"),
        ("kg.size(3, 1)", ["bad.py"], "needs 0 <= low <= high"),
        (GOOD, ["bad.py::other"], "has no op named other; it has good"),
        (GOOD + 'declare("good", abs)', ["bad.py"], "2 ops are named good"),
        (OPS + 'declare("r", abs, lambda x: 1 / 0)', ["bad.py"], "reference raised for n="),
        (GOOD, ["bad.py", "--shard", "0/2"], "--shard must be I/N"),
        (GOOD, ["bad.py", "--dtype", "float17"], "not a dtype"),
        (GOOD, ["bad.py", "--dtype", "float64"], "no op is declared for float64"),
        (GOOD, ["bad.py", "--json", "."], "it is a folder"),
        (GOOD, ["bad.py", "--gpu", "v100"], "v100"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(text, arguments, cause, in_tmp):
    write_ops(in_tmp / "bad.py", text)
    code, output = cli("check", *arguments)
    assert code == 2
    assert cause in output


@pytest.mark.parametrize(
    ("table", "cause"),
    [("example = 3", "did you mean examples?"), ('seed = "1"', "must be int"), ("=", "not valid")],
)
def test_a_faulty_pyproject_is_named(table, cause, in_tmp):
    (in_tmp / "pyproject.toml").write_text(f"[tool.kernelgauge]\n{table}")
    code, output = cli("check")
    assert code == 2
    assert cause in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_real_command_prints_one_line_for_a_missing_gpu():
    command = [sys.executable, "-m", "kernelgauge", "check", "--device", "cuda"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: --device cuda: no GPU")
    assert done.stderr.count("\n") == 1


def test_the_parent_of_a_check_imports_no_torch(in_tmp):
    """Importing it beside the fork server would nearly double the time to the first result."""
    code = (
        "import atexit, sys, kernelgauge.cli as cli\n"
        "atexit.register(lambda: print({'torch', 'triton', 'numpy'} & set(sys.modules)))\n"
        "cli.main()"
    )
    file = write_ops(in_tmp / "ops.py", OPS + 'declare("bad", abs)')
    done = subprocess.run(
        [sys.executable, "-c", code, "check", file], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "set()")


def test_run_takes_a_folder_for_bundles(in_tmp):
    assert (
        cli("run", write_ops(in_tmp / "ops.py", OPS + 'declare("bad", abs)'), "--bundles=b")[0] == 1
    )
    assert len(list((in_tmp / "b").glob("bad-*.kgb"))) == 1


def test_list_shows_bundled_ops_by_name():
    code, output = cli("list", "adamw")
    assert code == 0
    assert output.startswith("adamw")
    assert "steps      10" in output


def test_run_checks_benchmarks_records_and_reports(in_tmp):
    quick = ("--examples", 4, "--dtype", "float32", "--arch", "none", "--processes", 1)
    code, _ = cli("run", FAULTS / "variance_padding.py", *quick, "--history", "h", "--out", "o")
    [run] = [json.loads(path.read_text()) for path in (in_tmp / "h").glob("*.json")]
    assert code == 1
    assert {c["op"]: c["status"] for c in run["checks"]} == {"broken": "failed", "fixed": "passed"}
    assert {timing["op"] for timing in run["timings"]} == {"fixed"}
    assert "kernelgauge repro o/bundles/broken-float32" in (in_tmp / "o/index.html").read_text()


def test_run_ends_with_an_error_that_its_history_only_calls_unchecked(in_tmp):
    write_ops(in_tmp / "ops.py", "import no_such_thing")
    code, output = cli("run", "ops.py", "--arch=none")
    ending = output.rpartition("\n\n")[2].splitlines()
    assert (code, ending[-1].startswith("Error: ")) == (2, True)
    assert "no_such_thing" in ending[0]
    assert ending[1].split()[:3] == ["kernelgauge", "check", "ops.py"]


@pytest.mark.parametrize(("metric", "is_known"), [("device_time", True), ("speed", False)])
def test_bisect_takes_the_times_that_a_report_names(in_tmp, metric, is_known):
    _, output = cli("bisect", write_ops(in_tmp / "ops.py", OPS), "--good=a", f"--metric={metric}")
    assert ("not in a git repository" in output, "is one of" in output) == (is_known, not is_known)
