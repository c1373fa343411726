"""An extension on torch's stable ABI, and its cooperative launch."""

import pytest
import torch
from checking import declare, kinds, search
from cuda_inputs import FOLDER, require_nvcc
from torch.utils import cpp_extension

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.model.errors import KernelFault

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def double_and_flip():
    require_nvcc()
    with kg.emulate():
        cpp_extension.load(
            "kernelgauge_stable_abi",
            [str(FOLDER / "stable_abi.cu")],
            extra_cuda_cflags=["-DUSE_CUDA"],
            is_python_module=False,
        )
    return torch.ops.stable_abi.double_and_flip


@pytest.mark.parametrize(
    ("waits", "is_cooperative", "found"),
    [(True, True, []), (False, True, ["race"]), (True, False, ["device_assert"])],
)
def test_blocks_wait_for_each_other(double_and_flip, waits, is_cooperative, found):
    def kernel(x):
        return double_and_flip(x, waits, is_cooperative)

    op = declare(kernel, lambda x: 2 * x.flip(0), params={"n": kg.size(1, 200)})
    result = search(op, examples=8)
    assert (kinds(result), result.unchecked) == (found, [])


def test_a_cpu_tensor_and_too_many_blocks_are_refused(double_and_flip):
    with bridge.session("cpu", emulation=bridge.Emulation(host_apart=True)):
        with pytest.raises(RuntimeError, match="x must be a CUDA tensor"):
            double_and_flip(torch.ones(4), True, True)
        with pytest.raises(KernelFault, match="it is cooperative"):
            double_and_flip(torch.ones(1 << 18, device="cuda"), True, True)
