"""Registers, spills and the other compiled costs of CUDA C++, from PTX alone."""

import pytest
from ptx import compile_cuda, kernel_of

from kernelgauge.bridge.cuda import ptxas
from kernelgauge.bridge.cuda.target import CudaTargetKernel
from kernelgauge.bridge.libdevice import KEPT_AS_CALLS
from kernelgauge.engines.ptx import PtxModule
from kernelgauge.model.gpus import GPUS

SOURCE = r"""
template <int kThreads, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks) mix(const float* x, float* out, int rounds) {
  float values[80];
#pragma unroll
  for (int at = 0; at < 80; ++at) values[at] = x[at * kThreads + threadIdx.x];
#pragma unroll 1
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int at = 0; at < 80; ++at) values[at] *= values[(at + 1) % 80];
#pragma unroll
  for (int at = 0; at < 80; ++at) out[at * kThreads + threadIdx.x] = values[at];
}
const void* instances[] = {(void*)mix<128, 1>, (void*)mix<1024, 2>};

__global__ void waves(const float4* x, float2* out) {
  __shared__ float tile[256];
  const float4 v = x[threadIdx.x];
  tile[threadIdx.x] = sinf(v.x) + __expf(v.y) + powf(v.z, v.w);
  __syncthreads();
  float2 pair;
  sincosf(tile[255 - threadIdx.x], &pair.x, &pair.y);
  out[threadIdx.x] = pair;
}

__global__ void histogram(const int* x, float* out, int n) {
  int counts[64] = {};
  for (int at = 0; at < n; ++at) ++counts[x[at]];
  out[0] = counts[n] * 0.1;
}
"""


def target(name, threads=128, shared=0, gpu="a100", module=None):
    kernel = kernel_of(module or compile_cuda(SOURCE), name)
    return CudaTargetKernel(kernel, threads, shared, GPUS[gpu])


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_launch_bounds_that_leave_too_few_registers_cause_spills(gpu):
    roomy = target("mix<128, 1>", gpu=gpu).build().resources
    tight = target("mix<1024, 2>", 1024, gpu=gpu).build().resources
    assert (roomy.spills, roomy.registers > 80) == (0, True)
    assert (tight.spills > 4 * 48, tight.registers) == (True, 32)


def test_transcendental_functions_are_inlined_and_cause_no_spill():
    resources = target("waves", shared=512).build().resources
    assert (resources.spills, resources.shared_memory, resources.float64) == (0, 1536, 0)
    assert (resources.load_bits, resources.store_bits) == (128, 64)


def test_an_array_in_local_memory_and_a_double_are_counted():
    resources = target("histogram").build().resources
    assert resources.spills == 256
    assert (resources.float64, resources.float64_line) == (3, "kernels.cu:29")
    assert set(target("histogram").profile().pipelines) == {(28, 1)}


def test_a_kernel_that_needs_more_than_the_card_has_does_not_fit():
    assert "registers, of 65,536" in target("mix<128, 1>", 1024).build().problem
    assert "shared memory" in target("waves", shared=200_000).build().problem
    elsewhere = target("mix<128, 1>", 1024, gpu="h100").build()
    assert not elsewhere.problem
    assert "may not fit" in elsewhere.remark


def test_code_for_a_later_card_has_a_remark_in_place_of_figures():
    text = kernel_of(compile_cuda(SOURCE), "waves").module_text
    module = PtxModule(text.replace(".target sm_80", ".target sm_90a"))
    build = target("waves", module=module).build()
    assert (build.resources, build.problem) == (None, "")
    assert build.remark.endswith("for sm_80: it is built for sm_90a")
    assert target("waves", gpu="h100", module=module).build().resources.registers > 0


@pytest.mark.long
def test_each_function_that_is_kept_as_a_call_can_be_put_back():
    declarations = "".join(f".extern .func {name}();\n" for name in KEPT_AS_CALLS)
    text = f".version 8.0\n.target sm_80\n.address_size 64\n{declarations}"
    whole = ptxas._with_libdevice(text)
    assert ".extern" not in whole
    assert all(f" {name}(" in whole for name in KEPT_AS_CALLS)
