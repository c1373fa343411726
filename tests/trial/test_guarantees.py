"""What a check says of guarantees, declared or not, and of an op's cards."""

import json

import pytest
import torch
from checking import cli, declare, kinds, search, write_ops
from host_kernels import add_one

import kernelgauge as kg
from kernelgauge.model.errors import DeclarationError

pytestmark = pytest.mark.usefixtures("in_tmp")


def reads_on_host(x):
    return x + 1 + 0 * x.sum().item()


def test_an_undeclared_guarantee_is_listed_and_no_finding(in_tmp):
    write_ops(
        in_tmp / "ops.py",
        """
        @kg.op(kernel=lambda x: x + len(x.tolist()), reference=lambda x: x + len(x),
               params={"n": kg.size(1, 9)}, guarantees=["deterministic"])
        def shift(make, n):
            return {"x": make.tensor(n)}
        """,
    )
    code, output = cli("check", "ops.py", "--examples", 5, "--json", "out.json")
    assert code == 0
    assert "guarantee  verified: deterministic\n  guarantee  cuda_graph does not hold: a" in output
    [op] = json.loads((in_tmp / "out.json").read_text())["ops"]
    assert op["guarantees"]["cuda_graph"] == {"declared": False, "holds": False}
    assert op["guarantees"]["deterministic"] == {"declared": True, "holds": True}


def test_a_breach_can_be_known_and_that_can_go_stale():
    options = {"guarantees": ["cuda_graph"], "known": [kg.known("it syncs", kind="guarantee")]}
    options |= {"dtypes": ["float32"], "params": {"n": kg.size(1, 9)}}
    assert search(declare(reads_on_host, lambda x: x + 1, **options)).status == "known"
    assert kinds(search(declare(lambda x: x + 1, lambda x: x + 1, **options))) == ["stale_known"]


def test_a_guarantee_that_no_case_can_test_is_unchecked():
    result = search(declare(lambda x: -x, lambda x: -x, guarantees=["aliased_inputs"]))
    assert result.unchecked == ["no case could put the guarantee aliased_inputs to the test"]


def test_a_plain_fault_is_not_blamed_on_a_guarantee():
    op = declare(lambda x: x + 2, lambda x: x + 1, guarantees=["cuda_graph"])
    assert kinds(search(op)) == ["mismatch"]


def test_one_assertion_tests_its_guarantees():
    with pytest.raises(AssertionError, match="cuda_graph does not hold"):
        kg.assert_matches(
            reads_on_host, lambda x: x + 1, {"x": torch.ones(3)}, guarantees=["cuda_graph"]
        )
    kg.assert_matches(add_one, lambda x: x + 1, {"x": torch.ones(3)}, guarantees=["cuda_graph"])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"guarantees": ["fast"]}, "`guarantees` may hold deterministic, cuda_graph"),
        ({"guarantees": ["batch_invariant"]}, r"and kg.batch_invariant\(...\)"),
        ({"gpus": ["v100"]}, "`gpus` may hold a100, h100"),
        ({"gpus": []}, "`gpus` may hold"),
    ],
)
def test_a_wrong_declaration_is_refused(options, said):
    with pytest.raises(DeclarationError, match=said):
        declare(add_one, add_one, **options)


def test_batch_invariance_needs_real_inputs():
    op = declare(lambda x: -x, lambda x: -x, guarantees=[kg.batch_invariant("y")])
    assert "names `y`, but the inputs are x" in search(op).error


def test_upstream_gradients_can_be_declared_contiguous():
    class Negated(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: -x)

        @staticmethod
        def backward(ctx, upstream):
            assert upstream.is_contiguous()
            return -upstream

    def check(**options):
        builder = lambda make, n: {"x": make.tensor(n, grad=True)}  # noqa: E731
        return search(declare(lambda x: Negated.apply(x), lambda x: -x, builder, **options)).status

    assert (check(), check(contiguous_upstream=True)) == ("failed", "passed")


def test_an_op_is_imported_and_checked_for_each_of_its_cards(in_tmp):
    write_ops(
        in_tmp / "ops.py",
        """
        AT_IMPORT = torch.cuda.get_device_capability()

        def kernel(x):
            assert torch.cuda.get_device_capability() == AT_IMPORT
            return x + {(10, 0): 1, (8, 9): 2}[AT_IMPORT]

        @kg.op(kernel=kernel, reference=lambda x: x + 1, dtypes=["float32"], gpus=["b200", "l40s"])
        def shift(make):
            return {"x": make.tensor(4)}
        """,
    )
    assert cli("check", "ops.py", "--examples", 3, "--json", "out.json")[0] == 1
    [op] = json.loads((in_tmp / "out.json").read_text())["ops"]
    statuses = {name: part["status"] for name, part in op["dtypes"].items()}
    assert statuses == {"float32": "passed", "float32 on l40s": "failed"}
    assert cli("check", "ops.py", "--examples", 3, "--gpu", "b200")[0] == 0
    assert "it is for b200 or l40s only" in cli("check", "ops.py", "--gpu", "a100")[1]


def test_a_default_device_that_is_set_at_import_holds_in_the_kernel(in_tmp):
    write_ops(
        in_tmp / "ops.py",
        """
        torch.set_default_device("cuda")

        @kg.op(kernel=lambda x: x + torch.ones(1).is_cuda, reference=lambda x: x + 1,
               dtypes=["float32"])
        def shift(make):
            return {"x": make.tensor(4)}
        """,
    )
    assert cli("check", "ops.py", "--examples", 3)[0] == 0


def test_a_second_derivative_that_torch_knows_to_be_zero():
    builder = lambda make, n: {"x": make.tensor(n, grad=True)}  # noqa: E731
    op = declare(
        lambda x: x.abs().sum(), lambda x: x.abs().sum(), builder, guarantees=["double_backward"]
    )
    assert search(op, examples=3).status == "passed"
