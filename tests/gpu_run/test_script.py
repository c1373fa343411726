"""benchmarks/gpu_run.py as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from first_run.plan import STAGES
from first_run.progress import Progress

SCRIPT = [sys.executable, str(Path(__file__).parents[2] / "benchmarks/gpu_run.py")]


def gpu_run(*arguments, **options):
    command = [*SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "arguments, reason",
    [
        (["nothing"], "no stage is named nothing"),
        (["--ops", "nothing"], "no bundled op or hardware twin is named nothing"),
        (["--limit", "nan"], "--limit must be"),
        (["--resume", "text.zip"], "text.zip is damaged"),
        (["--device", "cpu", "--out", "text.zip"], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, arguments, reason):
    (tmp_path / "text.zip").write_text("no archive")
    done = gpu_run(*arguments, cwd=tmp_path)
    assert done.returncode == 2 and reason in done.stderr and "Traceback" not in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["text.zip"]


def test_sigterm_leaves_an_archive_to_go_on_from(tmp_path):
    scratch, archive = tmp_path / "scratch", tmp_path / "gpu-run.zip"
    scratch.mkdir()
    process = subprocess.Popen(
        [*SCRIPT, "suites", "--ops", "moe", "--device", "cpu", "--out", str(tmp_path)],
        env={**os.environ, "TMPDIR": str(scratch)},
    )
    while process.poll() is None and not any(scratch.glob("gpu-run-*/pieces/1/stdout.log")):
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130
    progress = Progress.read(archive)
    assert [attempt.outcome for attempt in progress.attempts] == ["cut short"]
    assert progress.is_left("suites-moe") and not any(scratch.glob("gpu-run-*"))


@pytest.mark.gpu
@pytest.mark.stand_in
def test_from_start_to_end_with_only_the_archive_carried(tmp_path):
    first_call = ["times", "values", "twins", "first", "do_bench"]
    carried = []
    for call, stages in enumerate([first_call, []]):
        machine = tmp_path / str(call)
        machine.mkdir()
        options = ["--ops", "swiglu", "host_tensor_argument", "--jobs", 1, "--limit", 3000]
        environment = {**os.environ, "KERNELGAUGE_LOCK_DIR": str(machine)}
        done = gpu_run(*stages, *options, "--out", "out", *carried, cwd=machine, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        [archive] = (machine / "out").iterdir()
        carried = ["--resume", archive.rename(tmp_path / f"{call}.zip")]
        carried[1].chmod(0o444)
        shutil.rmtree(machine)

    progress = Progress.read(carried[1])
    assert progress.continues(Progress.read(tmp_path / "0.zip"))
    pieces = [attempt.piece for attempt in progress.attempts]
    assert len(pieces) == len(set(pieces))
    assert {piece.partition("-")[0] for piece in pieces} == set(STAGES)
    assert all(name.startswith("no-measurement/") for name in progress.files)
    summary = zipfile.ZipFile(carried[1]).read("summary.md").decode()
    assert "NO MEASUREMENT" in summary and "Stand-in" in summary and "µs" not in summary

    def result_of(piece):
        folder = progress.attempts[pieces.index(piece)].folder
        return json.loads(progress.files[f"{folder}/result.json"])

    values = result_of("values-swiglu")
    assert not values["is_measurement"]
    assert set(values["outputs"]) == {"result", "gate.grad", "up.grad"}
    assert "the card shows the fault" in result_of("twins-host_tensor_argument")["conclusion"]
    assert result_of("first-swiglu")["ops"][0]["emulated_cases"]
    assert [row["verdict"] for row in result_of("do_bench-swiglu")["rows"]] == ["ran"]
    times = result_of("times-swiglu")
    assert times["machine"]["gpu"].startswith("rehearsal")
    timed = {(timing["subject"], timing["phase"]) for timing in times["timings"]}
    assert timed >= {(name, "backward") for name in ("kernel", "torch")}
