"""What guard bands cost: the CPU time of a search with them, over that of one without.

Each op's searches take turns, and the least of three counts. Both have the repeats. The share is
given of the search alone, and of the whole command, which also starts a process and imports torch.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from kernelgauge.check.search import Search
from kernelgauge.check.settings import CheckSettings
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.trial import kernel_run
from kernelgauge.trial.bands import Bands
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover, target_of

ROOT = Path(__file__).resolve().parents[1]
TARGETS = [
    ROOT / "examples/extension/row_scale.py",
    ROOT / "examples/not_triton.py",
    *(
        f"{ROOT}/tests/inputs/native/{name}.py::fixed"
        for name in ("stray_write", "gradient_overrun")
    ),
    "softmax",
]
MOST = 0.1


def seconds(op: Op, has_bands: bool) -> float:
    bands = Bands if has_bands else lambda device, fills: Bands(device, None)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(kernel_run, "Bands", bands):
        started = time.process_time()
        result = Search(op, op.dtypes[0], CheckSettings(bundles=Path(folder))).run()
        assert not (result.failures or result.error), result
        return time.process_time() - started


def main() -> int:
    torch.set_num_threads(1)
    shares = []
    for ref in discover(sys.argv[1:] or list(map(str, TARGETS))):
        op = load(ref)
        times = [(seconds(op, True), seconds(op, False)) for _ in range(3)]
        banded, plain = map(min, zip(*times, strict=True))
        started = time.monotonic()
        command = [
            "-m",
            "kernelgauge",
            "check",
            target_of(ref),
            "--dtype",
            dtype_name(op.dtypes[0]),
        ]
        subprocess.run([sys.executable, *command, "-j1"], check=True, capture_output=True)
        whole = time.monotonic() - started
        shares.append((banded - plain) / whole)
        print(
            f"{ref.label:26} {banded - plain:5.2f} s: {1 - plain / banded:4.0%} of the search, "
            f"{shares[-1]:4.0%} of the command's {whole:.1f} s",
            flush=True,
        )
    return int(max(shares) > MOST)


if __name__ == "__main__":
    sys.exit(main())
