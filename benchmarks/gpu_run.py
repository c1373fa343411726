"""Everything that needs a GPU, from a bare checkout, with no tox and no network.

    python benchmarks/gpu_run.py [STAGE...] [--ops NAME...] [--out DIR] [--wheels DIR]

The machine needs torch, Triton, pip and setuptools. The package is installed in a temporary
folder, with any other dependency that is missing taken from `--wheels`. To gather those first:

    pip download --no-deps --only-binary :all: --python-version 3.12 -d wheels msgspec

One call ends within `--limit`. It runs pieces in the order of their value, and keeps each one's
results in `--out`. The next call goes on with those that are left, until the code changes.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("harness", "reference", "kernels", "suites", "reports")
METADATA = ("pyproject.toml", "setup.py", "README.md", "LICENSE")
GRACE_S = 20  # after an interrupt, `check` and `bench` write what they have
LEAST_S = 45  # no piece is begun with less time left
ATTEMPTS = 2  # at a piece that is stopped. The second finds Triton's cache warm
LINES_SHOWN = 15
STOPPED = "stopped at the limit"
# The plainest kernels first, so that a fault of the harness shows before time is spent.
OPS = (
    *("rms_norm", "linear", "attention", "cross_entropy", "adamw"),
    *("moe", "softmax", "layer_norm", "swiglu", "transformer_layer"),
    *("paged_attention", "fp8_linear"),
)
STAGES = ("tests", "first", "do_bench", "bench", "suites", "kernel_speed")


def pieces(out: Path, ops: list[str], device: str) -> Iterator[tuple[str, list[object]]]:
    """Each one's name, which begins with its stage, and the arguments of `python`."""
    tool, where, scripts = ["-m", "kernelgauge"], ["--device", device], ROOT / "benchmarks"

    def check(name: str, *options: object) -> tuple[str, list[object]]:
        files = ["--json", out / f"{name}.json", "--bundles", out / "bundles"]
        return name, [*tool, "check", *options, *where, *files]

    def bench(op: str) -> tuple[str, list[object]]:
        options = ["--arch", "none", "--processes", 3, "--out", out / f"bench-{op}.json"]
        return f"bench-{op}", [*tool, "bench", op, *where, *options]

    # Whether the emulator, the judge and the clock agree with a card: all else rests on those.
    yield "tests", ["-m", "pytest", "-m", "gpu", "-q", f"--junitxml={out / 'gpu-tests.xml'}"]
    brief = ["--dtype", "bfloat16", "--examples", 12, "--memory-cap", 0]
    yield check("-".join(["first", *ops * (ops != list(OPS))]), *ops, *brief)
    yield f"do_bench-{ops[0]}", [scripts / "bench_do_bench.py", ops[0]]
    yield from map(bench, ops[:3])
    for at in range(0, len(ops), 5):  # enough jobs to keep 16 cores compiling
        yield check("-".join(["suites", *ops[at : at + 5]]), *ops[at : at + 5])
    yield from map(bench, ops[3:])
    yield from ((f"kernel_speed-{op}", [scripts / "kernel_speed.py", op]) for op in ops)
    yield from ((f"do_bench-{op}", [scripts / "bench_do_bench.py", op]) for op in ops[1:])


class Progress:
    """The outcomes of each piece's attempts, for one state of the code and one device."""

    def __init__(self, file: Path, device: str) -> None:
        digest = hashlib.sha256(device.encode())
        for folder in (*SOURCES, "benchmarks", "tests"):
            for source in sorted((ROOT / folder).rglob("*.py")):
                digest.update(source.read_bytes())
        self._file, self._code = file, digest.hexdigest()
        kept = json.loads(file.read_text()) if file.exists() else {}
        self.outcomes: dict[str, list[str]] = (
            kept["pieces"] if kept.get("code") == self._code else {}
        )

    def is_left(self, name: str) -> bool:
        outcomes = self.outcomes.get(name, [])
        return set(outcomes) <= {STOPPED} and len(outcomes) < ATTEMPTS

    def add(self, name: str, outcome: str) -> None:
        self.outcomes.setdefault(name, []).append(outcome)
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps({"code": self._code, "pieces": self.outcomes}, indent=1))
        draft.replace(self._file)


def missing_dependencies() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    missing = []
    for requirement in project["dependencies"]:
        name = re.split(r"[^\w.-]", requirement)[0]
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            missing.append(name)
    return missing


def install(scratch: Path, wheels: Path) -> Path:
    """From a copy, so that the build leaves nothing in the checkout."""
    source, site = scratch / "source", scratch / "site"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder)
    for file in METADATA:
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"]
    pip += ["--disable-pip-version-check", "--target", str(site)]
    missing = missing_dependencies()
    if missing and subprocess.run([*pip, "--find-links", wheels, *missing]).returncode:
        sys.exit(f"put wheels of {', '.join(missing)} in {wheels}: see --help")
    if subprocess.run([*pip, "--no-build-isolation", source]).returncode:
        sys.exit("kernelgauge could not be built: that takes setuptools 77 or newer")
    return site


def run(arguments: list[object], site: Path, log: Path, limit_s: float) -> str:
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    with log.open("w") as stream:
        process = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": path},
            stdout=stream,
            stderr=subprocess.STDOUT,
        )
        try:
            return f"exit {process.wait(limit_s)}"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            return STOPPED
        finally:
            process.kill()


def main() -> int:
    started, names = time.monotonic(), STAGES
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(names)}")
    parser.add_argument(
        "--ops", nargs="+", default=list(OPS), metavar="NAME", help="only these ops"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-results"), help="for logs and results"
    )
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    parser.add_argument("--limit", type=float, default=510, help="seconds for this call")
    parser.add_argument("--device", default="cuda", help="cpu tries this script with no GPU")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(names):
        parser.error(f"no stage is named {', '.join(sorted(unknown))}")
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if options.device == "cuda" and subprocess.run(probe).returncode:
        parser.error("torch finds no GPU")

    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    progress = Progress(out / "progress.json", options.device)
    plan = {
        name: arguments
        for name, arguments in pieces(out, options.ops, options.device)
        if name.partition("-")[0] in (options.stages or STAGES)
    }
    with tempfile.TemporaryDirectory() as scratch:
        site = install(Path(scratch), options.wheels)
        for name in filter(progress.is_left, plan):
            if (left_s := options.limit - GRACE_S - (time.monotonic() - started)) < LEAST_S:
                break
            log, start = out / f"{name}.log", time.monotonic()
            progress.add(name, run(plan[name], site, log, left_s))
            tail = log.read_text(errors="replace").splitlines()[-LINES_SHOWN:]
            title = f"== {name}, {time.monotonic() - start:.0f} s (in full: {log})"
            print(title, *tail, sep="\n", flush=True)
    ended = {name: progress.outcomes[name][-1] for name in plan if not progress.is_left(name)}
    for name, outcome in ended.items():
        print(f"{outcome:21} {name}")
    if left := len(plan) - len(ended):
        print(f"{left} of {len(plan)} pieces are left: run this again")
    return 1 if set(ended.values()) - {"exit 0"} else 3 if left else 0


if __name__ == "__main__":
    sys.exit(main())
