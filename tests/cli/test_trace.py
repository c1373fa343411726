"""`kernelgauge trace`, as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from locations import ROOT
from projects import edit, elementwise, kernelgauge, write

SCRIPT = ROOT / "examples/real_runs/soft_clip.py"
PAIR = ["--kernel", "soft_clip:soft_clip", "--reference", "soft_clip:plain_soft_clip"]
RUN = ["--", sys.executable, "soft_clip.py"]
DECLARATION = """
import kernelgauge as kg
from soft_clip import SoftClip, plain_soft_clip

@kg.op(kernel=lambda x: SoftClip.apply(x), reference=plain_soft_clip, dtypes=["float32"], cases=[])
def clip(make):
    return {"x": make.tensor(4, 4, grad=True, low=-9, high=9, contiguous=True)}
"""


def line_with(text):
    lines = SCRIPT.read_text().splitlines()
    return f"soft_clip.py:{next(at for at, line in enumerate(lines, 1) if text in line)}"


def trace(folder, *arguments):
    if not (folder / SCRIPT.name).exists():
        shutil.copy(SCRIPT, folder)
    code, output = kernelgauge(folder, "trace", "--json", "trace.json", *arguments)
    file = folder / "trace.json"
    return code, output, json.loads(file.read_text()) if file.exists() else None


def stopped_at_step_40(folder, op, *options):
    code, output, result = trace(folder, *options, *RUN)
    assert (code, "step 39" in output, "step 40" in output) == (1, True, False), output
    [finding] = result["findings"]
    assert (result["format"], result["version"]) == ("kernelgauge-trace", 1)
    assert (finding["op"], finding["call"], finding["module"]) == (op, 81, "0 (Clipped)")
    assert finding["source"].endswith(line_with("tl.exp"))
    assert line_with("loss = model") in output
    assert "real inputs" in output
    return result, finding["bundle"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_no_reference_the_launch_and_its_line_are_named(tmp_path, device):
    result, bundle = stopped_at_step_40(tmp_path, "_soft_clip", "--device", device)
    assert (result["calls"], result["findings"][0]["kind"]) == (81, "non_finite")
    stored = json.loads((ROOT / "tests/inputs/formats/trace-v1.json").read_text())
    assert stored.keys() <= result.keys()
    assert stored["findings"][0].keys() <= result["findings"][0].keys()
    assert "*.kgb" in (tmp_path / ".kernelgauge/private/.gitignore").read_text()
    code, output = kernelgauge(tmp_path, "repro", bundle, "--device", "cpu")
    assert (code, line_with("tl.exp") in output) == (1, True), output


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_a_reference_the_judge_names_the_same_call(tmp_path, device):
    options = [*PAIR, "--calls", "1,80-", "--device", device]
    result, _ = stopped_at_step_40(tmp_path, "soft_clip", *options)
    assert result["ops"] == [{"name": "soft_clip", "calls": 81, "judged": 3}]


@pytest.mark.long
def test_a_declaration_judges_the_calls_and_keeps_the_bundle_as_a_case(tmp_path):
    write(tmp_path, {"ops.py": DECLARATION})
    _, bundle = stopped_at_step_40(tmp_path, "clip", "ops.py", "--calls", "80-")
    edit(tmp_path / "ops.py", "cases=[]", f"cases=[{bundle!r}]")
    code, output = kernelgauge(tmp_path, "check", "ops.py", "--examples", 1)
    assert (code, line_with("tl.exp") in output) == (1, True), output
    edit(tmp_path / "soft_clip.py", "2 * x / limit", "tl.minimum(2 * x / limit, 80.0)")
    assert kernelgauge(tmp_path, "repro", bundle)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "give the command after --"),
        (["--", "no-such-program"], 2, "cannot run no-such-program: No such file"),
        (["--", "sh", "-c", "exit 7"], 2, "the command failed with exit code 7: sh -c 'exit 7'"),
        (["--", "true"], 3, "the command launched no kernel"),
        ([*PAIR, "--", "true"], 3, "the command loaded no soft_clip:soft_clip"),
        ([*PAIR[:2], "--", "true"], 2, "one --reference for each --kernel"),
        (["--kernel=nowhere:f", "--reference=a:b", "--", "true"], 2, "no module named nowhere"),
        (["--calls", "9-3", "--", "true"], 2, "--calls takes numbers from 1"),
        (["--json", "soft_clip.py", "--", "true"], 2, "it would overwrite Python source"),
    ],
)
def test_a_run_that_judges_nothing_says_why(tmp_path, arguments, code, message):
    found, output, _ = trace(tmp_path, *arguments)
    assert (found, message in output) == (code, True), output


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--skip", "_soft*"], 3, "left no call to judge"),
        ([*PAIR[:3], "soft_clip:plain_clip"], 2, "did you mean plain_soft_clip?"),
        (["--kernel", "soft_clip:SoftClip", *PAIR[2:]], 2, "name soft_clip:SoftClip.apply"),
        (["--device", "cuda"], 2, "no GPU is available"),
    ],
)
def test_options_that_fit_no_call_are_reported(tmp_path, monkeypatch, options, code, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found, output, _ = trace(tmp_path, *options, *RUN)
    assert (found, message in output) == (code, True), output


@pytest.mark.long
def test_an_interrupted_run_reports_what_it_has_judged(tmp_path):
    script = "import kernelgauge as kg, time\nwith kg.emulate():\n    from double import *\n"
    script += (
        "    double(torch.ones(3, device='cuda'))\nprint('ready', flush=True)\ntime.sleep(600)"
    )
    write(tmp_path, {"double.py": elementwise("double", "2 * x"), "run.py": script})
    words = ["-m", "kernelgauge", "trace", "--json", "trace.json", "--", sys.executable, "run.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, *words], cwd=tmp_path, process_group=0, **pipes) as run:
        assert run.stdout.readline() == "ready\n"
        os.killpg(run.pid, signal.SIGINT)
        assert "Judged 1 of 1 call" in run.stdout.read()
    result = json.loads((tmp_path / "trace.json").read_text())
    assert (run.returncode, result["calls"], result["interrupted"]) == (130, 1, True)


WORKERS = """
import os, torch
from logarithm import logarithm as early

def work(rank):
    os.environ["RANK"], os.environ["WORLD_SIZE"] = str(rank), "2"
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="fork")
    for value in loader:
        early((rank + 1 - value).float().to("cuda"))

if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    ranks = [context.Process(target=work, args=(rank,)) for rank in range(2)]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
"""


@pytest.mark.long
def test_ranks_count_and_write_apart(tmp_path):
    write(tmp_path, {"logarithm.py": elementwise("logarithm", "tl.log(x)"), "run.py": WORKERS})
    code, output, result = trace(tmp_path, "--", sys.executable, "run.py")
    assert code == 1, output
    for finding in result["findings"]:  # A slow rank may be stopped before its own fault.
        assert finding["call"] == finding["rank"] + 2
        assert f"rank{finding['rank']}-" in finding["bundle"]
