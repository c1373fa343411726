"""Hold the two engines against each other: Triton's IR in one, and its PTX for sm_80 in the other.

    python benchmarks/second_opinion.py [TARGET...] [--cases N] [--keep FOLDER]

With no target, it takes the bundled ops and those of tests/faults. Each case is judged three times:

    IR     as `kernelgauge check` does it
    PTX    Triton's own PTX gives the values and the faults, and the IR gives the exact run
    alone  the PTX engine does both, as for a Gluon kernel

So in the second, the roundings of one engine must explain the values of the other, and no tolerance
is involved. The engines agree if all three find the same. Exits 1 if they differ on an op.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from kernelgauge.bridge.front_end import CompiledLaunch
from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.modes.exact import ExactSession
from kernelgauge.bridge.triton import hooks
from kernelgauge.bridge.triton.launch import TritonCall
from kernelgauge.bridge.triton.ptx_launch import CompiledPtx, PtxCall
from kernelgauge.check.search import Search
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.copies import tensors
from kernelgauge.generate.schedule import Schedule
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case
from kernelgauge.model.findings import Cause
from kernelgauge.model.gpus import Gpu
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.replay import rerun
from kernelgauge.trial.calls.lost_context import guarded_sample
from kernelgauge.trial.guarantees import run_sample
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.workers import modules, targets

FAULTS = Path(__file__).parents[1] / "tests/faults"
GPU = "a100"
SEARCHED = 60  # cases, to find a planted fault
PLATFORM = Platform(torch.device("cpu"), GPU)
# What only Triton's own PTX shows, by its nature: the kind of finding, and the reason.
ONLY_IN_PTX = {
    "input_used_as_scratch::broken": (
        "race",
        "idle warps load the element that is overwritten, and inlined libdevice branches on it",
    )
}


class TritonsOwnPtx(CompiledPtx):
    inlines_libdevice = True


class PtxBesideIr(PtxCall):
    def compile(self, gpu: Gpu) -> CompiledLaunch:
        if isinstance(current(), ExactSession):
            return TritonCall.compile(self, gpu)
        return TritonsOwnPtx(self, gpu)


ENGINES = {"IR": TritonCall, "PTX": PtxBesideIr, "alone": PtxCall}
Run = Callable[[], Trial]


@dataclass
class Row:
    op: str
    dtype: str
    cases: int = 0
    launches: int = 0
    elements: int = 0
    same_bits: int = 0  # of those elements, between the first two engines
    found: dict[str, str] = field(default_factory=lambda: dict.fromkeys(ENGINES, "-"))
    differences: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        share = f"{self.same_bits / self.elements:.0%}" if self.elements else "-"
        found = "".join(f"{self.found[engine]:<15}" for engine in ENGINES)
        counts = f"{self.cases:>6}{self.launches:>9}{share:>10}"
        verdict = "DIFFER" if self.differences else "agree"
        kind, reason = ONLY_IN_PTX.get(self.op, ("", ""))
        if self.found["PTX"] == kind:
            verdict += f", apart from this: {reason}"
        return f"{self.op:<40}{self.dtype:<9}{counts}  {found}{verdict}"


def outcome_of(trial: Trial) -> tuple[str, str]:
    """The kind of the first finding, and the line of a fault that ended a launch."""
    if not trial.findings:
        return "unchecked" if trial.unchecked else "-", ""
    first = trial.findings[0]
    return str(first.kind), str(first.source) if trial.kernel.error else ""


def count_bits(row: Row, ours: Trial, theirs: Trial) -> None:
    actual = tensors(theirs.outputs.values)
    for name, tensor in tensors(ours.outputs.values).items():
        if name in actual and tensor.numel():
            sides = [side.detach().flatten().clone() for side in (tensor, actual[name])]
            a, b = (side.view(torch.uint8).reshape(tensor.numel(), -1) for side in sides)
            row.elements += tensor.numel()
            row.same_bits += int((a == b).all(1).sum())


def compare(row: Row, run: Run) -> None:
    trials = {}
    for engine, call_type in ENGINES.items():
        with mock.patch.object(hooks, "call_type", return_value=call_type):
            trials[engine] = run()
    row.cases += 1
    row.launches += len(trials["PTX"].kernel.launches)
    count_bits(row, trials["IR"], trials["PTX"])
    outcomes = {engine: outcome_of(trial) for engine, trial in trials.items()}
    for engine, (kind, _) in outcomes.items():
        if row.found[engine] == "-":
            row.found[engine] = kind
    if row.op in ONLY_IN_PTX and outcomes["PTX"][0] == ONLY_IN_PTX[row.op][0]:
        del outcomes["PTX"]
    if len(set(outcomes.values())) > 1 or any(trial.unchecked for trial in trials.values()):
        row.differences.append(str(trials["IR"].sample.case))
        for engine, trial in trials.items():
            said = trial.findings[0].message if trial.findings else trial.unchecked
            row.differences.append(f"  {engine}: {said or 'no finding'}")
    elif not trials["IR"].findings:
        # A pass with no exact run is a blunter one, and only a note tells of that.
        notes = {*trials["PTX"].notes, *trials["alone"].notes}
        row.differences += sorted(notes.difference(trials["IR"].notes))


def drawn_cases(op: Op, dtype: torch.dtype, count: int) -> Iterator[Run]:
    def run(case: Case) -> Trial:
        sample = guarded_sample(op, case, PLATFORM.device)
        return run_sample(op, sample, PLATFORM, effort=Effort.SURE)

    return (partial(run, case) for case in itertools.islice(Schedule(op, dtype, 0), count))


def failing_bundle(file: Path, folder: Path) -> Path:
    """The case in which a search with the IR engine finds the file's `broken` op at fault."""
    kept = folder / f"{file.stem}.kgb"
    if not kept.exists():
        op = modules.load(*targets.discover([f"{file}::broken"]))
        settings = CheckSettings(
            gpu=GPU,
            examples=SEARCHED,
            goes_on=False,
            workloads=False,
            probes=False,
            bundles=folder / file.stem,
        )
        searches = (Search(op, dtype, settings).run() for dtype in op.dtypes)
        failure = next(failure for result in searches for failure in result.failures)
        Path(failure.bundle).rename(kept)
    return kept


def plans_of(ref: OpRef, op: Op, cases: int, folder: Path) -> dict[torch.dtype, list[Run]]:
    """A planted fault gets the case that shows it. Any other op gets its first and last dtype."""
    file = Path(ref.file)
    if file.parent.resolve() != FAULTS.resolve():
        dtypes = (op.dtypes[0], op.dtypes[-1])
        return {dtype: list(drawn_cases(op, dtype, cases)) for dtype in dtypes}
    bundle = read_bundle(failing_bundle(file, folder))
    dtype = bundle.dtype_in(op)
    runs: list[Run] = [partial(rerun, op, bundle, PLATFORM)]
    if op.name == "broken" and bundle.finding.cause is Cause.ROUNDING:
        # Shrinking has moved the case to the judge's threshold, where its random samples decide.
        with PLATFORM.host(op):
            runs = [next(run for run in drawn_cases(op, dtype, SEARCHED) if run().findings)]
    if op.name == "fixed":
        runs += drawn_cases(op, dtype, 2)
    return {dtype: runs}


def rows_of(ref: OpRef, cases: int, folder: Path) -> Iterator[Row]:
    op, stem = modules.load(ref), Path(ref.file).stem
    name = op.name if op.name == stem else f"{stem}::{op.name}"
    if op.gpus and GPU not in op.gpus:
        print(f"{name:<40}does not run on an A100")
        return
    for dtype, runs in plans_of(ref, op, cases, folder).items():
        row = Row(name, dtype_name(dtype))
        kept = folder / f"{name}-{row.dtype}-{len(runs)}.json"
        if kept.exists():
            yield Row(**json.loads(kept.read_text()))
            continue
        with PLATFORM.host(op):
            for run in runs:
                compare(row, run)
        if not row.differences:
            kept.write_text(json.dumps(asdict(row)))
        yield row


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--cases", type=int, default=2, help="for each op and dtype")
    parser.add_argument("--keep", type=Path, help="the ops that agreed there are not run again")
    options = parser.parse_args()
    refs = targets.discover(options.targets)
    if not options.targets:
        refs += targets.discover([str(FAULTS)])
    engines = "".join(f"{engine:<15}" for engine in ENGINES)
    print(f"{'op':<40}{'dtype':<9}{'cases':>6}{'launches':>9}{'same bits':>10}  {engines}")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for ref in refs:
            for row in rows_of(ref, options.cases, folder):
                rows.append(row)
                print(row, *row.differences, sep="\n    ", flush=True)
    differing = [row for row in rows if row.differences]
    cases, launches = sum(row.cases for row in rows), sum(row.launches for row in rows)
    print(f"\n{len(rows) - len(differing)} of {len(rows)} rows agree, in {cases} cases ", end="")
    print(f"and {launches:,} launches of Triton's own PTX")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
