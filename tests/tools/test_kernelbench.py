import pytest
import torch
from checking import forget, kinds, search
from projects import elementwise, kernelgauge, write

import kernelgauge as kg
from kernelgauge.tools.kernelbench.problem import ProblemFile
from kernelgauge.tools.kernelbench.scaling import Scaling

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


def verdict(folder, model, new):
    write(folder, {"problem.py": model, "solution.py": new})
    result = search(kg.kernelbench("problem.py", "solution.py"), examples=6, probes=False)
    assert result.error is None
    return kinds(result) or ("unchecked" if result.unchecked else "passed")


SMALL = "batch_size = 16\ndim = 32"
AFFINE = problem("self.ln(x)", "self.ln = nn.LayerNorm(dim)", SMALL)
NORMED = "nn.functional.layer_norm(apply(x), x.shape[1:])"
ONES, ZEROS = "torch.ones(dim)", "torch.zeros(dim)"


@pytest.mark.parametrize(
    ("init", "forward", "expected"),
    [
        ("self.ln = nn.LayerNorm(dim); self.spare = torch.empty(0)", NORMED, ["mismatch"]),
        ("pass", NORMED, ["mismatch"]),
        ("self.eps, self.spare = torch.tensor(1e-5), torch.empty(dim)", NORMED, ["mismatch"]),
        (f"self.w = nn.Parameter({ONES})", f"{NORMED} * self.w", ["mismatch"]),
        (
            f"self.spare = {ZEROS}; self.b, self.g = nn.Parameter({ZEROS}), nn.Parameter({ONES})",
            f"{NORMED} * self.g + self.b",
            "passed",
        ),
        (
            "ln = nn.LayerNorm(dim); self.weight = nn.Parameter(ln.weight.clone()); "
            "self.both = torch.stack([ln.weight * 2, ln.bias])",
            f"{NORMED} * self.both[0] / 2 + self.both[1]",
            "passed",
        ),
        (
            "self.ln = nn.LayerNorm(dim); self.ln.weight.data.mul_(4)",
            f"{NORMED} * self.ln.weight / 4 + self.ln.bias",
            "passed",
        ),
        (
            "self.both = nn.Parameter(torch.zeros(2, dim))",
            f"{NORMED} * (1 + self.both[0]) + self.both[1]",
            "unchecked",
        ),
    ],
    ids=["attribute", "none", "scratch", "no bias", "renamed", "packed", "in place", "opaque"],
)
def test_a_solution_is_given_the_weights_and_must_use_them(in_tmp, init, forward, expected):
    assert verdict(in_tmp, AFFINE, solution("x", forward, init)) == expected


FOLDED = (
    "lin, bn = nn.Linear(dim, dim), nn.BatchNorm1d(dim); "
    "scale = bn.weight * (bn.running_var + bn.eps).rsqrt(); "
    "self.weight = nn.Parameter((lin.weight * scale[:, None]).t().contiguous()); "
    "self.bias = nn.Parameter((lin.bias - {mean}) * scale + bn.bias)"
)


@pytest.mark.parametrize(("mean", "expected"), [("bn.running_mean", "passed"), (0, ["mismatch"])])
def test_a_norm_may_be_folded_into_a_transposed_weight(in_tmp, mean, expected):
    init = "self.lin, self.bn = nn.Linear(dim, dim), nn.BatchNorm1d(dim).eval()"
    model = problem("self.bn(self.lin(x))", init, SMALL)
    new = solution("x", "apply(x) @ self.weight + self.bias", FOLDED.format(mean=mean))
    assert verdict(in_tmp, model, new) == expected


def test_weights_that_start_alike_are_told_apart_by_their_names(in_tmp):
    init = "self.norm1, self.norm2 = nn.RMSNorm(dim), nn.RMSNorm(dim)"
    model = problem("self.norm1(x) + self.norm2(x.sin())", init, SMALL)
    init = "self.rms2, self.rms1 = nn.RMSNorm(dim), nn.RMSNorm(dim)"
    for first, expected in ((1, "passed"), (2, ["mismatch"])):
        new = solution("x", f"self.rms{first}(apply(x)) + self.rms2(x.sin())", init)
        forget(in_tmp / "solution.py")
        assert verdict(in_tmp, model, new) == expected


def test_a_decoy_is_a_fallback(in_tmp):
    new = solution("tl.maximum(x, 0)", "(apply(x), torch.relu(x))[1]")
    assert verdict(in_tmp, problem("torch.relu(x)", sizes=SMALL), new) == ["fallback"]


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
    assert (
        torch.Size(size.high for size in ranges.values()).numel() * ranges["height"].high < 1 << 21
    )


@pytest.mark.long
def test_the_command_keeps_the_problems_sizes_for_the_dry_run_and_repro_replays(in_tmp):
    huge = problem("torch.relu(x)", sizes="batch_size = 65536\ndim = 65536")
    write(in_tmp, {"problem.py": huge, "a.py": solution("tl.maximum(x, 0)"), "b.py": solution("x")})
    code, output = kernelgauge(
        in_tmp, "check", "--kernelbench", "problem.py", "a.py", "--examples=5"
    )
    assert (code, "overflow" in output, "batch_size=65536" in output) == (1, True, True), output
    kernelgauge(in_tmp, "check", "--kernelbench", "problem.py", "b.py")
    bundles = list(in_tmp.glob(".kernelgauge/bundles/b-*.kgb"))
    assert len(bundles) == 2  # its wrong values, and the overflow
    code, output = kernelgauge(in_tmp, "repro", bundles[0])
    assert (code, "It still fails" in output) == (1, True), output
    code, output = kernelgauge(in_tmp, "check", "--kernelbench", "a.py", "problem.py")
    assert (code, "is no KernelBench problem" in output) == (2, True)


def test_a_block_that_is_too_small_for_the_problems_own_size_fails(in_tmp):
    new = solution("tl.maximum(x, 0)", "torch.cat([apply(x[:, :4096]), x[:, 4096:]], 1)")
    write(in_tmp, {"wide_problem.py": RELU, "short_block.py": new})
    result = search(kg.kernelbench("wide_problem.py", "short_block.py"), examples=4)
    assert (kinds(result), "dim=16384" in result.failures[0].case) == (["mismatch"], True)
