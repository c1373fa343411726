import argparse
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from checking import cli, load, write_ops

from kernelgauge.model.errors import UsageError
from kernelgauge.repro.calls.from_dumps import call_of_dump
from kernelgauge.repro.dumps import read_dump

OPS = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, dim):
        ctx.save_for_backward(x, weight)
        return x * weight + eps + (x > 1000) * x

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight * (1 + (x < -1000) + (grad > 1000)), None, None, None

def kernel(x, weight, bias, eps, dim):
    return Scale.apply(x, weight, eps, dim)

@kg.op(kernel=kernel, reference=lambda x, weight, bias, eps, dim: x * weight + eps,
       params={"n": kg.size(1, 4), "dim": [0, 1]}, dtypes=["float32"])
def scale(make, n, dim):
    x, weight = make.tensor(2, n, grad=True), make.tensor(n)
    return {"x": x, "weight": weight, "bias": None, "eps": 0.5, "dim": dim}
"""
X, WEIGHT = torch.arange(12.0).view(2, 6) - 3, torch.arange(1.0, 7.0)
INPUTS = {"x": X, "weight": WEIGHT, "bias": None, "eps": 0.5, "dim": 1}
TENSORS = {"x": X, "weight": WEIGHT}


@pytest.fixture
def op(in_tmp):
    return load(write_ops(in_tmp / "dumped_ops.py", OPS))


def call_in(path, op, **settings):
    return call_of_dump(op, read_dump(Path(path), torch.device("cpu")), path, settings)


def as_from_a_gpu(path):
    torch.save(INPUTS, "host.pt")
    with zipfile.ZipFile("host.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3"))


SAVED = {
    "dict": lambda path: torch.save(INPUTS, path),
    "cuda": as_from_a_gpu,
    "legacy": lambda path: torch.save(INPUTS, path, _use_new_zipfile_serialization=False),
    "tuple": lambda path: torch.save(tuple(INPUTS.values()), path),
    "args": lambda path: torch.save(((X, WEIGHT, None), {"eps": 0.5, "dim": 1}), path),
    "parameter": lambda path: torch.save(INPUTS | {"weight": torch.nn.Parameter(WEIGHT)}, path),
    "numpy": lambda path: torch.save(INPUTS | {"eps": np.float32(0.5), "dim": np.int64(1)}, path),
    "metadata": lambda path: safetensors.torch.save_file(
        TENSORS, path, {"format": "pt", "eps": "0.5", "dim": "1", "bias": "null"}
    ),
    "scalar tensors": lambda path: safetensors.torch.save_file(
        TENSORS | {"eps": torch.tensor([0.5]), "dim": torch.tensor(1)}, path
    ),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("path", ["dump.safetensors", "dump.bin"])
def test_each_way_to_save_gives_the_same_call(form, path, op):
    SAVED[form](path)
    inputs = call_in(path, op).inputs
    assert [torch.equal(inputs[name], TENSORS[name]) for name in TENSORS] == [True, True]
    assert (inputs["x"].requires_grad, inputs["weight"].requires_grad) == (True, False)
    assert repr([inputs[name] for name in ("bias", "eps", "dim")]) == "[None, 0.5, 1]"


def test_views_keep_their_strides_and_their_aliasing(op):
    base = torch.randn(6, 4)
    torch.save(INPUTS | {"x": base.T[1:3], "weight": base[:, 2]}, "views.pt")
    x, weight, *_ = call_in("views.pt", op).inputs.values()
    assert (x.stride(), weight.data_ptr()) == ((1, 4), x[1].data_ptr())


def test_a_scalar_that_varies_is_never_guessed(op):
    safetensors.torch.save_file(TENSORS, "dump.safetensors")
    with pytest.raises(UsageError, match=r"lacks dim\. A number can be given as --set dim="):
        call_in("dump.safetensors", op)
    call = call_in("dump.safetensors", op, dim="0")
    assert call.inputs["dim"] == 0
    assert "eps is not in the file, so it is the builder's 0.5" in call.context


class LeavesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


def cut_short(save, length):
    def write(path):
        save(path)
        Path(path).write_bytes(Path(path).read_bytes()[:length])

    return write


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path: torch.save({"x": LeavesAFile()}, path), "holds a pickled io.open"),
        (lambda path: torch.save(argparse.Namespace(), path), "pickled argparse.Namespace"),
        (lambda path: Path(path).write_bytes(pickle.dumps(LeavesAFile())), "is a pickle that"),
        (cut_short(SAVED["dict"], -40), "truncated"),
        (cut_short(SAVED["legacy"], -4), "truncated"),
        (cut_short(SAVED["metadata"], -4), "truncated"),
        (cut_short(SAVED["metadata"], 30), "truncated"),
        (lambda path: Path(path).write_text("x,y\n1,2\n"), "nor what torch.save or safetensors"),
        (lambda path: torch.save({"x": X.to("meta")}, path), "no values for x"),
        (lambda path: torch.save(3, path), "save a dict of x, weight"),
        (lambda path: torch.save([X] * 6, path), "holds 6 arguments"),
        (
            lambda path: torch.save({"x": X, "weights": X, "bias": 0, "eps": 0, "dim": 0}, path),
            "lacks weight and has weights, which the op does not take. Perhaps",
        ),
    ],
)
def test_a_wrong_file_gets_its_cause_and_runs_no_code(save, cause, op):
    save("dump.pt")
    code, output = cli("repro", "dump.pt", "--target", "dumped_ops.py::scale")
    assert (code, cause in output) == (2, True), output
    assert not Path("ran").exists()


def test_a_dump_needs_a_target_unless_it_is_only_shown(op):
    torch.save(INPUTS, "dump.pt")
    code, output = cli("repro", "dump.pt")
    assert (code, "--target FILE::op" in output) == (2, True)
    assert "x float32[2, 6]" in cli("repro", "dump.pt", "--show")[1]


@pytest.mark.parametrize(
    ("changes", "exit_code", "words"),
    [
        ({}, 0, "The gradients of x were judged too"),
        ({"x": X * 200}, 1, "mismatch: result"),
        ({"x": X - 2000}, 1, "gradient: x.grad"),
        ({"grad_output": X + 2000}, 1, "gradient: x.grad"),
        ({"grad_output": X[0] + 2000}, 3, "grad_output does not fit"),
    ],
)
def test_results_and_gradients_are_judged_beyond_the_ranges(changes, exit_code, words, op):
    torch.save(INPUTS | changes, "dump.pt")
    code, output = cli("repro", "dump.pt", "--target", "dumped_ops.py")
    assert (code, words in output) == (exit_code, True), output
    assert len(list(Path(".kernelgauge/private").glob("*.kgb"))) == (exit_code == 1)


@pytest.mark.parametrize(
    ("shape", "last", "exit_code", "words"),
    [
        ((64, 64), 2000, 1, "the slice [48:64]"),
        ((2, 32, 64), 2000, 1, "the slice [:, 16:32]"),
        ((4, 1024), 0, 3, "in the 4 slices"),
    ],
)
def test_slices_of_a_large_dump_can_fail_but_not_pass(shape, last, exit_code, words, op):
    x = torch.ones(shape)
    x.view(-1)[-1] = last
    torch.save(INPUTS | {"x": x, "weight": torch.ones(shape[-1])}, "dump.pt")
    code, output = cli("repro", "dump.pt", "--target", "dumped_ops.py", "--memory-cap", 0.00025)
    assert (code, words in output) == (exit_code, True), output
