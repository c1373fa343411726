"""The verdicts on faults that only a GPU would show, and on their fixed twins.

Also takes the barrier out of Liger's cross entropy, where it is installed.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelgauge.check.scheduler import CheckRun
from kernelgauge.check.settings import CheckSettings
from kernelgauge.cli.common import cores
from kernelgauge.model.status import Status
from kernelgauge.workers.catalog import read_catalog

ROOT = Path(__file__).parents[1]
FOLDERS = [str(ROOT / "tests/inputs" / name) for name in ("hardware", "hardware_variants")]


def twins(seed: int, folder: Path) -> bool:
    check = CheckRun(
        read_catalog(FOLDERS, "cpu", None).ops,
        CheckSettings(seed=seed, jobs=cores(), bundles=folder / str(seed)),
    )
    check.run()
    results = check.results
    wrong = [
        result
        for result in results
        if result.status is not (Status.FAILED if result.name.endswith("broken") else Status.PASSED)
    ]
    for result in wrong:
        print(f"WRONG  {result.label}: {result.status}")
    print(f"seed {seed}: {len(results) - len(wrong)} of {len(results)} right", flush=True)
    return not wrong


def without_ligers_barrier(folder: Path) -> bool:
    spec = importlib.util.find_spec("liger_kernel")
    if spec is None or spec.origin is None:
        return True
    shutil.copytree(Path(spec.origin).parent, folder / "liger_kernel")
    file = folder / "liger_kernel/ops/cross_entropy.py"
    file.write_text(file.read_text().replace("tl.debug_barrier()", "pass"))
    target = ROOT / "benchmarks/outside/liger_ops.py::liger_cross_entropy"
    command = [sys.executable, "-m", "kernelgauge", "check", str(target), "--dtype", "bf16"]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    print(f"Liger's cross entropy without its barriers:\n{output}")
    return "race: " in output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=range(3))
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as name:
        met = [*(twins(seed, Path(name)) for seed in seeds), without_ligers_barrier(Path(name))]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
