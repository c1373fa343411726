"""Measures the PTX engine with all checks on, in thread-instructions for each second of CPU time.

Run it as `python benchmarks/ptx_speed.py`. It needs nvcc, and fails if the geometric mean over an
add, a norm and two matrix products is under the target. An instruction counts as in the PTX: the
machine's own steps, and any pass that it runs again, cost time and count for nothing.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

from kernelgauge.engines.core.records import LaunchOptions
from kernelgauge.engines.ptx import launcher
from kernelgauge.engines.ptx.shapes import LaunchShape

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from ptx import arguments_of, compile_cuda, in_three_axes, kernel_of, unwritten

TARGET = 300e6
SOURCE = r"""
__global__ void add(const float* x, const float* y, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}

__global__ void rms_norm(const float* x, const float* weight, float* out, int n) {
  __shared__ float sums[32];
  x += (long)blockIdx.x * n;
  out += (long)blockIdx.x * n;
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[i] * x[i];
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = threadIdx.x % 32 < blockDim.x / 32 ? sums[threadIdx.x % 32] : 0;
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  float scale = rsqrtf(sum / n);
  for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = x[i] * scale * weight[i];
}

__global__ void plain_product(const float* a, const float* b, float* out, int n) {
  int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
  out[row * n + column] = sum;
}

__global__ void tiled_product(const float* a, const float* b, float* out, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int start = 0; start < n; start += 16) {
    left[y][x] = a[row * n + start + x];
    right[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < 16; ++k) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  out[row * n + column] = sum;
}
"""


def measure(name, grid, block, inputs, size, expected, repeats=3):
    """The thread-instructions of one launch, and its least time."""
    kernel = kernel_of(compile_cuda(SOURCE), name)
    shape, seconds = LaunchShape(in_three_axes(grid), in_three_axes(block)), []
    for _ in range(repeats):
        out = unwritten(expected.shape)
        arguments = arguments_of([*inputs, out, size])
        started = time.process_time()
        done = launcher.launch(kernel, shape, arguments, None, LaunchOptions())
        seconds.append(time.process_time() - started)
        assert done.stats.races_checked
        np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-4)
    return done.thread_instructions, min(seconds)


def main():
    x, y = np.random.default_rng(0).standard_normal((2, 1024, 2048), np.float32)
    x, y, weight, a, b = (each.copy() for each in (x, y, y[0], x[:256, :256], y[:256, :256]))
    normed = x / np.sqrt((x * x).mean(1, keepdims=True)) * weight
    speeds = []
    for case in (
        ("add", x.size // 256, 256, (x, y), x.size, x + y),
        ("rms_norm", 1024, 256, (x, weight), 2048, normed),
        ("plain_product", (16, 16), (16, 16), (a, b), 256, a @ b),
        ("tiled_product", (16, 16), (16, 16), (a, b), 256, a @ b),
    ):
        instructions, seconds = measure(*case)
        speeds.append(instructions / seconds)
        print(f"{case[0]:16}{speeds[-1] / 1e6:6.0f} million a second, in {seconds * 1e3:.0f} ms")
    mean = statistics.geometric_mean(speeds)
    print(f"{'geometric mean':16}{mean / 1e6:6.0f} million a second")
    few = weight[:32].copy()
    _, seconds = measure("add", 1, 32, (few, few), 32, few + few, repeats=50)
    print(f"a launch of one warp takes {seconds * 1e6:.0f} microseconds")
    return 0 if mean >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
