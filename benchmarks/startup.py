"""How soon a failing op is reported, beside the time that torch and Triton take to import."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
IMPORTS = [sys.executable, "-c", "import torch, triton"]
TARGETS = [
    "examples/quickstart.py",
    "tests/faults/variance_padding.py::broken",
    "tests/faults/store_tail_unmasked.py::broken",
    "tests/faults/bias_grad_missing.py::broken",
    "tests/faults/inner_tail_dropped.py::broken",
]
MOST_RATIO = 2.0
ROUNDS = 3


def seconds(command: list[str], folder: str, code: int) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True)
    assert done.returncode == code, done.stderr
    return time.perf_counter() - started


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for target in TARGETS:
            check = [sys.executable, "-m", "kernelgauge", "check", str(ROOT / target)]
            seconds(check, folder, 1)  # fills Triton's cache
            pairs = [
                (seconds(IMPORTS, folder, 0), seconds(check, folder, 1)) for _ in range(ROUNDS)
            ]
            imports, whole = map(statistics.median, zip(*pairs, strict=True))
            ratios.append(whole / imports)
            print(
                f"{target:<48}{whole:5.1f} s, {ratios[-1]:.2f} times the {imports:.1f} s of imports"
            )
    return int(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
