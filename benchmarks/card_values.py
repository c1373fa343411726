"""The emulator's values against a card's, on the same samples.

    python benchmarks/card_values.py TARGET [--examples N] [--dtype D]

For each output it gives the share of elements whose bits are equal, and the largest distance: in
units of the last place, and as a share of the allowance. Each side is also judged on its own, and
only a finding there exits 1, since two right results may lie two allowances apart.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from first_run import script

from kernelgauge.exit_codes import ExitCode
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.generate.schedule import Schedule
from kernelgauge.judge.evidence import Evidence, family
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.numerics import as_numbers, distance, ulp
from kernelgauge.model.case import Sample
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op, OpRef, dtype_name, format_params
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import run_trial
from kernelgauge.trial.triage import required_rejection, triage
from kernelgauge.workers import device_lock, isolation, pool
from kernelgauge.workers.devices import hide_cards
from kernelgauge.workers.modules import import_as_on, load
from kernelgauge.workers.scratch import scratch_folder

EMULATION_S = 45.0  # No case is begun after this long, which leaves the card time to compile.
MOST_STEPS = 2  # Later steps of an optimiser would start from states that already differ.


@dataclass(frozen=True)
class ValuesJob:
    ref: OpRef
    gpu: str  # that the emulator passes for
    options: argparse.Namespace
    folder: Path  # in which the emulator's process leaves a file for each case


@dataclass(frozen=True)
class Agreement:
    """Of one output in one case, or of all of them together."""

    elements: int = 0
    equal: int = 0  # elements whose bits are the same, or that are NaN on both sides
    ulps: float = 0.0  # the largest distance, in spacings of the dtype at the larger value
    allowances: float = 0.0  # the largest distance over the allowance

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.elements + other.elements,
            self.equal + other.equal,
            max(self.ulps, other.ulps),
            max(self.allowances, other.allowances),
        )


def agreement(on_card: torch.Tensor, emulated: torch.Tensor, allowed: torch.Tensor) -> Agreement:
    first, second = as_numbers(on_card).flatten(), as_numbers(emulated).flatten()
    apart = distance(first, second)
    equal = apart == 0
    if first.is_floating_point():
        equal &= (first.signbit() == second.signbit()) | first.isnan()
    larger = torch.maximum(first.abs(), second.abs()).double().nan_to_num(0)
    in_ulps = apart / ulp(larger, on_card.dtype.to_real())
    in_allowances = (apart / allowed.flatten()).nan_to_num(0, torch.inf)
    return Agreement(len(first), int(equal.sum()), float(in_ulps.max()), float(in_allowances.max()))


def judged(op: Op, sample: Sample, platform: Platform) -> Trial:
    """Evidence with no margin so far has the whole allowance worked out."""
    with platform.host(op):
        return run_trial(op, sample, platform, effort=Effort.SURE, so_far=Evidence())


def verdict_of(op: Op, trial: Trial) -> dict[str, Any]:
    findings = [f"{finding.kind}: {finding.message}" for finding in triage(op, trial).new]
    margin = max((seen.margin for seen in trial.outputs.comparisons.values()), default=0.0)
    return {"findings": findings, "unchecked": trial.unchecked, "margin": margin}


def short_op(ref: OpRef) -> Op:
    op = load(ref)
    return replace(op, steps=min(op.steps, MOST_STEPS))


def emulated_trials(op: Op, job: ValuesJob) -> Iterator[Trial]:
    """By default in the first workload's dtype, whose compiled kernels `bench` needs too."""
    dtype = (op.workloads[0].dtypes if op.workloads else op.dtypes)[0]
    schedule = Schedule(op, parse_dtype(job.options.dtype or dtype), 0)
    platform = Platform(torch.device("cpu"), job.gpu).emulating(exact_dot=True)
    for case in (case for case in schedule if not required_rejection(op, case.params)):
        with platform.host(op):
            sample = build_sample(op, case, platform.device)
        trial = judged(op, sample, platform)
        # A deep op then gets values that it can bear.
        schedule.learn((), 0, trial.reference.products)
        yield trial


def emulate(job: ValuesJob, emit: pool.Emit) -> None:
    started = time.monotonic()
    hide_cards()
    import_as_on(job.gpu)
    op = short_op(job.ref)
    for at, trial in enumerate(itertools.islice(emulated_trials(op, job), job.options.examples)):
        values = tensors(trial.outputs.values[-1]) if trial.outputs.values else {}
        allowed = {name: seen.allowed for name, seen in trial.outputs.comparisons.items()}
        saved = trial.sample, values, allowed, trial.configs, verdict_of(op, trial)
        torch.save(saved, job.folder / f"{at:06}.pt")
        emit(None)
        if time.monotonic() - started > EMULATION_S:
            break


def run_on_card(job: ValuesJob, emit: pool.Emit) -> None:
    op, platform = short_op(job.ref), Platform(torch.device("cuda"), job.gpu)
    for file in sorted(job.folder.glob("*.pt")):
        sample, emulated, allowed, configs, verdict = torch.load(file, weights_only=False)
        with device_lock.shared(platform.device):
            inputs = private_copy((sample.steps, sample.earlier, sample.upstream), platform.device)
            trial = judged(op, Sample(sample.case, *inputs, sample.specs), platform)
        outputs = {}
        for name, values in tensors(
            trial.outputs.values[-1] if trial.outputs.values else {}
        ).items():
            if name in allowed and emulated[name].shape == values.shape:
                outputs[name] = agreement(values.cpu(), emulated[name], allowed[name])
        row = {"case": format_params(sample.case.params), "dtype": dtype_name(sample.case.dtype)}
        row |= {"emulator": verdict, "card": verdict_of(op, trial), "outputs": outputs}
        emit((file.name, row | {"same_configs": configs == trial.configs}))


def totals_of(rows: list[dict[str, Any]]) -> dict[str, Agreement]:
    totals: dict[str, Agreement] = {}
    for row in rows:
        for name, found in row["outputs"].items():
            totals[family(name)] = totals.get(family(name), Agreement()) + found
    return totals


def report(rows: list[dict[str, Any]], options: argparse.Namespace, card: str) -> ExitCode:
    totals = totals_of(rows)
    code = ExitCode.OK if totals else ExitCode.UNCHECKED
    print(f"{f'{len(rows)} cases':36} {'equal bits':>10} {'most ulp':>10} {'of allowance':>13}")
    for name, total in totals.items():
        figures = (
            f"{total.equal / total.elements:10.3%} {total.ulps:10.3g} {total.allowances:13.3g}"
        )
        print(f"{name:36} {figures}")
    for row, side in itertools.product(rows, ("emulator", "card")):
        if findings := row[side]["findings"]:
            print(f"the {side} fails {row['case']}: {findings[0]}")
            code = ExitCode.FAILED
        elif reason := row[side]["unchecked"]:
            print(f"the {side} left {row['case']} unchecked: {reason}")
            code = ExitCode.worst([code, ExitCode.UNCHECKED])
    cases = [row | {"outputs": {k: asdict(v) for k, v in row["outputs"].items()}} for row in rows]
    outputs = {name: asdict(total) for name, total in totals.items()}
    script.write_result(options, card, {"outputs": outputs, "cases": cases})
    return code


def main() -> int:
    parser = script.parser_for(__doc__)
    parser.add_argument("target", metavar="TARGET")
    parser.add_argument("--examples", type=int, default=6, help="the most cases to run")
    parser.add_argument("--dtype", help="by default, that of the first workload")
    options = parser.parse_args()
    if options.examples < 1:
        parser.error("--examples must be at least 1")
    if options.rehearse:
        options.examples = min(options.examples, 2)
    found = script.survey([options.target])
    if len(found.refs) != 1:
        raise UsageError(f"{options.target} is not one op")
    script.print_card(options, found.card)

    rows: dict[str, dict[str, Any]] = {}  # by file, since a worker that was lost starts again
    codes = []

    def hear(job: ValuesJob, message: object) -> None:
        if isinstance(message, tuple):
            rows[message[0]] = message[1]

    try:
        with scratch_folder() as folder:
            job = ValuesJob(found.refs[0], found.gpu, options, folder)
            for work in (emulate, run_on_card):
                lost = pool.run_one(work, job, start=pool.Start.FORK, on_progress=hear)
                if isinstance(lost, isolation.Lost):
                    print(f"{work.__name__} did not finish: {lost.message}")
                    codes.append(ExitCode.ERROR)
    except KeyboardInterrupt:
        codes.append(ExitCode.INTERRUPTED)
    return ExitCode.worst([*codes, report(list(rows.values()), options, found.card)])


if __name__ == "__main__":
    script.run(main)
