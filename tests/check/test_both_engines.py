"""With a GPU, `check` searches there and in the emulator, and gives one verdict."""

import json
from pathlib import Path

import pytest
from checking import cli
from locations import INPUTS

from kernelgauge.check.scheduler import CheckRun
from kernelgauge.check.settings import CheckSettings
from kernelgauge.workers import modules, pool, targets
from kernelgauge.workers.catalog import OpSummary
from kernelgauge.workers.devices import arch_of

pytestmark = pytest.mark.gpu
OPS = INPUTS / "two_engines.py"


def check(*names, options=()):
    targets = [f"{OPS}::{name}" for name in names]
    code, output = cli("check", *targets, "--examples=4", "-j1", "--json=out.json", *options)
    return code, output, json.loads(Path("out.json").read_text())["ops"]


def found(op):
    return [(each["kind"], each["engine"], each["disagreement"]) for each in op["findings"]]


@pytest.mark.parametrize(
    ("name", "finding", "said"),
    [
        ("slightly_wrong_and_needs_a_driver", ("mismatch", "emulated", False), "need not show"),
        ("harmless_overread", ("out_of_bounds", "emulated", False), "need not show such a fault"),
        ("wrong", ("mismatch", "emulated", False), "the GPU shows it too"),
        ("wrong_in_the_emulator", ("mismatch", "emulated", True), "the two disagree"),
        ("wrong_on_the_gpu", ("mismatch", "hardware", True), "the two disagree"),
        ("raises_on_the_gpu", ("exception", "hardware", True), "the two disagree"),
        ("no_reference_wrong_gradient", ("gradient", "emulated", False), "derivative"),
        ("cached_table", ("guarantee", "emulated", False), "any_device does not hold"),
        ("native_and_overreads", ("out_of_bounds", "hardware", False), "past its end"),
        ("needs_a_driver_and_overreads", ("out_of_bounds", "hardware", False), "past its end"),
    ],
)
def test_a_fault_that_either_engine_shows_fails_the_op(name, finding, said, in_tmp):
    code, output, [op] = check(name)
    assert (code, found(op)) == (1, [finding]), output
    assert said in output


def test_a_pass_counts_the_cases_of_both_and_the_further_gpus(in_tmp):
    code, output, [op] = check("right")
    assert (code, op["mode"], op["emulated_cases"]) == (0, "hardware", 4), output
    assert "4 cases on the GPU and 12 emulated" in output
    assert op["dtypes"]["float32"]["outputs"]["result"]["exact"] == 4
    assert not op["notes"]


@pytest.mark.parametrize(
    ("name", "status"),
    [("no_reference", "passed"), ("known_overread", "known"), ("any_device", "passed")],
)
def test_the_emulator_meets_what_the_gpu_cannot(name, status, in_tmp):
    code, output, [op] = check(name)
    assert (code, op["status"]) == (0, status), output


def test_bench_times_what_only_the_emulator_can_vouch_for(in_tmp):
    options = ("--arch=none", "--processes=1", "--out=run.json")
    code, output = cli("bench", f"{OPS}::no_reference", *options)
    clocks = {timing["clock"] for timing in json.loads(Path("run.json").read_text())["timings"]}
    assert (code, "device" in clocks) == (0, True), output


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("native", "neither Triton's nor torch's"),
        ("native_in_one_case", "neither Triton's nor torch's"),
        ("reference_for_a_gpu", "with no GPU, the reference raised"),
    ],
)
def test_the_gpu_alone_judges_what_cannot_be_emulated(name, reason, in_tmp):
    code, output, [op] = check(name)
    assert (code, op["emulated_cases"], op["warnings"]) == (0, 0, []), output
    assert reason in output


def test_under_a_debugger_the_emulator_still_sees_no_gpu(in_tmp):
    [ref] = targets.discover([f"{OPS}::harmless_overread"])
    settings = CheckSettings(device="cuda", examples=2, arch=arch_of("cuda"))
    run = CheckRun([OpSummary.of(ref, modules.load(ref))], settings)
    run.run(start=pool.Start.HERE)
    assert [failure.finding.kind for failure in run.results[0].failures] == ["out_of_bounds"]


def test_the_gpu_overrules_what_it_could_not_have_hidden(in_tmp):
    code, output, [op] = check("needs_a_driver")
    assert (code, op["findings"]) == (0, []), output
    assert "the emulator and the GPU disagree" in op["warnings"][0]["message"]


def test_an_op_is_checked_wherever_it_says_that_it_runs(in_tmp):
    code, output, ops = check("for_the_cpu", "for_the_gpu")
    assert (code, [op["mode"] for op in ops]) == (0, ["native", "hardware"]), output


def test_device_cpu_imports_as_on_a_laptop(in_tmp):
    Path("ops.py").write_text(
        "import torch\nimport kernelgauge as kg\n"
        "TWO = torch.full((1,), 2.0, device='cuda')\n"
        "assert 'A100' in torch.cuda.get_device_name()\n"
        "kg.op(kernel=lambda x: x * TWO, reference=lambda x: x * 2, dtypes=['float32'])("
        "lambda make: {'x': make.tensor(9)})\n"
    )
    code, output = cli("check", "ops.py", "--device=cpu", "--gpu=a100", "--examples=2")
    assert code == 0, output


def test_a_bundle_replays_on_the_engine_that_found_it(in_tmp):
    _, _, ops = check("harmless_overread", "wrong_on_the_gpu")
    emulators, gpus = (op["findings"][0]["bundle"] for op in ops)

    code, output = cli("repro", emulators)
    assert (code, "It still fails on this CPU" in output) == (1, True), output
    code, output = cli("repro", emulators, "--device=cuda", f"--target={OPS}::right")
    assert (code, output.count("It passes now")) == (0, 2), output
    code, output = cli("repro", gpus)
    assert (code, "It still fails on the GPU" in output) == (1, True), output
    code, output = cli("repro", gpus, "--device=cpu")
    assert (code, "the emulator may never show it" in output) == (3, True), output
