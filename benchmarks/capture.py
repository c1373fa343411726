"""Run `capture` on other libraries' own tests, and try each declaration as it was written.

    python benchmarks/capture.py SOURCES OUT [--only NAME...]

SOURCES is a folder with the unpacked source distributions of the libraries that you select:

- conch-triton-kernels 1.3 and liger-kernel 0.8.7. Install them too. Liger's tests need
  transformers.
- late-interaction-kernels 0.4.5.
- rwkv-ops 0.9.0, with keras 3.11, `KERAS_BACKEND=torch` and `KERNEL_TYPE=triton`. Its tests delete
  `~/.triton/cache`, so set another `HOME`.
- vllm 0.36.0, with the packages of its `requirements/common.txt`. Use `--no-deps` for those that
  would bring another torch.
"""

import argparse
import os
import subprocess
import sys
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

from capture_subjects import SUBJECTS, Subject

from kernelgauge.cli.common import cores

OUTSIDE = Path(__file__).resolve().parent / "outside"


def capture(subject: Subject, sources: Path, out: Path) -> str:
    started = time.monotonic()
    [folder] = (path for path in sources.glob(subject.folder) if path.is_dir())
    places = filter(None, [str(OUTSIDE), str(folder / "src"), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [
            *(sys.executable, "-m", "kernelgauge", "capture", "--force", "--keep-going"),
            *("--kernel", subject.kernel, "--reference", subject.reference),
            *("--out", out / f"{subject.name}.py", "--", sys.executable, "-m", "pytest", "-q"),
            *("-o", "addopts=", "-p", "smallest_tests"),
            *(f"--smallest={subject.shapes}", "--choices=4"),
            *subject.pytest_options,
            subject.tests,
        ],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(places)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    (out / f"{subject.name}.log").write_text(done.stdout)
    if done.returncode:
        verdict = "needs an edit"
    elif any(line.startswith("PASSED") for line in done.stdout.splitlines()):
        verdict = "passes"
    else:
        verdict = "has a finding"
    return f"{verdict:<14} {subject.name:<26} {time.monotonic() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sources", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the declarations and the output")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names, such as rwkv")
    options = parser.parse_args()
    chosen = [subject for subject in SUBJECTS if any(part in subject.name for part in options.only)]
    if not chosen:
        parser.error(f"--only matches none of {', '.join(subject.name for subject in SUBJECTS)}")
    for subject in chosen:
        if sum(path.is_dir() for path in options.sources.glob(subject.folder)) != 1:
            parser.error(
                f"{subject.name} needs exactly one folder {options.sources / subject.folder}"
            )
    options.out.mkdir(parents=True, exist_ok=True)
    sources, out = options.sources.resolve(), options.out.resolve()
    with ThreadPool(cores()) as pool:
        for line in pool.imap(lambda subject: capture(subject, sources, out), chosen):
            print(line, flush=True)


if __name__ == "__main__":
    main()
