"""A launch mode in which kernels do nothing, to learn what a result owes to them."""

import contextlib
from collections.abc import Iterator
from typing import Any, Final

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import KernelCall
from kernelgauge.bridge.launch_mode import LaunchMode
from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.torch.dispatch.mode import PassiveMode
from kernelgauge.bridge.torch.dispatch.operators import flat
from kernelgauge.bridge.tuning.tuner import Tuning
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu

# `torch.empty` fills floats with this. It is finite, so that zero times it is zero, and unlikely to
# be a right result by chance. Integers are filled with zeros, which are safe as indices.
_BLANK: Final = 0.7317


class TooManyLaunches(BaseException):
    """The host loops, waiting for a skipped kernel. A user's `except Exception` cannot catch it."""


class Skipping(LaunchMode):
    def __init__(self, *args: Any, most_launches: int) -> None:
        super().__init__(*args)
        self._most_launches = most_launches
        self.launches = 0
        self.unwritten: set[torch.UntypedStorage] = set()  # what the kernels could have written
        self.is_missed = False  # the host may have read some of that

    def left_unwritten(self, tensor: torch.Tensor) -> None:
        if memory.storage_of(tensor) is not None and not tensor.is_meta:
            with torch._C._DisableTorchDispatch():
                tensor.detach().fill_(_BLANK if tensor.is_floating_point() else 0)

    def has_values(self, tensor: torch.Tensor) -> bool:
        """This is asked before a read that is no torch operator, such as `tolist`."""
        self.is_missed |= self.holds_unwritten([tensor])
        return True

    def launch(self, call: KernelCall) -> Any:
        if call.warmup:
            return call.uncompiled_result()
        self.launches += 1
        if self.launches > self._most_launches:
            raise TooManyLaunches
        compiled = call.compile(self.gpu)
        args: list[Any] = compiled.arguments(lambda _, tensor: tensor)
        for at in compiled.written_arguments():
            if isinstance(args[at], torch.Tensor):
                if (storage := memory.storage_of(args[at])) is not None:
                    self.unwritten.add(storage)
        return compiled.result()

    def holds_unwritten(self, tensors: list[torch.Tensor]) -> bool:
        return any(memory.storage_of(tensor) in self.unwritten for tensor in tensors)


class Reads(PassiveMode):
    """Tells the launch mode when a torch operator is given memory that a kernel would have set."""

    def __init__(self, mode: Skipping) -> None:
        super().__init__()
        self._mode = mode

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        mode, kwargs = self._mode, kwargs or {}
        mode.is_missed |= mode.holds_unwritten(flat([*args, *kwargs.values()]))
        before = mode.launches
        result = op(*args, **kwargs)
        mode.is_missed |= mode.launches > before  # The body of a custom operator is not watched.
        return result


@contextlib.contextmanager
def skipping_launches(
    device: torch.device, gpu: str | None, tuning: Tuning, most_launches: int
) -> Iterator[Skipping]:
    """Like `session`, but no kernel runs. With `gpu=None`, host code sees a plain CPU."""
    fakes_cuda = gpu is not None and device.type != "cuda"
    card = find_gpu(gpu or DEFAULT_GPU)
    with activate(Skipping(card, fakes_cuda, device, tuning, most_launches=most_launches)) as mode:
        yield mode
