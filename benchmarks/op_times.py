"""`kernelgauge bench` for one op, with all its compiling and verifying before any of its timing.

    python benchmarks/op_times.py TARGET [--brief] [--out RUN.json]

Under gpu_run.py it waits in between, until it has the machine to itself.
"""

import argparse
import contextlib
from dataclasses import replace
from statistics import median

from first_run import script, turns
from first_run.compiling import compiling_beside
from first_run.staged_bench import StagedBench

from kernelgauge.bench.plan import INFO, UNCHECKED, BenchSettings
from kernelgauge.bench.scheduler import INTERRUPTED, exit_code
from kernelgauge.exit_codes import ExitCode
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.model.errors import UsageError
from kernelgauge.reports.store.runfile import write_run
from kernelgauge.reports.store.schema import Note, Run
from kernelgauge.workers import pool
from kernelgauge.workers.catalog import read_catalog

# Under this cap a workload is judged in slices, none of which needs the card to itself.
BRIEF_CAP_GIB = 1.0
BRIEF_RULE = Rule(warm_at_most_s=0.3, sample_at_most_s=0.25)


def settings_of(options: argparse.Namespace) -> BenchSettings:
    settings = BenchSettings(device=options.device, targets=(), processes=3, jobs=options.jobs)
    if options.brief:
        settings = replace(settings, sweeps=False, processes=1, memory_cap=BRIEF_CAP_GIB)
        settings = replace(settings, rule=BRIEF_RULE)
    if options.rehearse:
        settings = replace(settings, sweeps=False, processes=1, rule=script.REHEARSAL_RULE)
    return settings


def measure(options: argparse.Namespace) -> Run:
    verified = None
    with turns.until_the_deadline():
        catalog = read_catalog([options.target], options.device, None)
        if catalog.broken:
            raise catalog.broken[0]
        if len(catalog.refs) != 1:
            raise UsageError(f"{options.target} is not one op")
        staged = StagedBench(catalog.refs, settings_of(options), options.brief)
        compiling = compiling_beside(catalog.refs[0], options.jobs)
        with compiling if options.device == "cuda" else contextlib.nullcontext():
            verified = staged.verify()
            if exit_code(verified) is ExitCode.INTERRUPTED:
                raise KeyboardInterrupt
    if verified is None:
        message = "not timed, as its time was up before it had been verified"
        return Run(notes=(Note(level=UNCHECKED, message=message, kind=INTERRUPTED),))
    if exit_code(verified) is ExitCode.INTERRUPTED or not staged.has_something_to_time:
        return verified
    turns.wait_for_turn()
    return staged.time(turns.shared_file("card.pickle"))


def marked_as_no_measurement(run: Run) -> Run:
    """Under another card's name, no report sets these times beside real ones."""
    machine = replace(run.machine, gpu=f"rehearsal on {run.machine.gpu or 'a CPU'}")
    machine = replace(machine, runtime=script.REHEARSAL)
    note = Note(level=INFO, message=script.NO_MEASUREMENT, kind=script.REHEARSAL)
    return replace(run, machine=machine, notes=(note, *run.notes))


def print_run(run: Run, shows_times: bool) -> None:
    for note in run.notes:
        if note.kind != "cuda_graph":
            print(f"{note.level}: {note.message}")
    workload = None
    for timing in (timing for timing in run.timings if timing.clock == "device"):
        if timing.workload != workload:
            print(f"{timing.op} in {timing.dtype}: {(workload := timing.workload)}")
        microseconds = 1e6 * median(map(median, timing.samples))
        figure = f"{microseconds:10.1f} µs  {'; '.join(timing.flags)}" if shows_times else "ran"
        print(f"  {timing.phase:9} {timing.subject:14} {figure}".rstrip())


def main() -> int:
    parser = script.parser_for(__doc__)
    parser.add_argument("target", metavar="TARGET")
    parser.add_argument("--brief", action="store_true", help="one process, and no reference")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--jobs", type=int, default=1, help="cores to use")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    pool.warm_up()
    run = measure(options)
    is_real = script.is_measurement(options, run.machine.gpu)
    run = run if is_real else marked_as_no_measurement(run)
    print_run(run, shows_times=is_real)
    if options.out is not None:
        write_run(run, options.out)
    code = exit_code(run)
    if code is ExitCode.OK and any(turns.GAVE_UP in note.message for note in run.notes):
        return ExitCode.INTERRUPTED  # The next call then tries that baseline again.
    return code


if __name__ == "__main__":
    script.run(main)
