"""The judge's sharpness on the bundled ops, and its verdicts on kernels that once misled it.

`--only cases` needs fla-core. In a case file with an op named `fixed...`, the other ops must fail.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import torch
from kernel_targets import FORWARD_ONLY

from kernelgauge.check.failures import shrink
from kernelgauge.check.search import Search
from kernelgauge.check.settings import CheckSettings
from kernelgauge.cli.common import cores
from kernelgauge.generate.copies import map_tensors, tensors
from kernelgauge.model.op import Op
from kernelgauge.model.status import Status
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover

CASES = Path(__file__).parents[1] / "tests/inputs/judge"
SLIP = 1.0001


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * SLIP


def with_scaled_result(op: Op) -> Op:
    def kernel(**inputs):
        result = op.kernel(**inputs)
        for state in tensors([inputs[name] for name in op.mutates[:1]]).values():
            state.detach().mul_(SLIP)
        return map_tensors(lambda _, x: x.detach() * (SLIP - 1) + x, result)

    return replace(op, kernel=kernel)


def with_scaled_gradient(op: Op) -> Op:
    """That of the first input."""

    def kernel(**inputs):
        name, first = next(iter(inputs.items()))
        return op.kernel(**inputs | {name: _ScaledGradient.apply(first)})

    return replace(op, kernel=kernel)


def verdict(job: tuple) -> tuple[bool, str]:
    ref, plant, seed, is_broken = job
    shrink._MOST_TRIALS = 0  # only the verdict counts here
    torch.set_num_threads(1)
    op = plant(load(ref)) if plant else load(ref)
    wanted = Status.FAILED if is_broken else Status.PASSED
    with tempfile.TemporaryDirectory() as folder:
        settings = CheckSettings(seed=seed, bundles=Path(folder))
        results = [
            Search(op, dtype, settings).run()
            for dtype in ([torch.bfloat16] if plant else op.dtypes)
        ]
    found = [
        f"{f.finding.cause} in {f.finding.subject}" for result in results for f in result.failures
    ]
    right = all(result.status is wanted for result in results)
    label = f"{Path(ref.file).stem}::{op.name} {plant.__name__ if plant else ''}"
    return right, f"{'right' if right else 'WRONG'}  seed {seed}  {label}  {', '.join(found[:1])}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sharpness", "cases"])
    parser.add_argument("--cases", type=Path, default=CASES, help="a folder of case files")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="for the cases")
    parser.add_argument(
        "--skip", default="?", help="leave out the case files with this in their name"
    )
    options = parser.parse_args()
    jobs = []
    for ref in discover([]) if options.only != "cases" else ():
        jobs += [(ref, with_scaled_result, 0, True)]
        jobs += [] if load(ref).name in FORWARD_ONLY else [(ref, with_scaled_gradient, 0, True)]
    files = [
        str(file) for file in sorted(options.cases.glob("*.py")) if options.skip not in file.name
    ]
    refs = discover(files) if options.only != "sharpness" else []
    with_twins = {ref.file for ref in refs if ref.name.startswith("fixed")}
    for ref in refs:
        is_broken = ref.file in with_twins and not ref.name.startswith("fixed")
        jobs += [(ref, None, seed, is_broken) for seed in options.seeds]
    right = 0
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        for is_right, line in pool.map(verdict, jobs):
            right += is_right
            print(line, flush=True)
    print(f"{right} of {len(jobs)} right")
    return int(right < len(jobs))


if __name__ == "__main__":
    sys.exit(main())
