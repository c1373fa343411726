"""How tensors get into an extension and out again."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, kinds, search
from cuda_inputs import line_with, load_extension

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind


@pytest.fixture(scope="module")
def extension():
    return load_extension()


@pytest.fixture
def x(extension):
    with bridge.session("cpu", emulation=bridge.Emulation(host_apart=True)):
        yield torch.arange(1.0, 7.0, device="cuda")


def is_really_on_the_cpu(tensor):
    return torch._C.TensorBase.is_cpu.__get__(tensor)


def test_tensors_say_where_they_would_be(extension, x):
    gpu, cpu = "cuda:0", "cpu"
    assert extension.describe_devices(x) == [gpu, cpu, gpu, gpu, cpu, gpu, gpu]
    with pytest.raises(RuntimeError, match="x must be a CUDA tensor"):
        extension.scale(x.cpu(), 2)


def test_no_label_outlasts_a_call_even_if_it_raises(extension, x):
    result = extension.scale(x, 2)
    with pytest.raises(TypeError):
        extension.scale(x, "two")
    assert is_really_on_the_cpu(x) and is_really_on_the_cpu(result)
    assert result.is_cuda and result.tolist() == (2 * x).tolist()


@pytest.mark.parametrize("name", ["scale", "composite_scale"])
def test_operators_of_torch_ops(name, x):
    assert getattr(torch.ops.front_end, name)(x, 2.0).tolist() == (2 * x).tolist()


def test_an_operators_cpu_kernel_can_be_the_reference(extension):
    def reference(x):
        return torch.ops.front_end.scale(x.cpu(), 2.0).cuda()

    assert kinds(search(declare(lambda x: extension.scale(x, -2), reference), examples=4)) == []
    op = declare(lambda x: extension.scale(x, 2), reference)
    assert kinds(search(op, examples=4)) == ["mismatch"]


def test_classes_keep_their_tensors_on_the_gpu(extension, x):
    for layer in (extension.Layer(x + 1), torch.classes.front_end.Layer(x + 1)):
        assert layer.forward(x).tolist() == (3 * x + 2).tolist()


@pytest.mark.long
def test_autograd_functions_of_cpp(extension, x):
    x.requires_grad_()
    for square in (extension.square, torch.ops.front_end.square):
        [gradient] = torch.autograd.grad(square(x), x, x.detach())
        assert gradient.tolist() == (6 * x * x).tolist() and is_really_on_the_cpu(gradient)
    unlucky = torch.ones(13, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="thirteen"):
        torch.ops.front_end.square(unlucky).sum().backward()
    assert is_really_on_the_cpu(unlucky) and unlucky.sum() == 13


@pytest.mark.parametrize("with_table", [False, True])
def test_pointers_in_structs_and_tables_keep_their_bounds(extension, x, with_table):
    other = x.clone()
    extension.scale_all([x, other], with_table, 0)
    assert x.tolist() == other.tolist() == [2, 4, 6, 8, 10, 12]
    with pytest.raises(KernelFault) as caught:
        extension.scale_all([x, other], with_table, 1)
    assert caught.value.kind is Kind.OUT_OF_BOUNDS
    assert caught.value.source == line_with("[at] *= 2", "runtime.cu")


def test_a_pointer_into_a_view_is_held_to_that_view(extension, x):
    out = torch.zeros(6, device="cuda")
    extension.scale_into(x[:4], out, 3, 1)
    assert out.tolist() == [4, 6, 8, 0, 0, 0]
    with pytest.raises(KernelFault) as caught:  # It would exit, had it been told of an error.
        extension.scale_into(x[:4], out, 4, 1)
    assert (caught.value.kind, caught.value.argument) == (Kind.OUT_OF_BOUNDS, "x")


def test_a_kernel_cannot_reach_a_cpu_tensor(extension, x):
    out = torch.zeros(6, device="cuda")
    extension.scale_into(x.cpu(), out, 0, 0)
    extension.scale_into(x.cpu().pin_memory(), out, 6, 0)
    with pytest.raises(KernelFault, match="argument 1, which is a CPU tensor") as caught:
        extension.scale_into(x.cpu(), out, 6, 0)
    assert caught.value.kind is Kind.DEVICE
    assert caught.value.source == line_with("x[at] * factor", "runtime.cu")


@pytest.mark.parametrize(("how", "found"), [("item", []), ("pointer", ["device"])])
def test_host_code_cannot_read_a_gpus_tensor(extension, how, found):
    def kernel(x):
        return extension.times_first(x, how)

    op = declare(kernel, lambda x: x * x[0], params={"n": kg.size(1, 9)})
    result = search(op, examples=6)
    assert (kinds(result), result.unchecked) == (found, [])


def test_the_extensions_empty_is_unwritten(extension, x):
    with bridge.session("cpu"):
        out = extension.scale(x[:0], 2).new_empty(6)
        extension.scale_into(x, out, 5, 0)
        assert bridge.unwritten(out).tolist() == [False] * 5 + [True]


def test_in_a_dry_run_it_is_given_meta_tensors(extension):
    with bridge.dry_run() as dry:
        result = extension.scale(torch.empty(1 << 15, 1 << 15, device="cuda").t(), 2)
    [launch] = dry.launches
    assert result.is_meta and launch.name == "scale_kernel"
    assert [(arg.name, arg.buffer.nbytes) for arg in launch.args[:2]] == [
        ("x", 4 << 30),
        ("out", 4 << 30),
    ]


@triton.jit
def _add_one(x_ptr, n):
    at = tl.arange(0, 64)
    tl.store(x_ptr + at, tl.load(x_ptr + at, at < n) + 1, at < n)


@pytest.mark.parametrize(("factor", "found"), [(0.3, []), (0.30001, ["mismatch"])])
def test_one_exact_run_goes_through_cuda_triton_and_torch(extension, factor, found):
    def kernel(x):
        out = torch.ops.front_end.scale(x.sin(), factor)
        _add_one[(1,)](out, len(out))
        copy = torch.empty_like(out)
        extension.copy_bytes(copy, out, out.nbytes)
        return extension.scale(copy, 3)

    result = search(declare(kernel, lambda x: 3 * (0.3 * x.sin() + 1)), examples=8)
    assert (kinds(result), result.unchecked, result.mode) == (found, [], "emulated")
    assert found or result.searched.outputs["result"].exact


def test_a_fault_that_the_wrapper_swallows_is_still_found(extension):
    def kernel(x):
        with contextlib.suppress(Exception):
            extension.launch_with([0, 1, 1], [32, 1, 1], 0, 0)
        return 2 * x

    assert kinds(search(declare(kernel, lambda x: 2 * x), examples=2)) == ["grid_limit"]


def test_what_is_not_modelled_is_unchecked_by_name(extension, x):
    with pytest.raises(Unsupported, match="call_unknown calls cudaGraphCreate"):
        extension.call_unknown()
    with kg.emulate("mi300x"), pytest.raises(Unsupported, match="not emulated for an AMD"):
        extension.scale(x, 2)
