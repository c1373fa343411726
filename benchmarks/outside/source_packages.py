"""Build other projects' CUDA C++ from their source packages, which lie unpacked in one folder.

They are the source distributions of deepspeed 0.20.4, causal-conv1d 1.7.0, mamba-ssm 2.3.2.post1
and vllm 0.36.0, and the wheel of nvidia-cutlass 4.2.0.0, unzipped into a folder `cutlass`.

SOURCE_PACKAGES=FOLDER kernelgauge check benchmarks/outside/cuda_*.py
"""

import os
from pathlib import Path

BINDINGS = Path(__file__).parent / "bindings"
# The projects' own builds undo these macros of torch's.
HALF_OPERATORS = [
    "-U__CUDA_NO_HALF_OPERATORS__",
    "-U__CUDA_NO_HALF_CONVERSIONS__",
    "-U__CUDA_NO_HALF2_OPERATORS__",
    "-U__CUDA_NO_BFLOAT16_OPERATORS__",
    "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-U__CUDA_NO_BFLOAT162_OPERATORS__",
]


def source_package(name):
    folder = Path(os.environ.get("SOURCE_PACKAGES", "."), name).absolute()
    if not folder.is_dir():
        raise FileNotFoundError(f"set SOURCE_PACKAGES to the folder in which {name} is unpacked")
    return folder
