"""Run each launch on a GPU in the emulator first, on copies of its arguments in host memory.

This serves an op that cannot be emulated as a whole, such as one that also calls CUDA C++. Its
Triton kernels still get the checks of bounds and races. The values that count are the GPU's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import KernelCall, map_arguments
from kernelgauge.bridge.launch_mode import CPU
from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.modes.emulated import EmulatedSession, Emulation
from kernelgauge.bridge.modes.native import NativeSession
from kernelgauge.bridge.modes.sessions import Launch
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import SHOWN_BY_ANY_GPU, Kind

_MOST_BYTES: Final = 32 << 20  # of one launch's arguments, which keeps it to seconds


class _TooLarge(Exception):
    pass


def _on_the_host(call: KernelCall) -> KernelCall:
    copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage not in copies:
            if sum(other.nbytes() for other in (*copies, storage)) > _MOST_BYTES:
                raise _TooLarge
            copies[storage] = memory.copy_to_host(storage)
        empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
        return empty.set_(copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    torch.cuda.synchronize()
    return map_arguments(copied, call)


class MirroredSession(NativeSession):
    def __init__(self, *args: Any, waived: Mapping[Kind, str]) -> None:
        super().__init__(*args)
        self.waived = waived

    def launch(self, call: KernelCall) -> Any:
        is_due = not (call.warmup or torch.cuda.is_current_stream_capturing())
        emulated = self._emulated(call) if is_due else None
        compiled = super().launch(call)
        if emulated is not None:
            self.launches[-1] = replace(
                self.launches[-1],
                lines=emulated.lines,
                lines_reached=emulated.lines_reached,
                call_lines=emulated.call_lines,
            )
        return compiled

    def _emulated(self, call: KernelCall) -> Launch | None:
        """None if the emulator cannot run the launch. The GPU then shows whether it is at fault."""
        emulation, tuning = Emulation(waived=self.waived), self.tuner.tuning.for_inner_mode()
        session = EmulatedSession(self.gpu, False, CPU, tuning, emulation=emulation)
        try:
            with torch._C._DisableTorchDispatch():
                on_host = _on_the_host(call)
                with activate(session):
                    # A table of addresses points into the GPU's memory, which the copies lack.
                    if on_host.compile(self.gpu).code.makes_pointers:
                        return None
                    session.launch(on_host)
        except KernelFault as fault:
            if fault.kind not in SHOWN_BY_ANY_GPU:
                self.fail(fault)
            return None
        except Exception:
            return None
        self.waived_faults |= session.waived_faults
        return session.launches[-1]
