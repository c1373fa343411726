"""Everything that needs a GPU, from a bare checkout, with no tox, no build and no network.

    python benchmarks/gpu_run.py [STAGE...] [--ops NAME...] [--out DIR] [--resume FILE]

One call ends within `--limit`. It runs pieces in the order of their value, and keeps all results in
one archive, DIR/gpu-run.zip. The next call goes on from that archive, which may be on another
machine. Exits 3 while pieces are left, and then 1 if any did not pass. See docs/first-gpu-run.md.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from first_run import machine, summary
from first_run.archive import ArchiveError
from first_run.plan import NEED_A_CARD, OPS, STAGES, TWINS, Piece, Plan
from first_run.progress import Progress, resume
from first_run.records import Attempt, CallInfo, Outcome, Setting
from first_run.rounds import Rounds
from first_run.turns import INTERRUPTED

ARCHIVE = "gpu-run.zip"
LEAST_LIMIT_S = 30
LINES_SHOWN = 8


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    add("--ops", nargs="+", metavar="NAME", help="only these bundled ops or hardware twins")
    add("--out", type=Path, default=Path("gpu-results"), metavar="DIR", help=f"gets {ARCHIVE}")
    add("--resume", type=Path, metavar="FILE", help="an earlier archive, which is only read")
    add("--wheels", type=Path, default=machine.ROOT / "wheels", help="has missing dependencies")
    add("--limit", type=float, default=510, help="seconds for this call")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="cores to use")
    add("--again", action="store_true", help="also run the pieces that have finished")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu needs no GPU")
    add("--rehearse", action="store_true", help="use tiny workloads, and measure nothing")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no stage is named {', '.join(sorted(unknown))}")
    if unknown := set(options.ops or ()) - {*OPS, *TWINS}:
        parser.error(f"no bundled op or hardware twin is named {', '.join(sorted(unknown))}")
    if not LEAST_LIMIT_S <= options.limit < math.inf:
        parser.error(f"--limit must be a number of seconds from {LEAST_LIMIT_S}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def describe_call(options: argparse.Namespace, environment: dict[str, str]) -> CallInfo:
    found = machine.describe(options.device, environment)
    if options.device == "cpu":
        setting = Setting.CPU_REHEARSAL if options.rehearse else Setting.CPU
    elif options.rehearse or machine.is_stand_in(found["card"]):
        setting = Setting.REHEARSAL
    else:
        setting = Setting.CARD
    started = datetime.now(UTC).isoformat(timespec="milliseconds")
    return CallInfo(started, machine.code_digest(), machine.commit(), setting, found)


def chosen_pieces(options: argparse.Namespace, setting: Setting, folder: Path) -> list[Piece]:
    stages = set(options.stages or STAGES)
    if not setting.has_card and (left_out := [name for name in NEED_A_CARD if name in stages]):
        print(f"These stages need a GPU, and are left out: {', '.join(left_out)}.")
        stages -= set(left_out)
    if "kernel_speed" in stages:  # It reads the times that `bench` has measured.
        stages.add("bench")
    names = list(dict.fromkeys(options.ops or (*OPS, *TWINS)))
    pieces = Plan(setting, options.jobs, folder).pieces(names)
    return [piece for piece in pieces if piece.stage in stages]


def exit_code(progress: Progress, names: list[str]) -> int:
    if not names or any(map(progress.is_left, names)):
        return 3
    return int(any(progress.outcomes(name)[-1] is not Outcome.PASSED for name in names))


def run_call(options: argparse.Namespace, scratch: Path) -> int:
    started, target = time.monotonic(), options.out / ARCHIVE
    progress = resume(options.resume, target)
    environment = machine.install(scratch / "site", options.wheels)
    progress.calls.append(call := describe_call(options, environment))
    (scratch / "ops").mkdir()
    pieces = chosen_pieces(options, call.setting, scratch / "ops")
    names = [piece.name for piece in pieces]

    def save() -> None:
        progress.write(target, summary.summary_of(progress, names))

    def report(attempt: Attempt) -> None:
        save()
        title = f"== {attempt.piece}: {attempt.outcome}"
        print(title, *attempt.lines[-LINES_SHOWN:], sep="\n", flush=True)

    span = started, started + options.limit
    rounds = Rounds(pieces, progress, environment, scratch / "pieces", options.jobs, span, report)
    rounds.to_repeat = set(names if options.again else ())

    def interrupt(*_: object) -> None:
        rounds.is_interrupted = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)
    save()
    print(summary.label_of(call), *summary.what_is_rerun(progress, names), sep="\n", flush=True)
    rounds.run()
    print("", summary.label_of(call), *summary.status_lines(progress, names), sep="\n")
    print(f"All results are in {target}. Start with its summary.md.")
    if any(map(progress.is_left, names)):
        print("To go on, run this again with the same --out, or with --resume and that file.")
    return INTERRUPTED if rounds.is_interrupted else exit_code(progress, names)


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-run-", ignore_cleanup_errors=True) as scratch:
            return run_call(options, Path(scratch))
    except (ArchiveError, machine.MachineError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:  # No piece has started yet.
        return INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
