import pytest
import torch
from checking import kinds, search
from projects import elementwise, kernelgauge, write

import kernelgauge as kg
from kernelgauge.runner.kernelbench.problem import ProblemFile
from kernelgauge.runner.kernelbench.scaling import Scaling

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]


def problem(
    forward, init="pass", sizes="batch_size = 4096\ndim = 16 * 1024", inputs="batch_size, dim"
):
    return f"""
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, dim):
        super().__init__()
        {init}

    def forward(self, x):
        return {forward}

{sizes}

def get_inputs():
    return [torch.rand({inputs})]

def get_init_inputs():
    return [dim]
"""


def solution(formula, forward="apply(x)", init="pass"):
    return f"""{elementwise("apply", formula)}
from torch import nn

class ModelNew(nn.Module):
    def __init__(self, dim):
        super().__init__()
        {init}

    def forward(self, x):
        return {forward}
"""


RELU, NORM = problem("torch.relu(x)"), "self.a, self.b = nn.Linear(dim, 5), nn.LayerNorm(5)"
IN_ANOTHER_ORDER = (
    "self.norm, self.extra = nn.LayerNorm(5), torch.rand(1).item(); self.lin = nn.Linear(dim, 5)"
)


@pytest.mark.parametrize(
    ("model", "new", "found"),
    [
        (RELU, solution("tl.maximum(x, 0)"), []),
        (RELU, solution("x"), ["mismatch"]),
        (RELU, solution("x", "torch.relu(x)"), ["fallback"]),
        (problem("torch.log(x)"), solution("tl.log(tl.abs(x))"), []),
        (problem("x.triu()", inputs="dim, dim).triu("), solution("x"), []),
        (
            problem("self.b(self.a(x))", NORM),
            solution("x", "self.norm(self.lin(apply(x)))", IN_ANOTHER_ORDER),
            [],
        ),
        (
            problem("self.b(self.a(x))", NORM),
            solution("x", "nn.functional.layer_norm(self.a(apply(x)), [5])", NORM),
            ["mismatch"],
        ),
    ],
    ids=["right", "identity", "no kernel", "domain", "structure", "weights", "weights ignored"],
)
def test_verdicts(in_tmp, model, new, found):
    write(in_tmp, {"problem.py": model, "solution.py": new})
    result = search(kg.kernelbench("problem.py", "solution.py"), examples=12, probes=False)
    assert (kinds(result), result.error, result.unchecked) == (found, None, [])


def test_sizes_come_down_as_far_as_the_model_allows(in_tmp):
    init = "self.conv, self.norm = nn.Conv2d(channels, dim, 11), nn.GroupNorm(8, dim)"
    sizes = "batch, channels, dim, factor = 128, 3, 64, 100\nheight = width = 512"
    write(
        in_tmp,
        {
            "p.py": problem(
                "self.norm(self.conv(x)) * factor", init, sizes, "batch, channels, height, width"
            )
        },
    )
    scaling = Scaling(ProblemFile(in_tmp / "p.py"))
    ranges = scaling.ranges()
    assert scaling.own == {"batch": 128, "dim": 64, "height": 512}
    assert (ranges["dim"].multiple_of, ranges["height"].low, ranges["batch"].low) == (8, 11, 1)
    assert torch.Size(one.high for one in ranges.values()).numel() * ranges["height"].high < 1 << 21


def test_the_command_keeps_the_problems_sizes_for_the_dry_run_and_repro_replays(in_tmp):
    huge = problem("torch.relu(x)", sizes="batch_size = 65536\ndim = 65536")
    write(in_tmp, {"problem.py": huge, "a.py": solution("tl.maximum(x, 0)"), "b.py": solution("x")})
    code, output = kernelgauge(
        in_tmp, "check", "--kernelbench", "problem.py", "a.py", "--examples=5"
    )
    assert (code, "overflow" in output, "batch_size=65536" in output) == (1, True, True), output
    kernelgauge(in_tmp, "check", "--kernelbench", "problem.py", "b.py")
    code, output = kernelgauge(in_tmp, "repro", *in_tmp.glob(".kernelgauge/bundles/b-*.kgb"))
    assert (code, "It still fails" in output) == (1, True), output
    code, output = kernelgauge(in_tmp, "check", "--kernelbench", "a.py", "problem.py")
    assert (code, "is no KernelBench problem" in output) == (2, True)
