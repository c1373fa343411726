"""Run `capture` on two libraries' own tests, and try each declaration as it was written.

SOURCES is a folder with the unpacked source distributions of conch-triton-kernels 1.3 and
liger-kernel 0.8.7. Both must be installed too, and Liger's tests need transformers.
"""

import argparse
import os
import subprocess
import sys
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from kernelgauge.cli.common import cores

OUTSIDE = Path(__file__).resolve().parent / "outside"


class Subject(NamedTuple):
    name: str
    folder: str
    kernel: str
    reference: str
    tests: str


def conch(name: str, module: str, tests: str, reference_module: str = "") -> Subject:
    kernel = f"conch.ops.{module}:{name}"
    reference = f"conch.reference.{reference_module or module}:{name}"
    return Subject(f"conch_{name}", "conch*", kernel, reference, f"tests/{tests}_test.py")


def liger(name: str, function: str, test: str) -> Subject:
    kernel = f"liger_kernel.ops.{name}:Liger{function}Function.apply"
    tests = f"test/transformers/test_{name}.py::test_{test}"
    return Subject(f"liger_{name}", "liger*", kernel, f"liger_references:{name}", tests)


SUBJECTS = [
    conch("silu_and_mul", "activation.silu_and_mul", "silu_and_mul"),
    conch("rms_norm", "normalization.rms_norm", "rms_norm"),
    conch("fused_add_rms_norm", "normalization.rms_norm", "rms_norm"),
    conch("gemma_rms_norm", "normalization.gemma_rms_norm", "gemma_rms_norm"),
    conch("scaled_int8_quant", "quantization.int8", "int8_quant_kernels"),
    conch("scaled_gemm", "quantization.gemm", "scaled_gemm", "quantization.scaled_gemm"),
    conch("rotary_embedding", "embedding.rotary_embedding", "rotary_embedding"),
    conch("reshape_and_cache", "vllm.reshape_and_cache", "reshape_and_cache"),
    conch("copy_blocks", "vllm.copy_blocks", "copy_blocks"),
    conch("nms", "vision.nms", "nms"),
    liger("dyt", "DyT", "liger_dyt_functional"),
    liger("softmax", "Softmax", "liger_softmax"),
    liger("sparsemax", "Sparsemax", "liger_sparsemax_functional_correctness"),
    liger("relu_squared", "ReLUSquared", "liger_relu_squared_functional"),
    liger("poly_norm", "PolyNorm", "correctness_functional"),
    liger("layer_norm", "LayerNorm", "liger_layer_norm_functional"),
    liger("group_norm", "GroupNorm", "liger_group_norm"),
    liger("geglu", "GELUMul", "correctness_functional"),
    liger("rms_norm", "RMSNorm", "correctness_functional"),
    liger("swiglu", "SiLUMul", "correctness_functional"),
]


def capture(subject: Subject, sources: Path, out: Path) -> str:
    started = time.monotonic()
    [folder] = (one for one in sources.glob(subject.folder) if one.is_dir())
    shapes = 2 if subject.name == "conch_scaled_gemm" else 3  # its third takes many minutes
    places = filter(None, [str(OUTSIDE), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [
            *(sys.executable, "-m", "kernelgauge", "capture", "--force", "--keep-going"),
            *("--kernel", subject.kernel, "--reference", subject.reference),
            *("--out", out / f"{subject.name}.py", "--", sys.executable, "-m", "pytest", "-q"),
            *("-o", "addopts=", "-p", "smallest_tests", f"--smallest={shapes}", "--choices=4"),
            subject.tests,
        ],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(places)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    (out / f"{subject.name}.log").write_text(done.stdout)
    has_passed = any(line.startswith("PASSED") for line in done.stdout.splitlines())
    verdict = "needs an edit" if done.returncode else "passes" if has_passed else "has a finding"
    return f"{verdict:<14} {subject.name:<26} {time.monotonic() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the declarations and the output")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    chosen = [one for one in SUBJECTS if any(part in one.name for part in options.only)]
    with ThreadPool(cores()) as pool:
        for line in pool.imap(
            lambda one: capture(one, options.sources, options.out.resolve()), chosen
        ):
            print(line, flush=True)


if __name__ == "__main__":
    main()
