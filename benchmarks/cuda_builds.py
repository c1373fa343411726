"""How long a CUDA extension takes to its verdict: at first, unchanged, and after an edit.

    python benchmarks/cuda_builds.py

The extension is new to the cache, while kernelgauge's own C++ is built beforehand. Each time is
that of a whole `kernelgauge check` with one worker, as CPU seconds of all processes and on the
clock. It exits 1 if the edit to a kernel takes more than a third of the first check's CPU time.
"""

import contextlib
import ctypes
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernelgauge.bridge.cuda import stand_in
from kernelgauge.engines.ptx.library import native_machine

MOST_SHARE = 1 / 3
PR_SET_CHILD_SUBREAPER = 36  # Orphans then become children of this process.
OP = '''
import torch
from torch.utils.cpp_extension import load_inline

import kernelgauge as kg

SOURCE = """
__global__ void square_NONCE(const float* x, float* out, int count) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) out[at] = x[at] * x[at];
}

torch::Tensor launch(torch::Tensor x) {
  auto out = torch::empty_like(x);
  TORCH_CHECK(x.is_cuda());
  int count = x.numel();
  square_NONCE<<<(count + 127) / 128, 128>>>(x.data_ptr<float>(), out.data_ptr<float>(), count);
  return out;
}
"""
DECLARATION = "torch::Tensor launch(torch::Tensor x);"
extension = load_inline("square_NONCE", DECLARATION, SOURCE, functions=["launch"])


@kg.op(
    kernel=lambda x: extension.launch(x.contiguous()),
    reference=lambda x: x * x,
    params={"count": kg.size(1, 1000)},
    dtypes=["float32"],
)
def square(make, count):
    return {"x": make.tensor(count)}
'''


def cpu_seconds() -> float:
    """A process counts once it has been waited for, and the workers' server outlives its parent."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def check(label: str, file: Path, text: str) -> float:
    file.write_text(text)
    started, cpu_before = time.monotonic(), cpu_seconds()
    command = [sys.executable, "-m", "kernelgauge", "check", file.name, "-j1", "--device=cpu"]
    done = subprocess.run(command, cwd=file.parent, capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{label}: exit code {done.returncode}\n{done.stdout}{done.stderr}")
    cpu = cpu_seconds() - cpu_before
    print(f"{label:<22} {cpu:6.1f} CPU s {time.monotonic() - started:6.1f} s", flush=True)
    return cpu


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    stand_in.library_path()
    native_machine()
    text = OP.replace("NONCE", secrets.token_hex(4))
    edited = text.replace("  if (at < count) out", "  if (at >= count) return;\n  out")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "square.py")
        first = check("first build", file, text)
        check("no change", file, text)
        share = check("an edit to the kernel", file, edited) / first
    print(f"The edit takes {share:.0%} of the first check's time.")
    sys.exit(share > MOST_SHARE)


if __name__ == "__main__":
    main()
