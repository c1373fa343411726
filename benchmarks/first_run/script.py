"""What the scripts that use a card have in common: their options, start, report and exit."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NoReturn

import torch

from first_run.machine import is_stand_in
from kernelgauge.exit_codes import ExitCode
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import most_like
from kernelgauge.model.op import OpRef
from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.workers import pool
from kernelgauge.workers.devices import arch_of
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.targets import discover

NO_MEASUREMENT: Final = "NO MEASUREMENT: this shows that the code runs, and nothing of a GPU"
REHEARSAL: Final = "rehearsal"  # the `runtime` of a run file whose times mean nothing
REHEARSAL_RULE: Final = Rule(warm_at_least_s=0, warm_at_most_s=0.01, min_samples=3, max_samples=3)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument("--rehearse", action="store_true", help="be quick, and measure nothing")
    return parser


def is_measurement(options: argparse.Namespace, card: str) -> bool:
    return not (options.rehearse or is_stand_in(card))


def write_result(options: argparse.Namespace, card: str, result: Mapping[str, Any]) -> None:
    if options.out is not None:
        header = {"card": card, "is_measurement": is_measurement(options, card)}
        write_atomically(options.out, json.dumps({**header, **result}, indent=1) + "\n")


def print_card(options: argparse.Namespace, card: str) -> None:
    print(card if is_measurement(options, card) else f"{NO_MEASUREMENT} ({card})", flush=True)


@dataclass(frozen=True)
class Survey:
    card: str
    gpu: str  # the card of the same architecture that the emulator can pass for
    refs: Sequence[OpRef]


def _survey(targets: Sequence[str] | None, emit: pool.Emit) -> Survey | None:
    if not torch.cuda.is_available():
        return None
    refs = [] if targets is None else discover(targets)
    return Survey(torch.cuda.get_device_name(), most_like(arch_of("cuda")), refs)


def survey(targets: Sequence[str] | None) -> Survey:
    """A fork asks, so that this process stays free of CUDA and can fork again. No GPU exits 3."""
    found = pool.run_one(_survey, targets, start=pool.Start.FORK)
    if isinstance(found, Lost):
        raise UsageError(found.message)
    if found is None:
        print("not measured: there is no GPU")
        sys.exit(ExitCode.UNCHECKED)
    return found


def run(main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except (UsageError, ReportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(ExitCode.ERROR)
    except KeyboardInterrupt:
        sys.exit(ExitCode.INTERRUPTED)
