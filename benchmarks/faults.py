"""What `kernelgauge check` catches, how soon, and whether it raises false alarms.

    python benchmarks/faults.py [--only detection|alarms|bundles] [--seeds N]

Exits 1 if a target is missed.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

import kernelgauge as kg
from kernelgauge.check import wording
from kernelgauge.check.results import OpResult
from kernelgauge.check.scheduler import CheckRun
from kernelgauge.check.settings import CheckSettings
from kernelgauge.cli.common import cores
from kernelgauge.generate import build_workload, private_copy
from kernelgauge.generate.copies import tensors
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.options import Size
from kernelgauge.model.status import Status
from kernelgauge.workers import modules, targets
from kernelgauge.workers.catalog import OpSummary

ROOT = Path(__file__).parents[1]
FAULTS = sorted((ROOT / "tests/faults").glob("*.py"))
SAMPLE = ROOT / "tests/inputs/formats/version-1.kgb"
COMMAND = [sys.executable, "-m", "kernelgauge"]
MEDIAN_S = 15.0
LEAST_CASES = 20_000
USUAL_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def check(refs: list[OpRef], settings: CheckSettings) -> list[OpResult]:
    run = CheckRun([OpSummary.of(ref, modules.load(ref)) for ref in refs], settings)
    run.run()
    return run.results


def _usual_outputs(op: Op, function: Callable[..., object], inputs: dict) -> list[torch.Tensor]:
    inputs = private_copy(inputs)
    outputs = list(tensors([function(**inputs), [inputs[name] for name in op.mutates]]).values())
    leaves = [tensor for tensor in tensors(inputs).values() if tensor.requires_grad]
    if leaves:
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(out.shape, generator=generator).to(out.dtype) for out in outputs]
        torch.autograd.backward(outputs, upstream)
    return outputs + [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]


def usual_test(op: Op) -> str:
    """A round shape and a ragged one, `randn`, one call, `allclose`, in each of the op's dtypes."""
    verdict = "missed"
    for dtype in op.dtypes:
        for share in (0.5, 0.37):
            params = {
                name: max(spec.low, int(spec.high * share)) if isinstance(spec, Size) else spec[0]
                for name, spec in op.params.items()
            }
            inputs, limit = build_workload(op, params, dtype, "cpu"), USUAL_TOLERANCE[dtype]
            try:
                with kg.emulate():
                    sides = [_usual_outputs(op, f, inputs) for f in (op.kernel, op.reference)]
            except kg.KernelFault:  # a GPU raises nothing here, and the values may be right
                verdict = "perhaps"
                continue
            except Exception:
                return "caught"
            for actual, expected in zip(*sides, strict=True):
                if not torch.allclose(actual.float(), expected.float(), limit, limit):
                    return "caught"
    return verdict


def detection(settings: CheckSettings, seeds: int) -> bool:
    started = time.monotonic()
    idle = [*COMMAND, "check", f"{FAULTS[0]}::fixed", "--examples", "1"]
    subprocess.run(idle, check=True, capture_output=True)
    startup = time.monotonic() - started
    print(f"Each time includes {startup:.1f} s: the whole command with one case.\n")
    print(f"{'fault':<34}{'seeds':>6}{'median s':>10}  {'kind':<16}usual test")
    times, usual, misses = [], Counter[str](), 0
    for file in FAULTS:
        [ref] = targets.discover([f"{file}::broken"])
        own, kinds = [], []
        for seed in range(seeds):
            started = time.monotonic()
            apart = settings.bundles / str(seed)  # or one seed would replay what another found
            [result] = check([ref], replace(settings, seed=seed, bundles=apart))
            own.append(startup + time.monotonic() - started)
            kinds += [str(failure.finding.kind) for failure in result.failures[:1]]
        usual[verdict := usual_test(modules.load(ref))] += 1
        times, misses = times + own, misses + (len(kinds) < seeds)
        row = f"{file.stem:<34}{len(kinds):>4}/{seeds}{statistics.median(own):>10.1f}"
        print(f"{row}  {statistics.mode(kinds or ['']):<16}{verdict}", flush=True)
    median = statistics.median(times)
    print(f"\nCaught at every seed: {len(FAULTS) - misses} of {len(FAULTS)}")
    print(f"Median {median:.1f} s (target {MEDIAN_S:g}), slowest {max(times):.1f} s")
    print(f"A usual test: {dict(usual)}")
    return not misses and median <= MEDIAN_S


def alarms(settings: CheckSettings, _: int) -> bool:
    examples = [
        path for path in sorted((ROOT / "examples").glob("*.py")) if "quick" not in path.stem
    ]
    if not importlib.util.find_spec("liger_kernel"):
        examples = [path for path in examples if "liger" not in path.stem]
    groups = {
        "corrected faults": ([f"{file}::fixed" for file in FAULTS], 125),
        "examples": (list(map(str, examples)), 100),
        "bundled kernels": ([], 50),
    }
    cases, wrong = Counter[str](), 0
    for group, (places, count) in groups.items():
        # Not the default seed, which the suites are run with every day.
        results = check(targets.discover(places), replace(settings, examples=count, seed=1000))
        for result in results:
            cases.update({part.dtype: part.cases for part in result.parts})
            if result.status not in (Status.PASSED, Status.KNOWN):
                wrong += 1
                print(result.status, wording.report(result))
        closest = max(results, key=lambda result: result.margin)
        print(
            f"{group}: {len(results)} ops, {sum(result.cases for result in results):,} cases; "
            f"largest error {closest.margin:.0%} of the allowance ({Path(closest.file).stem})",
            flush=True,
        )
    print(f"False alarms: {wrong} in {cases.total():,} cases {dict(cases)}")
    return not wrong and cases.total() >= LEAST_CASES


def bundles(settings: CheckSettings, _: int) -> bool:
    whole, refused = SAMPLE.read_bytes(), True
    contents = {
        "truncated": whole[:-10],
        "foreign": b"\x89PNG\r\n\x1a\n" + bytes(100),
        "oversized": whole,
        "newer": whole.replace(b'"version":"1"', b'"version":"9"'),
    }
    for name, content in contents.items():
        with (settings.bundles / f"{name}.kgb").open("wb") as stream:
            stream.write(content)
            stream.truncate(1 << 33 if name == "oversized" else None)
        started = time.monotonic()
        command = [*COMMAND, "repro", f"{name}.kgb"]
        done = subprocess.run(command, cwd=settings.bundles, capture_output=True, text=True)
        print(
            f"exit {done.returncode} in {time.monotonic() - started:.2f} s: {done.stderr.strip()}"
        )
        refused &= done.returncode == 2 and "Traceback" not in done.stderr
    return refused


def main() -> int:
    parts = {part.__name__: part for part in (detection, alarms, bundles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = CheckSettings(jobs=cores(), bundles=Path(folder))
        met = [
            parts[name](settings, options.seeds) for name in parts if options.only in (None, name)
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
