"""A caller with no workers gets the emulator's view of a GPU's sample too."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, kinds, search
from locations import INPUTS
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelgauge as kg
from kernelgauge.bridge.modes import mirror
from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case
from kernelgauge.trial.calls import on_the_host
from kernelgauge.trial.platform import Platform
from kernelgauge.workers.modules import import_file

pytestmark = pytest.mark.gpu


@pytest.fixture
def ops(in_tmp):
    return import_file(INPUTS / "two_engines.py")


def inputs(dtype=torch.float32):
    return {"x": torch.linspace(-1, 2, 9, dtype=dtype, device="cuda")}


def test_an_assertion_gets_an_exact_run_with_weights_that_stay_on_the_gpu(ops):
    weight = torch.linspace(1, 2, 9, dtype=torch.bfloat16, device="cuda")

    def kernel(x, factor):
        return ops.times(x.float() * weight, factor).to(x.dtype)

    def reference(x):
        return x * weight * 3

    kg.assert_matches(partial(kernel, factor=3.0), reference, inputs(torch.bfloat16))
    with pytest.raises(AssertionError, match="in float64"):
        kg.assert_matches(partial(kernel, factor=3.006), reference, inputs(torch.bfloat16))
    assert weight.is_cuda


@pytest.mark.parametrize("name", ["harmless_overread", "native_and_overreads"])
def test_an_assertion_gets_the_checks_of_bounds(ops, name):
    kernel = {"harmless_overread": lambda x: x, "native_and_overreads": ops.native_copy}[name]
    kg.assert_matches(lambda x: ops.times(kernel(x)), lambda x: x * 2, inputs())
    with pytest.raises(AssertionError, match="past its end"):
        kg.assert_matches(lambda x: ops.times(kernel(x), overread=1), lambda x: x * 2, inputs())


def test_an_assertion_does_not_fail_for_what_the_fake_gpu_lacks(ops):
    kg.assert_matches(ops.needs_a_driver, lambda x: x * 2, inputs())
    with pytest.raises(AssertionError, match="past its end"):
        kg.assert_matches(partial(ops.needs_a_driver, overread=1), lambda x: x * 2, inputs())


def test_the_emulation_leaves_no_host_tensor_in_a_cache(ops):
    kg.assert_matches(ops.on_its_own_device, lambda x: x * 2, inputs(), guarantees=["any_device"])
    assert ops.twos(torch.device("cuda", 0)).is_cuda
    ops.twos.cache_clear()
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.device(last):
        kg.assert_matches(ops.with_cached_table, lambda x: x * 2, inputs())
    assert ops.twos(torch.device("cuda", 0)).is_cuda


@triton.jit
def softplus_kernel(x_ptr, out_ptr, n, scale, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n)
    tl.store(out_ptr + at, tl.log(1 + tl.exp(x)) * scale, at < n)


def softplus(scale):
    """`log(1 + y)` loses digits that the reference's `log1p` keeps."""

    def kernel(x):
        out = torch.empty_like(x)
        softplus_kernel[(1,)](x, out, len(x), scale, 64)
        return out

    def build(make, n):
        return {"x": make.tensor(n, low=-6, high=-4, contiguous=True)}

    return declare(kernel, torch.nn.functional.softplus, build, params={"n": kg.size(1, 64)})


ON_THE_GPU = {"device": "cuda", "is_paired": True, "examples": 4}


def test_the_emulator_says_what_rounding_to_expect(in_tmp, monkeypatch):
    assert search(softplus(1.0), **ON_THE_GPU).status == "passed"
    monkeypatch.setattr(on_the_host, "_MOST_ELEMENTS", -1)
    assert search(softplus(1.0), **ON_THE_GPU).status == "failed"


def test_a_fault_that_the_emulator_shares_gets_its_diagnosis(in_tmp):
    [failure] = search(softplus(1.01), **ON_THE_GPU).failures
    assert failure.finding.cause == "logic"
    assert "The emulator fails this case too" in failure.finding.message
    assert "softplus_kernel" in failure.finding.message


def test_a_wrong_native_kernel_is_not_emulated_for_its_diagnosis(ops):
    op = declare(lambda x: ops.times(ops.native_copy(x).contiguous(), 2.5), lambda x: x * 2)
    [failure] = search(op, **ON_THE_GPU).failures
    assert "emulator" not in failure.finding.message


@triton.jit
def through_a_table(table_ptr, n):
    at = tl.arange(0, 64)
    out_ptr = tl.load(table_ptr).to(tl.pointer_type(tl.float32))
    tl.store(out_ptr + at, 1.0, at < n)


def with_a_table(x):
    out = torch.empty_like(x)
    through_a_table[(1,)](torch.tensor([out.data_ptr()], device=x.device), len(x))
    return out


@torch.library.custom_op("two_engines::in_python", mutates_args=())
def in_python(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def in_place_natively(x):
    out = x.clone()
    with torch._C._DisableTorchDispatch():
        out.add_(1)
    return out * 2


def in_memory_of_its_own(x):
    with torch._C._DisableTorchDispatch():
        return torch.from_dlpack(x + 1)


@pytest.mark.parametrize(
    ("kernel", "is_native"),
    [
        (lambda x: torch.tensor([2.0], device=x.device) * x.cpu().to(x.device), False),
        (with_a_table, False),
        (lambda x: in_python(x), False),
        (lambda x: x[99], False),
        (in_place_natively, True),
        (in_memory_of_its_own, True),
    ],
)
def test_native_code_is_known_by_its_writes(kernel, is_native):
    op, platform = declare(kernel, lambda x: x), Platform(torch.device("cuda"))
    sample = build_sample(op, Case({"n": 9}, torch.float32), platform.device)
    writers = on_the_host.watched(op, [sample], platform)
    assert writers.met_native_code is is_native


def test_a_mirrored_launch_may_go_through_a_table_of_addresses(in_tmp):
    op = declare(lambda x: with_a_table(x.contiguous()), torch.ones_like)
    assert search(op, device="cuda", examples=3, probes=False).status == "passed"


@triton.jit
def through_a_descriptor(source, out_ptr, OVERRUN: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, 16) + OVERRUN, tl.reshape(source.load([0, 0]), [16]) * 2)


def test_a_launch_with_a_descriptor_is_mirrored_unless_it_is_too_large(in_tmp, monkeypatch):
    def kernel(x):
        out = x.new_empty(32)
        through_a_descriptor[(1,)](TensorDescriptor.from_tensor(x, [1, 16]), out[:16], 1)
        return out[1:17].reshape(1, 16)

    def build(make):
        return {"x": make.tensor(1, 16, contiguous=True)}

    op = declare(kernel, lambda x: x * 2, build, params={})
    options = {"device": "cuda", "examples": 2, "probes": False}
    assert kinds(search(op, **options)) == ["out_of_bounds"]
    monkeypatch.setattr(mirror, "_MOST_BYTES", 0)
    assert kinds(search(op, **options)) == []


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_shows_a_result_on_the_wrong_device():
    def in_place(x):
        x.mul_(2)

    options = {"guarantees": ["any_device"]}
    kg.assert_matches(in_place, in_place, inputs(), mutates=["x"], **options)
    with pytest.raises(AssertionError, match="result is on cuda:0, the current device"):
        kg.assert_matches(lambda x: (x * 2).cuda(0), lambda x: x * 2, inputs(), **options)
