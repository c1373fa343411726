"""Run a command with stand-in CUDA cards visible to it and to all its subprocesses.

The cards are host memory behind a CPU build of torch. They show that code runs, and say nothing
of hardware. README.md, beside this file, lists what they model.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from build import CannotBuild, TorchIsForGpus, built_library

_HERE = Path(__file__).resolve().parent
_MOST_CARDS = 8
_MOST_GIB = 256


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cards", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument(
        "--memory",
        type=float,
        default=8.0,
        metavar="GIB",
        help="of each card, shared by all the processes (default: 8)",
    )
    parser.add_argument(
        "--or-real",
        action="store_true",
        help="if torch is built for GPUs, run the command with the real cards, or with none",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    arguments = parser.parse_args()
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if not arguments.command:
        parser.error("give a command to run, such as: pytest -m gpu")
    if not 1 <= arguments.cards <= _MOST_CARDS:
        parser.error(f"--cards must be from 1 to {_MOST_CARDS}")
    if not 0 < arguments.memory <= _MOST_GIB:
        parser.error(f"--memory must be above 0 and at most {_MOST_GIB}")
    return arguments


def _prepended(variable: str, *folders: Path) -> str:
    entries = [str(folder) for folder in folders]
    if os.environ.get(variable):
        entries += [
            entry for entry in os.environ[variable].split(os.pathsep) if entry not in entries
        ]
    return os.pathsep.join(entries)


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Return the command's exit code, in a shell's terms."""
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        print(f"run.py: error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    # A terminal sends Ctrl-C to the command too, and the command decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for passed_on in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(passed_on, lambda number, frame: process.send_signal(number))
    code = process.wait()
    return code if code >= 0 else 128 - code


def main() -> int:
    arguments = _parse_arguments()
    try:
        library = built_library()
    except (CannotBuild, OSError) as error:
        if arguments.or_real and isinstance(error, TorchIsForGpus):
            print("run.py: torch is built for GPUs, so there is no stand-in card", file=sys.stderr)
            return _run(arguments.command, dict(os.environ))
        print(f"run.py: error: {error}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="stand-in-card-", ignore_cleanup_errors=True) as ledger:
        for card in range(arguments.cards):
            Path(ledger, str(card)).mkdir()
        environment = {
            **os.environ,
            "PATH": _prepended("PATH", _HERE / "bin", Path(sys.executable).parent),
            "PYTHONPATH": _prepended("PYTHONPATH", _HERE / "site"),
            "STAND_IN_CARD_LIBRARY": str(library),
            "STAND_IN_CARD_COUNT": str(arguments.cards),
            "STAND_IN_CARD_BYTES": str(int(arguments.memory * 2**30)),
            "STAND_IN_CARD_LEDGER": ledger,
            "KERNELGAUGE_LOCK_DIR": ledger,  # Another run's cards have the same uuids.
        }
        return _run(arguments.command, environment)


if __name__ == "__main__":
    sys.exit(main())
