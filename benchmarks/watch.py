"""How soon `check --watch` answers an edit to the README's example, beside the time of the imports.

Each edit gives the kernel a text that it has not had, so no cache of compiled kernels can serve it.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = (Path(__file__).parents[1] / "examples/quickstart.py").read_text()
IMPORTS = [sys.executable, "-c", "import torch, triton"]
ROUND_ENDS = "Done in"
# Each edit has its name, whether it leaves the kernel right, and the lines that are timed.
EDITS = [
    ("break it, with no earlier failure", False, ["FAILING", "FAILED"]),
    ("fix it", True, ["FIXED", "PASSED"]),
    ("break it again", False, ["FAILED"]),
    ("edit it, and leave it broken", False, ["FAILED"]),
]


def save(file: Path, *, is_right: bool) -> None:
    text = EXAMPLE.replace("other=0.0", 'other=float("-inf")') if is_right else EXAMPLE
    file.write_text(text.replace("weights", f"weights_{time.time_ns()}"))


def seconds_to(watch: subprocess.Popen, beginnings: list[str]) -> list[float]:
    """Read up to the end of a round, and time the first line with each beginning."""
    started, seen, lines = time.perf_counter(), {}, []
    for line in watch.stdout:
        lines.append(line)
        seen.setdefault(line.partition(" ")[0], time.perf_counter() - started)
        if line.startswith(ROUND_ENDS):
            break
    assert seen.keys() >= set(beginnings), "".join(lines)
    return [seen[beginning] for beginning in beginnings]


def seconds_of_imports() -> float:
    started = time.perf_counter()
    subprocess.run(IMPORTS, check=True)
    return time.perf_counter() - started


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "quickstart.py")
        file.write_text("import")  # The first round is then short, and warms no cache.
        command = [sys.executable, "-m", "kernelgauge", "check", "--watch", file.name]
        environment = os.environ | {"TRITON_CACHE_DIR": f"{folder}/.triton"}
        with subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as watch:
            try:
                seconds_to(watch, ["ERROR"])
                imports = statistics.median(seconds_of_imports() for _ in range(3))
                print(f"{'import torch, triton':<44}{imports:5.2f} s")
                for name, is_right, beginnings in EDITS:
                    save(file, is_right=is_right)
                    times = seconds_to(watch, beginnings)
                    for word, took in zip(beginnings, times, strict=True):
                        print(f"{name:<36}{word:<8}{took:5.2f} s, {took / imports:.2f} times that")
                        if word != "PASSED":  # A full search has no such target.
                            ratios.append(took / imports)
            finally:
                watch.send_signal(signal.SIGTERM)
                watch.communicate()
    return int(max(ratios) >= 1)


if __name__ == "__main__":
    sys.exit(main())
