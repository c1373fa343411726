import json
import shlex
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from checking import cli, forget, load, search, write_ops
from locations import INPUTS

import kernelgauge as kg
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.calls.judging import judge_call
from kernelgauge.repro.calls.real_call import call_of_launch, call_of_op, call_of_pair
from kernelgauge.repro.calls.saving import save_failure
from kernelgauge.workers.modules import import_file

pytestmark = pytest.mark.usefixtures("in_tmp")

LIBRARY = """
import dataclasses, functools, threading, types
import triton, triton.language as tl

ERROR = 0.5

def scaled(x, factor):
    return x * (factor + ERROR)

def plain(values, by):
    return values * by

def closing_on(factor):
    def kernel(x):
        return scaled(x, factor)
    return kernel, lambda x: plain(x, factor)

def with_inner_kernel():
    @triton.jit
    def shift(x, y):
        tl.store(y + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + ERROR_IN_KERNEL)
    def kernel(x):
        shift[(1,)](x, y := torch.empty_like(x))
        return y
    return kernel, lambda x: x.clone()

class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2
    @staticmethod
    def backward(ctx, grad):
        return grad * 2 + ERROR * (grad > 100) * grad

@dataclasses.dataclass(frozen=True)
class Config:
    shift: float
    tags: frozenset

class Shifted(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.config, self.lock = Config(1.0, frozenset("ab")), threading.Lock()
    def forward(self, x):
        return super().forward(x) + self.config.shift

def patched_forward(self, x):
    return Shifted.forward(self, x) + ERROR

@triton.jit
def fill(out, n, DTYPE: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(out + at, at.to(DTYPE), mask=at < n + int(ERROR_IN_KERNEL * 2))

ERROR_IN_KERNEL = tl.constexpr(ERROR)

@kg.op(kernel=scaled, reference=lambda x, factor: x * factor, params={"n": kg.size(1, 4)},
       dtypes=["float32"], cases=[])
def scale(make, n):
    return {"x": make.tensor(n), "factor": 2.0}
"""


@pytest.fixture
def library(in_tmp):
    return import_file(write_ops(in_tmp / "real_library.py", LIBRARY))


def mend(file):
    file = Path(file)
    file.write_text(file.read_text().replace("ERROR = 0.5", "ERROR = 0.0"))
    forget(file)


def bundle_of(call):
    return save_failure(call, judge_call(call)).bundle


def fails_until_mended(library, *arguments):
    code, output = cli("repro", *arguments)
    assert (code, "It still fails" in output) == (1, True), output
    mend(library.__file__)
    code, output = cli("repro", *arguments)
    assert (code, "It passes now" in output) == (0, True), output


def test_a_pair_gets_its_positional_arguments_whatever_their_names(library):
    call = call_of_pair(library.scaled, library.plain, (torch.randn(5), 2.0), {})
    fails_until_mended(library, bundle_of(call))


def test_a_declared_ops_call_is_not_excused_by_a_rule_that_needs_params(library):
    op = replace(load(library.__file__), known=(kg.known("odd", when=lambda n: n == 3),))
    call = call_of_op(op, (torch.randn(50),), {"factor": 3.0})
    fails_until_mended(library, bundle_of(call))


def test_the_real_upstream_gradient_is_judged_and_stored(library):
    x = torch.randn(5, requires_grad=True)
    call = call_of_pair(library.Doubling.apply, library.closing_on(2)[1], (x,), {})
    assert judge_call(call).status == "passed"
    call = replace(call, upstream={"result": torch.full((5,), 200.0)})
    assert judge_call(call.without_gradients()).status == "passed"
    assert judge_call(call).failure.finding.subject == "x.grad"
    fails_until_mended(library, bundle_of(call))


def test_modules_are_stored_with_weights_attributes_and_bound_methods(library):
    patched, twin = library.Shifted(), library.Shifted()
    twin.load_state_dict(patched.state_dict())
    patched.forward = library.patched_forward.__get__(patched)
    call = call_of_pair(patched, twin, (torch.randn(3, 4),), {})
    fails_until_mended(library, bundle_of(call))


def test_a_launch_with_no_reference_replays(library):
    arguments = (torch.zeros(5), 5), {"DTYPE": library.tl.float32, "num_warps": 1}
    call = call_of_launch(library.fill, (1,), *arguments)
    assert judge_call(call).failure.finding.kind == "out_of_bounds"
    fails_until_mended(library, bundle_of(call))


@pytest.mark.parametrize("has_a_kernel", [False, True])
def test_the_command_of_a_failed_assertion_works_when_pasted(has_a_kernel, library):
    pair = library.with_inner_kernel() if has_a_kernel else library.closing_on(3.0)
    with pytest.raises(AssertionError, match="holds your real inputs") as caught:
        kg.assert_matches(*pair, {"x": torch.randn(4)})
    command = next(line for line in str(caught.value).splitlines() if "kernelgauge repro" in line)
    fails_until_mended(library, *shlex.split(command.partition("kernelgauge repro")[2]))


@pytest.mark.parametrize(
    "form", ["pair", *(pytest.param(form, marks=pytest.mark.long) for form in ("op", "launch"))]
)
def test_a_bundle_is_kept_as_a_test_and_its_data_is_not_copied(form, library):
    file, arguments = Path(library.__file__), ((torch.randn(50), 3.0), {})
    calls = {
        "op": call_of_op(load(file), *arguments),
        "pair": call_of_pair(library.plain, lambda x, by: x, *arguments),
        "launch": call_of_launch(library.fill, (1,), (torch.zeros(5), 5, library.tl.float32), {}),
    }
    kept = Path(bundle_of(calls[form])).rename("kept.kgb")
    file.write_text(file.read_text().replace("cases=[]", "cases=['kept.kgb']"))
    forget(file)
    [failure] = search(load(file), probes=False).failures
    assert (failure.bundle, failure.worst) == (str(kept.absolute()), ())
    assert list(Path().rglob("*.kgb")) == [kept]
    mend(file)
    assert search(load(file), examples=8, probes=False).status == "passed"


def test_the_sample_of_version_2_replays_with_its_own_code():
    code, output = cli("repro", INPUTS / "formats/version-2.kgb")
    assert (code, "It still fails on this CPU" in output) == (1, True), output
    assert "x.grad" in output.partition("Importing")[0]


def test_git_ignores_the_bundle_and_nothing_else(library, in_tmp):
    subprocess.run(["git", "init", "-q"], check=True)
    call = call_of_pair(library.scaled, library.plain, (torch.randn(5), 2.0), {})
    verdict = judge_call(call)
    Path(".gitignore").write_text("__pycache__")
    for folder in (None, in_tmp):
        assert Path(save_failure(call, verdict, folder).bundle).exists()
    status = subprocess.check_output(["git", "status", "--short", "-uall"], text=True)
    assert status.split() == ["??", ".gitignore", "??", "real_library.py"]


def test_a_closure_on_a_fixture_takes_none_of_pytests_state_along(request):
    call = call_of_pair(lambda x: x + len(request.node.name), torch.neg, (torch.randn(5),), {})
    failure = save_failure(call, judge_call(call))
    assert "the bundle cannot hold <" in failure.circumstances[-1]
    assert b"_pytest.config" not in Path(failure.bundle).read_bytes()


def test_a_replay_that_lacks_a_patched_in_kernel_does_not_pass(library):
    kernel, reference = library.with_inner_kernel()
    library.scaled = lambda x, factor: kernel(x)
    bundle = bundle_of(call_of_pair(library.closing_on(1.0)[0], reference, (torch.randn(4),), {}))
    mend(library.__file__)
    code, output = cli("repro", bundle)
    assert (code, "its replay launches no kernel" in output) == (3, True), output


def test_a_batch_leaves_the_rest_of_its_data_set_behind(library):
    data = torch.randn(1000, 33)
    call = call_of_pair(library.scaled, library.plain, (data[7:9], 2.0), {})
    x = read_bundle(Path(bundle_of(call))).sample.steps[0]["x"]
    assert torch.equal(x, data[7:9])
    assert x.storage_offset() * 4 == data[7:9].storage_offset() * 4 % 256
    assert x.untyped_storage().nbytes() == (x.storage_offset() + 66) * 4
    assert not x.as_strided([x.storage_offset()], [1], 0).any()


def test_each_run_can_have_its_own_copy_of_an_argument_with_state():
    def noisy(x, generator):
        return x + torch.randint(9, x.shape, generator=generator)

    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()
    call = call_of_pair(noisy, noisy, (torch.randn(9), generator), {})
    assert judge_call(call.with_own_objects()).status == "passed"
    assert torch.equal(generator.get_state(), before)
    assert judge_call(call).status != "passed"


def test_a_kernel_that_has_no_name_is_replayed_with_a_target(library):
    nameless = eval("lambda x, factor: x")
    bundle = bundle_of(call_of_pair(nameless, library.plain, (torch.randn(5), 2.0), {}))
    code, output = cli("repro", bundle)
    assert (code, "could not name its kernel" in output, "--target" in output) == (2, True, True)
    fails_until_mended(library, bundle, "--target", "real_library.py::scale")


@pytest.mark.parametrize(
    ("module", "name"), [("os", ["getcwd"]), ("torch", ["load"]), ("torch", ["os", "getcwd"])]
)
def test_a_bundle_cannot_have_any_function_called(module, name, library):
    path = Path(bundle_of(call_of_pair(library.scaled, library.plain, (torch.ones(5), 2.0), {})))
    content = path.read_bytes()
    about = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    manifest = json.loads(about["manifest"])
    manifest["call"]["objects"][0] |= {"module": module, "named": name, "is_installed": True}
    about["manifest"] = json.dumps(manifest)
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(content), about))
    code, output = cli("repro", path)
    assert (code, "which a replay does not call" in output) == (2, True)


SCRIPT = """
import argparse, pathlib, torch
import kernelgauge as kg

parser = argparse.ArgumentParser()
parser.add_argument("factor", type=float)
args = parser.parse_args()
ERROR = 0.5
pathlib.Path("runs").open("a").write("run ")

class Layer(torch.nn.Linear):
    pass

def train():
    pathlib.Path("runs").open("a").write("train ")
    return Layer(4, 4).requires_grad_(False)

layer = train()

def scaled(x):
    return layer(x) * (args.factor + ERROR)

for step in range(2):
    kg.assert_matches(scaled, lambda x: layer(x) * args.factor, {"x": torch.randn(4)})
"""


def test_a_scripts_functions_are_replayed_without_running_the_script(in_tmp):
    Path("train.py").write_text(textwrap.dedent(SCRIPT))
    run = subprocess.run([sys.executable, "train.py", "3"], capture_output=True, text=True)
    [bundle] = Path(".kernelgauge/private").glob("*.kgb")
    assert f"kernelgauge repro {in_tmp / bundle}" in run.stderr
    assert cli("repro", bundle)[0] == 1
    mend("train.py")
    assert cli("repro", bundle)[0] == 0
    assert Path("runs").read_text() == "run train "
