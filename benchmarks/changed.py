"""Time `check` and `bench` with and without `--changed`, in a generated project of 100 ops.

The package imports all its kernels, as real ones do. Every tenth kernel calls one shared helper.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from projects import TRITON, commit, edit, elementwise, git, kernelgauge, ops_in, write

SHARE = 0.2
HELPER = f"{TRITON}\n\n@triton.jit\ndef doubled(x):\n    return x + x\n"
SUITE = """
import kernelgauge as kg
import lib


@kg.op(
    kernel=lib.{name},
    reference=lambda x: (x.float() * 2 + {index}).to(x.dtype),
    params={{"rows": kg.size(0, 32), "cols": kg.size(1, 512)}},
    workloads=[{{"rows": 4096, "cols": 4096, "dtype": "bfloat16"}}],
)
def {name}(make, rows, cols):
    return {{"x": make.tensor(rows, cols)}}
"""


def generate(folder: Path, count: int) -> set[str]:
    """Gives the ops that use the helper."""
    names = [f"op{index:03}" for index in range(count)]
    files = {"lib/helpers.py": HELPER}
    files["lib/__init__.py"] = "".join(f"from lib._{name} import {name}\n" for name in names)
    for index, name in enumerate(names):
        formula = f"{'x * 2' if index % 10 else 'doubled(x)'} + {index}"
        files[f"lib/_{name}.py"] = elementwise(name, formula, "from lib.helpers import doubled")
        files[f"suites/{name}.py"] = SUITE.format(name=name, index=index)
    write(folder, files)
    commit(folder, "Start")
    return set(names[::10])


def run(folder: Path, command: str, *options: str) -> tuple[float, set[str]]:
    """The seconds that it took, and the ops that it ran."""
    out, started = folder.parent / "out.json", time.monotonic()
    flag = "--json" if command == "check" else "--out"
    code, output = kernelgauge(folder, command, "suites", flag, out, *options, path=folder)
    seconds = time.monotonic() - started
    assert code == 0, output
    if command == "check":
        return seconds, {name for name, op in ops_in(out).items() if op["status"] != "skipped"}
    return seconds, {cost["op"] for cost in json.loads(out.read_text())["costs"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=100)
    count, met = parser.parse_args().ops, True
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["TRITON_CACHE_DIR"] = Path(scratch, "project"), f"{scratch}/cache"
        sharing = generate(folder, count)
        for command in ("check", "bench"):
            edit(folder / "lib/_op001.py", "x * 2", "2 * x")
            part, ran = run(folder, command, "--changed=HEAD")
            whole, all_ran = run(folder, command)
            git(folder, "checkout", ".")
            edit(folder / "lib/helpers.py", "x + x", "2 * x")
            _, reached = run(folder, command, "--changed=HEAD")
            git(folder, "checkout", ".")
            print(
                f"{command}: {len(all_ran)} ops in {whole:.0f} s; with one kernel edited, "
                f"{len(ran)} in {part:.0f} s ({part / whole:.1%}); with the helper edited, "
                f"{len(reached & sharing)} of its {len(sharing)} ops and "
                f"{len(reached - sharing)} others",
                flush=True,
            )
            met &= part <= SHARE * whole and ran == {"op001"} and reached >= sharing
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
