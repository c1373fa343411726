"""`capture`, the pytest plugin and `kg_benchmark` on a card, whether a stand-in or a real one."""

import json
import sys

import pytest
from projects import elementwise, kernelgauge, write

pytestmark = pytest.mark.gpu

LIBRARY = elementwise("double", "x * 2") + "\n\ndef reference(x):\n    return x * 2\n"
SCRIPT = """
import torch
from library import double

x = torch.randn(100, device="cuda")
assert x.device.index == 0 and torch.cuda.is_initialized()
double(x[:7])
double(x)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):  # A recorder that read the values here would fail the capture.
    y = double(x)
graph.replay()
assert torch.equal(y, x * 2)
"""
DECLARATIONS = """
import kernelgauge as kg
from library import double, reference

SPEC = dict(reference=reference, params={"n": kg.size(1, 9)}, dtypes=["float32"], devices=["cuda"])

@kg.op(kernel=double, **SPEC)
def good(make, n):
    return {"x": make.tensor(n)}

kg.op(name="bad", kernel=lambda x: double(x) + 1, **SPEC)(good.builder)
"""
BENCHMARK = """
import torch
from library import double

def test_double(kg_benchmark):
    x = torch.ones(100, device="cuda")
    assert kg_benchmark(lambda x: x.copy_(double(x)), x).tolist() == [2] * 100
"""


def test_capture_records_calls_on_the_card_and_tries_the_op_there(tmp_path):
    write(tmp_path, {"library.py": LIBRARY, "train.py": SCRIPT})
    options = ["--kernel", "library:double", "--reference", "library:reference", "--out", "ops.py"]
    code, output = kernelgauge(tmp_path, "capture", *options, "--", sys.executable, "train.py")
    assert code == 0, output
    assert "PASSED double" in output and "on the GPU" in output, output


def test_the_plugin_checks_declarations_on_the_card(pytester):
    pytester.makepyfile(library=LIBRARY, ops=DECLARATIONS)
    result = pytester.runpytest_subprocess("--kg-device=cuda", "--kg-examples=2", "ops.py")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*mismatch*", "*kernelgauge repro *.kgb"])


def test_kg_benchmark_uses_the_clock_of_the_device(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It turns benchmarks off.
    pytester.makepyfile(library=LIBRARY, test_speed=BENCHMARK)
    result = pytester.runpytest_subprocess("--benchmark-only", "--benchmark-json=out.json")
    result.assert_outcomes(passed=1)
    [benchmark] = json.loads((pytester.path / "out.json").read_text())["benchmarks"]
    assert benchmark["extra_info"]["kernelgauge"]["clock"] == "device"
    assert benchmark["stats"]["min"] > 0
