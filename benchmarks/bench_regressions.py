"""Plant each kind of regression in a healthy op, and see `bench` then `compare` name its cause.

    python benchmarks/bench_regressions.py [--only planted|unchanged] [--repeats 20] [--out DIR]

Also benchmarks the unchanged code again and again, which must never raise an alarm. Needs no GPU.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HEALTHY = Path(__file__).with_name("bench_planted_ops.py")


@dataclass(frozen=True)
class Change:
    name: str
    op: str
    old: str
    new: str
    words: tuple[str, ...]  # `compare` must print all of them

    def applied(self) -> str:
        source = HEALTHY.read_text()
        assert source.count(self.old) == 1, self.name
        return source.replace(self.old, self.new)


_LAUNCH = "    _gated_norm[(rows,)](x, gate, out, cols, 1e-6, BLOCK=block, num_warps=16)\n"
_SCALE = "    scale = tl.rsqrt(tl.sum(x * x) / cols + eps)\n"
_ADVANCE = "        start += sizes[index]\n"

CHANGES = (
    Change(
        "an extra copy in the wrapper",
        "gated_norm",
        "x, gate = x.contiguous(),",
        "x, gate = x.contiguous().clone(),",
        ("copy", "aten.clone"),
    ),
    Change(
        "a second pass over memory",
        "gated_norm",
        _SCALE,
        "    squares = tl.zeros((BLOCK,), tl.float32)\n"
        "    for first in range(0, cols, BLOCK):\n"
        "        part = tl.load(x_ptr + at + first, mask=first + col < cols, other=0.0)\n"
        "        squares += part.to(tl.float32) * part.to(tl.float32)\n"
        "    scale = tl.rsqrt(tl.sum(squares) / cols + eps)\n",
        ("pass over memory", "_gated_norm reads `x_ptr` in 2 passes"),
    ),
    Change(
        "a fused kernel split in two",
        "gated_norm",
        _LAUNCH,
        "    normed = torch.empty_like(x, dtype=torch.float32)\n"
        "    _norm[(rows,)](x, normed, cols, 1e-6, BLOCK=block, num_warps=16)\n"
        "    grid = (triton.cdiv(x.numel(), 1024),)\n"
        "    _multiply[grid](normed, gate, out, x.numel(), BLOCK=1024)\n",
        ("split", "_norm", "_multiply"),
    ),
    Change(
        "a size made constexpr",
        "gated_norm",
        "gate_ptr, out_ptr, cols, eps",
        "gate_ptr, out_ptr, cols: tl.constexpr, eps",
        ("recompiles", "constexpr `cols` of _gated_norm"),
    ),
    Change(
        "an added .item()",
        "gated_norm",
        _LAUNCH,
        f"{_LAUNCH}    assert out.isfinite().all().item()\n",
        ("host sync", ".item() at"),
    ),
    Change(
        "a tile that spills",
        "gated_norm",
        "num_warps=16",
        "num_warps=1",
        ("spill", "_gated_norm"),
    ),
    Change(
        "a float64 promotion",
        "gated_norm",
        _SCALE,
        "    scale = tl.rsqrt(tl.sum(x.to(tl.float64) * x) / cols + eps).to(tl.float32)\n",
        ("float64", "_gated_norm"),
    ),
    Change(
        "a quadratic host loop",
        "square_all",
        _ADVANCE,
        "        start = sum(one.numel() for one in tensors[: index + 1])\n",
        ("quadratic in `count`",),
    ),
    Change(
        "a quadratic host loop inside a builtin",
        "square_all",
        _ADVANCE,
        "        start = sum(sizes[: index + 1])\n",
        ("quadratic in `count`",),
    ),
)


def kernelgauge(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "kernelgauge", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def bench(source: str, folder: Path, op: str = "") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    file, run = folder / "ops.py", folder / "run.json"
    file.write_text(source)
    done = kernelgauge("bench", f"{file}::{op}" if op else file, "--device", "cpu", "--out", run)
    if done.returncode:
        sys.exit(f"bench exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return run


def planted(folder: Path) -> bool:
    source = HEALTHY.read_text()
    bases = {op: bench(source, folder / op, op) for op in {change.op for change in CHANGES}}
    failures = 0
    for at, change in enumerate(CHANGES):
        start = time.perf_counter()
        run = bench(change.applied(), folder / f"change{at}", change.op)
        done = kernelgauge("compare", bases[change.op], run)
        run.with_name("compare.txt").write_text(done.stdout)
        text = " ".join(done.stdout.split())
        unsaid = [word for word in change.words if word not in text]
        failures += done.returncode != 1 or bool(unsaid)
        named = f"does not say {unsaid}" if unsaid else "names the cause"
        seconds = time.perf_counter() - start
        print(f"{change.name:40} exit {done.returncode}, {named} ({seconds:.0f} s)", flush=True)
    return not failures


def unchanged(folder: Path, repeats: int) -> bool:
    source = HEALTHY.read_text()
    base = bench(source, folder / "base")
    quiet = 0
    for at in range(repeats):
        done = kernelgauge("compare", base, bench(source, folder / f"same{at}"))
        quiet += done.returncode == 0
        if done.returncode:
            print(done.stdout)
        print(f"unchanged, run {at + 1}: exit {done.returncode}", file=sys.stderr, flush=True)
    print(f"{'unchanged code':40} exit 0 in {quiet} runs of {repeats}")
    return quiet == repeats


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["planted", "unchanged"])
    parser.add_argument("--repeats", type=int, default=20, help="runs of the unchanged code")
    parser.add_argument("--out", type=Path, help="keep the run files and what compare printed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        results = [] if options.only == "unchanged" else [planted(folder)]
        results += [] if options.only == "planted" else [unchanged(folder, options.repeats)]
    sys.exit(not all(results))
