"""Lock the card while a call is timed, and detect other processes that use it anyway."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

import torch

from kernelgauge.measure.timing.cuda import CudaClock
from kernelgauge.measure.timing.telemetry import stays_busy
from kernelgauge.workers import device_lock

SHARED_CARD: Final = "another process was using the card"


@dataclass
class Turn:
    was_shared: bool  # final once the turn is over

    @property
    def flags(self) -> tuple[str, ...]:
        return (SHARED_CARD,) if self.was_shared else ()


@functools.cache
def _clock_of(index: int) -> CudaClock:
    return CudaClock()


def cuda_clock() -> CudaClock:
    """The current device's clock. Call this under `card_alone`: a new clock times its own flush."""
    return _clock_of(torch.cuda.current_device())


def _is_used_by_another() -> bool:
    torch.cuda.synchronize()
    return stays_busy(str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))


@contextlib.contextmanager
def card_alone(say: Callable[[str], object] = lambda doing: None) -> Iterator[Turn]:
    """Take a turn on the current device. kernelgauge's other processes wait until it is over."""
    say("waiting for its turn on the card")
    with device_lock.exclusive(torch.device("cuda", torch.cuda.current_device())):
        say("timing")
        turn = Turn(_is_used_by_another())
        yield turn
        turn.was_shared = turn.was_shared or _is_used_by_another()
