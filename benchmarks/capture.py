"""Run `capture` on libraries' own tests, and try each declaration as it was written.

SOURCES is a folder with the unpacked source distributions that the group needs.

- first, second: conch-triton-kernels 1.3 and liger-kernel 0.8.7. Both must be installed too, and
  Liger's tests need transformers.
- third: cut-cross-entropy 25.1.1 as well. It and the rest run from their source.
- fourth, fifth, seventh: axolotl 0.21.0 and vllm 0.36.0. Install the Python packages that they
  import: vLLM's `requirements/common.txt`, and peft, accelerate, trl, datasets, evaluate, wandb,
  bitsandbytes, numba and Liger. Use `--no-deps` for those that would bring another torch.
- sixth: xformers 0.0.32.post2 and vLLM, with tilelang.
- eighth: late-interaction-kernels 0.4.5 and attn-gym 0.0.9.
- ninth: vtx 1.1.0 and rwkv-ops 0.9.0, with keras 3.11, `KERAS_BACKEND=torch` and
  `KERNEL_TYPE=triton`. The latter's tests delete `~/.triton/cache`, so set another `HOME`.
- paged: colossalai 0.5.0, with transformers, peft, diffusers, galore-torch and bitsandbytes. Its
  two attention ops need a Triton that still has block pointers.
"""

import argparse
import os
import subprocess
import sys
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

from capture_libraries import FEWER_SHAPES, OPTIONS, Subject
from capture_subjects import GROUPS

from kernelgauge.cli.common import cores

OUTSIDE = Path(__file__).resolve().parent / "outside"


def capture(subject: Subject, sources: Path, out: Path) -> str:
    started = time.monotonic()
    [folder] = (one for one in sources.glob(subject.folder) if one.is_dir())
    shapes = FEWER_SHAPES.get(subject.name, 3)
    places = filter(None, [str(OUTSIDE), str(folder / "src"), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [
            *(sys.executable, "-m", "kernelgauge", "capture", "--force", "--keep-going"),
            *("--kernel", subject.kernel, "--reference", subject.reference),
            *("--out", out / f"{subject.name}.py", "--", sys.executable, "-m", "pytest", "-q"),
            *("-o", "addopts=", "-p", "smallest_tests", f"--smallest={shapes}", "--choices=4"),
            *OPTIONS.get(subject.folder, ()),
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
    parser.add_argument("--group", choices=GROUPS, default="ninth")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    subjects = GROUPS[options.group]
    chosen = [one for one in subjects if any(part in one.name for part in options.only)]
    with ThreadPool(cores()) as pool:
        for line in pool.imap(
            lambda one: capture(one, options.sources, options.out.resolve()), chosen
        ):
            print(line, flush=True)


if __name__ == "__main__":
    main()
