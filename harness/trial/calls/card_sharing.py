"""Run a trial on a card that other workers use too, so that their memory decides no verdict."""

import gc
from collections.abc import Callable

import torch

from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import is_out_of_memory
from kernelgauge.trial.calls.kernel_run import unchecked_for
from kernelgauge.trial.records import Trial
from kernelgauge.workers import device_lock


def taking_turns(device: torch.device, case: Case, run: Callable[[], Trial]) -> Trial:
    """`run` builds and judges the case. If memory runs out, it runs again with the card alone."""
    with device_lock.shared(device):
        trial = _attempt(case, run)
    if device.type != "cuda" or not trial.out_of_memory:
        return trial
    del trial
    gc.collect()  # The error's traceback ties the first try's tensors into a cycle.
    with device_lock.exclusive(device):
        return _attempt(case, run)


def _attempt(case: Case, run: Callable[[], Trial]) -> Trial:
    try:
        return run()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return unchecked_for(Trial(Sample(case, [])), error)
