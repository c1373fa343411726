"""The two questions that a check puts to a GPU on the emulator's behalf."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Final

import torch

from kernelgauge.check.results import Review
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import Unsupported, UsageError, is_out_of_memory
from kernelgauge.model.findings import SHOWN_BY_ANY_GPU, Cause, Kind
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.status import Failure
from kernelgauge.repro.bundle import Bundle, read_bundle, sample_for
from kernelgauge.repro.replay import rerun
from kernelgauge.trial.calls.on_the_host import watched
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.ranges import require_ranges_fit
from kernelgauge.workers import device_lock
from kernelgauge.workers.scratch import scratch_folder

SCOUTED_CASES: Final = 6  # a small one, a ragged one, the largest, and some drawn ones
_IN_THE_VALUES: Final = (Kind.MISMATCH, Kind.GRADIENT, Kind.PROPERTY, Kind.INPUT_MODIFIED)


def runs_native_code(op: Op, ref: OpRef, dtype: torch.dtype, settings: CheckSettings) -> bool:
    """Whether the first cases of the search do. A faulty declaration is for that to report."""
    platform = Platform(torch.device("cuda"), settings.gpu)

    def samples() -> Iterator[Sample]:
        with contextlib.suppress(UsageError, Unsupported):
            require_ranges_fit(op, ref, dtype, platform, settings.memory_cap)
            for case in itertools.islice(Schedule(op, dtype, settings.seed), SCOUTED_CASES):
                yield build_sample(op, case, platform.device)

    def ask() -> bool:
        return watched(op, samples(), platform).met_native_code

    try:
        with device_lock.shared(platform.device):
            return ask()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    with device_lock.exclusive(platform.device):
        return ask()


def review(
    op: Op,
    failure: Failure,
    content: bytes,
    settings: CheckSettings,
    emulates_extension: bool = False,
) -> Review:
    """Run the very tensors on which the emulator failed. `content` is that of their bundle."""
    platform = Platform(torch.device("cuda"), settings.gpu)
    with device_lock.shared(platform.device):
        return _review(op, failure, content, platform, emulates_extension)


def _review(
    op: Op, failure: Failure, content: bytes, platform: Platform, emulates_extension: bool
) -> Review:
    with scratch_folder() as folder:
        (folder / "bundle").write_bytes(content)
        bundle = read_bundle(folder / "bundle", platform.device)
    if bundle.call or not bundle.sample.steps:
        return Review.CANNOT_TELL
    if not emulates_extension:
        if watched(op, [sample_for(op, bundle, platform.device)], platform).met_native_code:
            return Review.RUNS_NATIVE_CODE
    if not _would_show_on_a_gpu(bundle):
        return Review.CANNOT_SHOW
    trial = rerun(op, bundle, platform)
    kinds = {finding.kind for finding in triage(op, trial).new}
    if not kinds and (trial.unchecked or trial.guarantee_untested):
        return Review.CANNOT_TELL
    if bundle.finding.kind in SHOWN_BY_ANY_GPU or failure.lost_process:
        return (
            Review.FAILS
            if bundle.finding.kind in kinds or trial.kernel.crashed
            else Review.OVERRULES
        )
    return Review.FAILS if kinds else Review.PASSES


def _would_show_on_a_gpu(bundle: Bundle) -> bool:
    # With no reference, only an exact run judges a gradient, and leaves no values to store.
    if bundle.seen.needs_exact_run if bundle.seen else bundle.finding.cause is Cause.LOGIC:
        return False
    return bundle.finding.kind in {*SHOWN_BY_ANY_GPU, *_IN_THE_VALUES, Kind.HANG}
