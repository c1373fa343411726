"""Survive a device assert that is not the kernel's, and never blame the kernel for it.

`dispatch.value_checks` prevents most of them. One that gets through ends the CUDA context, so the
worker ends too. The job starts again, and there gets the error that a CPU would have raised.
"""

import contextlib
from collections.abc import Iterator

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import ContextLost, DeclarationError, describe, is_out_of_memory
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, without_addresses
from kernelgauge.workers import isolation


def is_context_lost(device: torch.device) -> bool:
    """This waits for the card, since an assert shows only once its kernel has run."""
    if device.type != "cuda":
        return False
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        if is_out_of_memory(error):  # There was no room to make a context.
            raise
        return True
    return False


def require_context(device: torch.device) -> None:
    """Call this before code that would be blamed for an error of the card's."""
    if is_context_lost(device):
        raise ContextLost("an earlier error on the card has left the CUDA context unusable")


def stops_the_trial(error: BaseException, device: torch.device) -> bool:
    """Whether code that overlooks the errors of an extra run must let this one through."""
    return device.type == "cuda" and (isinstance(error, ContextLost) or is_out_of_memory(error))


@contextlib.contextmanager
def surviving_asserts(device: torch.device, who: str, subject: object) -> Iterator[None]:
    """If the block loses the context, a worker starts again and raises `DeclarationError` here.

    `who` is the code that runs, such as "the reference". `subject` tells this run from its others.
    Outside a worker nothing can start again, and the block's own error goes on.
    """
    if device.type != "cuda":
        yield
        return
    key = without_addresses(f"{who}: {subject}")
    if lost := isolation.loss_at(key):
        raise DeclarationError(lost.message)
    require_context(device)
    try:
        yield
        torch.cuda.synchronize(device)
    except Exception as error:
        if not is_context_lost(device):
            raise
        if isinstance(error, DeclarationError):
            isolation.start_again(key, isolation.Lost(Kind.EXCEPTION, str(error)))
            raise
        message = f"{who} raised: {describe(error)}"
        isolation.start_again(key, isolation.Lost(Kind.EXCEPTION, message))
        raise DeclarationError(message) from error


def losses_to(who: str) -> int:
    """How many of this job's workers have ended under `surviving_asserts` for that code.

    The caller may take another way for them, so the job need not get back to those losses.
    """
    keys = [key for key in isolation.lost_keys() if key.startswith(f"{who}: ")]
    return sum(isolation.loss_at(key) is not None for key in keys)


def guarded_sample(op: Op, case: Case, device: torch.device) -> Sample:
    with surviving_asserts(device, "the builder", (op.name, case)):
        return build_sample(op, case, device)
