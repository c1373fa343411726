"""Bounds and alignment in each state space. A kernel is broken if its template argument is true."""

import struct

import numpy as np
import pytest
from ptx import compile_cuda, faults, kernel_of, launch, pointer_to, text_at

from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine

SOURCE = r"""
#define TWINS(name, ...) \
  template __global__ void name<true>(__VA_ARGS__); \
  template __global__ void name<false>(__VA_ARGS__);

template <bool broken> __global__ void add(const float* x, const float* y, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n + broken) out[i] = x[i] + y[i];  // here
}
TWINS(add, const float*, const float*, float*, int)

__global__ void gather(const float* x, const long* index, float* out, const float* other) {
  out[threadIdx.x] = x[index[threadIdx.x]];  // here
}

__global__ void by_difference(const float* x, const float* y, float* out) {
  long distance;
  asm("sub.s64 %0, %1, %2;" : "=l"(distance) : "l"(y), "l"(x));
  out[threadIdx.x] = *(const float*)((const char*)(x + threadIdx.x) + distance);
}

__global__ void either(const float* x, const float* y, float* out, long skip) {
  const float* chosen = threadIdx.x % 2 ? x : y;
  out[threadIdx.x] = chosen[threadIdx.x + (threadIdx.x % 2) * skip];  // here
}

struct Tensors { int n; float* each[3]; };
__global__ void in_struct(Tensors tensors, long skip) {
  if (threadIdx.x < tensors.n) tensors.each[blockIdx.x][threadIdx.x + skip] += 1;  // here
}

__global__ void in_table(float** table, long skip) {
  table[blockIdx.x][threadIdx.x + skip] = blockIdx.x;  // here
}

__global__ void copy_four(const float* x, float* out) {
  ((float4*)out)[threadIdx.x] = ((const float4*)x)[threadIdx.x];  // here
}

template <bool broken> __global__ void two_arrays(float* out) {
  __shared__ float first[32], second[32];
  first[threadIdx.x] = threadIdx.x;
  second[threadIdx.x] = 100;
  __syncthreads();
  out[threadIdx.x] = first[broken ? threadIdx.x + 1 : 31 - threadIdx.x] + second[0];  // here
}
TWINS(two_arrays, float*)

__global__ void dynamic(float* out, int shift) {
  extern __shared__ char raw[];
  *(float*)(raw + 4 * threadIdx.x + shift) = 1;  // here
  out[threadIdx.x] = 2;
}

__global__ void in_local(const int* index, float* out) {
  float own[8];
  for (int i = 0; i < 8; ++i) own[i] = threadIdx.x * i;
  out[threadIdx.x] = own[index[threadIdx.x]];  // here
}

__constant__ float weights[4] = {1, 2, 3, 4};
__global__ void in_constant(float* out, int index) {
  out[0] = weights[index];  // here
}

__device__ __noinline__ float fetch(const float* from, int i) {
  return from[i];  // here
}
__global__ void generic(const float* x, float* out, int space, int index) {
  __shared__ float tile[4];
  float own[4];
  for (int i = 0; i < 4; ++i) tile[i] = own[i] = x[i] * (space + 1);
  const float* from = space == 0 ? x : space == 1 ? tile : own;
  out[0] = fetch(from, index);
  out[1] = __isGlobal(from) + 2 * __isShared(from) + 4 * __isLocal(from);
}

__device__ __forceinline__ float inlined(const float* from, int i) {
  return from[i];  // here
}
__global__ void helped(const float* x, float* out, int first, int second, int third) {
  out[0] = inlined(x, first);
  out[1] = inlined(x, second);
  out[2] = fetch(x, third);
}
"""


@pytest.fixture(scope="module")
def module():
    return compile_cuda(SOURCE)


def ramp(count):
    return np.arange(count, dtype=np.float32)


def distance(first, second):
    return (second.ctypes.data - first.ctypes.data) // 4


def test_an_add_runs_and_says_what_was_checked(module):
    x, y, out = ramp(100), ramp(100) * 2, np.zeros(100, np.float32)
    stats = launch(module, "add<false>", 2, 64, x, y, out, 100)
    assert (out == x + y).all()
    assert stats.bounds_checked
    assert stats.races_checked
    kernel = kernel_of(module, "add<false>")
    assert stats.lines_reached == kernel.lines
    assert kernel.writes == {2}
    assert kernel.parameter_sizes == (8, 8, 8, 4)
    assert not kernel.makes_pointers


def test_one_past_the_end_names_the_thread_and_the_tensor(module):
    words = (
        r"thread \(36, 0, 0\) of block \(1, 0, 0\) of add<true> reads arg\d\[100\], past its end"
    )
    with faults(Kind.OUT_OF_BOUNDS, words) as caught:
        launch(module, "add<true>", 2, 64, ramp(100), ramp(100), ramp(100), 100)
    assert (caught.value.program, caught.value.offset) == ((1, 0, 0), 100)


def test_a_waived_stray_access_is_dropped_and_listed(module):
    x, out = ramp(100), np.zeros(100, np.float32)
    waived = frozenset({Kind.OUT_OF_BOUNDS})
    stats = launch(module, "add<true>", 2, 64, x, x, out, 100, waived=waived)
    assert [fault.kind for fault in stats.waived] == [Kind.OUT_OF_BOUNDS]
    assert (out == 2 * x).all()


def test_only_the_elements_of_a_view_may_be_touched(module):
    x, out, index = ramp(64), ramp(32), np.arange(32) * 2
    launch(module, "gather", 1, 32, x[::2], index, out, out)
    with faults(Kind.OUT_OF_BOUNDS, r"arg0\[1\], in a gap"):
        launch(module, "gather", 1, 32, x[::2], index + 1, out, out)
    with faults(Kind.OUT_OF_BOUNDS, r"arg0\[-1\], before its first element"):
        launch(module, "gather", 1, 32, x[1:], index - 1, out, out)


def test_an_index_may_not_jump_into_another_tensor(module):
    x, other, out = ramp(32), ramp(32), ramp(32)
    with faults(Kind.OUT_OF_BOUNDS, "reads arg0"):
        launch(module, "gather", 1, 32, x, np.full(32, distance(x, other)), out, other)
    launch(module, "either", 1, 32, x, other, out, 0)
    with faults(Kind.OUT_OF_BOUNDS, r"thread \(1, 0, 0\).* reads arg0"):
        launch(module, "either", 1, 32, x, other, out, distance(x, other))


def test_the_difference_of_two_pointers_leads_from_one_to_the_other(module):
    y, out = ramp(32) + 5, ramp(32)
    launch(module, "by_difference", 1, 32, ramp(32), y, out)
    assert (out == y).all()


def test_pointers_in_a_struct_are_held_to_their_tensors(module):
    each = [ramp(8) for _ in range(3)]
    tensors = struct.pack("i3Q", 8, *(array.ctypes.data for array in each))
    launch(module, "in_struct", 3, 32, tensors, 0, *each)
    assert all((array == ramp(8) + 1).all() for array in each)
    with faults(Kind.OUT_OF_BOUNDS, "reads arg2"):
        launch(module, "in_struct", 1, 32, tensors, distance(each[0], each[1]), *each)


def test_pointers_in_a_table_are_resolved(module):
    each = [ramp(32), ramp(32)]
    table = np.array([array.ctypes.data for array in each])

    def resolve(address):
        holders = [array for array in each if 0 <= address - array.ctypes.data < array.nbytes]
        return pointer_to(holders[0], "listed") if holders else None

    launch(module, "in_table", 2, 32, table, 0, resolve=resolve)
    assert (each[1] == 1).all()
    assert kernel_of(module, "in_table").makes_pointers
    with faults(Kind.OUT_OF_BOUNDS, "writes listed"):
        launch(module, "in_table", 1, 32, table, distance(*each), resolve=resolve)
    with faults(Kind.OUT_OF_BOUNDS, "address 0x0, which lies in no tensor"):
        launch(module, "in_table", 1, 32, table * 0, 0, resolve=resolve)


def test_the_fault_of_a_resolver_gets_the_line(module):
    def resolve(address):
        raise KernelFault(Kind.DEVICE, "that is on the CPU")

    with faults(Kind.DEVICE, "on the CPU"):
        launch(module, "in_table", 1, 32, np.array([1 << 40]), 0, resolve=resolve)


def test_a_vector_must_be_aligned_and_whole(module):
    x, out = ramp(132), np.zeros(128, np.float32)
    launch(module, "copy_four", 1, 32, x[4:], out)
    assert (out == x[4:]).all()
    with faults(Kind.MISALIGNED, "not a multiple of 16 bytes"):
        launch(module, "copy_four", 1, 32, x[1:], out)
    with faults(Kind.OUT_OF_BOUNDS, r"reads arg0\[126\]"):
        launch(module, "copy_four", 1, 32, x[:126], out)


def test_a_shared_array_does_not_run_on_into_the_next(module):
    out = ramp(32)
    launch(module, "two_arrays<false>", 1, 32, out)
    assert (out == 131 - ramp(32)).all()
    with faults(Kind.OUT_OF_BOUNDS, r"first\[32\].*past its end \(it has 128 bytes"):
        launch(module, "two_arrays<true>", 1, 32, out)


def test_dynamic_shared_memory_has_the_size_of_the_launch(module):
    launch(module, "dynamic", 1, 32, ramp(32), 0, shared=128)
    with faults(Kind.OUT_OF_BOUNDS, "the launch gives it 32 bytes"):
        launch(module, "dynamic", 1, 32, ramp(32), 0, shared=32)
    with faults(Kind.MISALIGNED, "not a multiple of 4 bytes"):
        launch(module, "dynamic", 1, 32, ramp(32), 2, shared=256)


def test_local_memory_is_each_threads_own(module):
    index, out = np.arange(64, dtype=np.int32) % 8, ramp(64)
    launch(module, "in_local", 1, 64, index, out)
    assert (out == ramp(64) * index).all()
    with faults(Kind.OUT_OF_BOUNDS, "byte 32 of the thread's local arrays"):
        launch(module, "in_local", 1, 64, index + 1, out)


def test_constant_memory_has_bounds(module):
    out = ramp(1)
    launch(module, "in_constant", 1, 1, out, 3)
    assert out[0] == 4
    with faults(Kind.OUT_OF_BOUNDS, r"weights\[4\]"):
        launch(module, "in_constant", 1, 1, out, 4)


@pytest.mark.parametrize("space", [0, 1, 2])
def test_a_generic_address_keeps_its_space(module, space):
    out = ramp(2)
    launch(module, "generic", 1, 1, ramp(4), out, space, 3)
    assert out.tolist() == [3 * (space + 1), 1 << space]
    with faults(Kind.OUT_OF_BOUNDS, "reads"):
        launch(module, "generic", 1, 1, ramp(4), out, space, 4)


@pytest.mark.parametrize("wrong", range(3))
def test_a_fault_in_a_helper_names_its_call_in_the_kernel(module, wrong):
    indices = [4 if at == wrong else 0 for at in range(3)]
    with faults(Kind.OUT_OF_BOUNDS, r"The kernel calls this code at line \d+$") as caught:
        launch(module, "helped", 1, 1, ramp(4), ramp(3), *indices)
    call = SourceLine(caught.value.source.file, int(caught.value.message.split()[-1]))
    assert f"out[{wrong}] = " in text_at(call)


def test_the_accesses_are_logged(module):
    x, out, reads, writes = ramp(100), ramp(100), [], []
    launch(module, "add<false>", 2, 64, x, x, out, 100, reads=reads, writes=writes)
    assert {touched.address for touched in reads} == {x.ctypes.data}
    assert {touched.address for touched in writes} == {out.ctypes.data}
    runs = [
        (start, touched.length, block)
        for touched in writes
        for start, block in zip(touched.starts, touched.programs, strict=True)
    ]
    assert sorted(runs) == [(0, 32, 0), (32, 32, 0), (64, 32, 1), (96, 4, 1)]
