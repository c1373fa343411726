"""Whether a card shows the faults that the emulator finds in a pair of hardware twins.

    python benchmarks/card_twins.py tests/inputs/hardware/NAME.py

Each engine searches `broken` and `fixed` alone, with the same seed. A card often hides a race or a
stray read, so a `broken` that passes there is reported and is no failure. Exits 1 if `fixed` fails
on either engine, or `broken` passes in the emulator.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import torch
from first_run import script

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.settings import CheckSettings
from kernelgauge.exit_codes import ExitCode
from kernelgauge.generate.build import build_workload
from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, OpRef, format_params
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage
from kernelgauge.workers import device_lock, pool
from kernelgauge.workers.devices import hide_cards
from kernelgauge.workers.modules import import_as_on, load

EXAMPLES = 24
HANG_S = 30.0  # A kernel that takes this long on the card has hung, and its process is killed.
FAILS, PASSES, UNCHECKED = "fails", "passes", "unchecked"


@dataclass(frozen=True)
class TwinJob:
    ref: OpRef
    settings: CheckSettings
    is_at_workload: bool = False


@dataclass(frozen=True)
class Sighting:
    """What one engine made of one twin."""

    status: str
    kind: str = ""
    message: str = ""
    case: str = ""
    is_from_dry_run: bool = False
    tested_guarantees: bool = True  # One card alone cannot test `any_device`.


def trials_of(runner: CaseRunner) -> Iterator[Trial]:
    yield from runner.guarantee_trials(early=True)
    yield from (trial for trial, _ in runner.trials())
    yield from runner.guarantee_trials(early=False)
    if not runner.platform.is_hardware:  # A dry run is the emulator's work on any machine.
        yield from runner.dry_runs()


def search(op: Op, settings: CheckSettings, emit: pool.Emit) -> Sighting:
    runner, gaps = CaseRunner(op, op.dtypes[0], settings, lambda: emit(None)), []
    untested = set(op.guarantees)
    with runner.platform.host(op):
        for trial in trials_of(runner):
            for finding in triage(op, trial).new:
                case, is_dry = format_params(trial.sample.case.params), not trial.sample.steps
                return Sighting(FAILS, str(finding.kind), finding.message, case, is_dry)
            if trial.unchecked:
                gaps.append(trial.unchecked)
            elif not trial.guarantee_untested:
                untested.discard(trial.sample.case.guarantee)
    if gaps:
        return Sighting(UNCHECKED, message=gaps[0])
    return Sighting(PASSES, tested_guarantees=not untested)


def call_at_workload(op: Op) -> Sighting:
    """For a fault that only a dry run found. No judge fits at this size, but a crash would show."""
    workload, device = op.workloads[0], torch.device("cuda")
    case = format_params(workload.params)
    with device_lock.shared(device):
        inputs = build_workload(op, workload.params, workload.dtypes[0], device)
        try:
            op.kernel(**inputs)
            torch.cuda.synchronize()
        except RuntimeError as error:
            return Sighting(FAILS, str(Kind.CRASH), str(error).partition("\n")[0], case)
    return Sighting(UNCHECKED, message="it ran at its workload, whose values were not judged")


def look(job: TwinJob, emit: pool.Emit) -> Sighting:
    if job.settings.device == "cpu":
        hide_cards()
        import_as_on(job.settings.gpu)
    op = load(job.ref)
    return call_at_workload(op) if job.is_at_workload else search(op, job.settings, emit)


def sighting_of(job: TwinJob) -> Sighting:
    """In a process of its own, since a broken twin may hang or lose the CUDA context."""
    stall_s = HANG_S if job.settings.device == "cuda" else pool.STARTUP_S
    found = pool.run_one(look, job, start=pool.Start.FORK, stall_s=stall_s)
    if isinstance(found, Sighting):
        return found
    if found.key is None or found.kind is Kind.EXCEPTION or found.out_of_memory:
        return Sighting(UNCHECKED, message=found.message)
    return Sighting(FAILS, str(found.kind), found.message)


def conclusion(seen: dict[tuple[str, str], Sighting]) -> tuple[str, ExitCode]:
    if seen["broken", "emulator"].status == PASSES:
        return "the emulator misses the fault", ExitCode.FAILED
    for engine in ("emulator", "card"):
        if seen["fixed", engine].status == FAILS:
            return f"the {engine} fails the fixed twin", ExitCode.FAILED
    if any(found.status == UNCHECKED for key, found in seen.items() if key != ("broken", "card")):
        return "a twin could not be checked", ExitCode.UNCHECKED
    on_card = seen["broken", "card"]
    if on_card.status == UNCHECKED or not on_card.tested_guarantees:
        return "the fault that the emulator finds could not be tested on the card", ExitCode.OK
    verb = "shows" if on_card.status == FAILS else "hides"
    return f"the card {verb} the fault that the emulator finds", ExitCode.OK


def main() -> int:
    parser = script.parser_for(__doc__)
    parser.add_argument("file", help="declares the ops `broken` and `fixed`")
    options = parser.parse_args()
    found = script.survey([options.file])
    refs = {ref.name: ref for ref in found.refs}
    if not refs.keys() >= {"broken", "fixed"}:
        raise UsageError(f"{options.file} must declare the ops `broken` and `fixed`")
    script.print_card(options, found.card)
    is_real = script.is_measurement(options, found.card)

    seen: dict[tuple[str, str], Sighting] = {}
    rows = []
    for name, engine in itertools.product(("broken", "fixed"), ("emulator", "card")):
        examples = 2 if name == "fixed" and not is_real else EXAMPLES
        device = "cuda" if engine == "card" else "cpu"
        settings = CheckSettings(device=device, gpu=found.gpu, examples=examples, is_paired=True)
        job = TwinJob(refs[name], settings)
        sighting = sighting_of(job)
        if engine == "card" and sighting.status == PASSES and is_real:
            if seen[name, "emulator"].is_from_dry_run:
                sighting = sighting_of(replace(job, is_at_workload=True))
        seen[name, engine] = sighting
        rows.append({"twin": name, "engine": engine, **asdict(sighting)})
        script.write_result(options, found.card, {"sightings": rows})
        detail = ": ".join(filter(None, [sighting.kind, sighting.message.partition("\n")[0]]))
        print(f"{name:6} {engine:8} {sighting.status:9} {detail}".rstrip(), flush=True)
    sentence, code = conclusion(seen)
    print(sentence)
    script.write_result(options, found.card, {"sightings": rows, "conclusion": sentence})
    return code


if __name__ == "__main__":
    script.run(main)
