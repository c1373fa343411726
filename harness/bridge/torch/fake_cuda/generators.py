"""CUDA's random generators, implemented with CPU generators.

Kernels that draw their own numbers read a seed and an offset from the state, and then advance the
offset. Here the offset is a hash of the CPU generator's state, so it repeats when the generator is
seeded again, and changes when the generator advances.
"""

import zlib
from typing import Any, Self

import numpy as np
import torch

from kernelgauge.bridge.launch_mode import CUDA
from kernelgauge.bridge.torch.fake_cuda.placement import real_device

_STATE_BYTES = 16  # the seed and the offset
_OFFSET_STEP = 4  # CUDA's offsets are multiples of this
_STATES_KEPT = 1024  # 5 KB each; older states cannot be restored

_Real = torch.Generator
_states: dict[int, torch.Tensor] = {}  # the CPU generator's state behind each offset handed out


def _bytes_of(state: torch.Tensor) -> np.ndarray:
    with torch._C._DisableTorchDispatch():
        return state.numpy()


class _CudaState:
    """Mixed into a class whose `_source` is the CPU generator that supplies the numbers."""

    _source: Any

    def get_offset(self) -> int:
        state = _Real.get_state(self._source)
        offset = _OFFSET_STEP * zlib.crc32(_bytes_of(state).data)
        _states[offset] = _states.pop(offset, state)
        if len(_states) > _STATES_KEPT:
            del _states[next(iter(_states))]
        return offset

    def set_offset(self, offset: int) -> Self:
        if offset in _states:
            _Real.set_state(self._source, _states[offset])
        else:
            torch.empty((), device="cpu").uniform_(generator=self._source)
        return self

    def get_state(self) -> torch.Tensor:
        words = np.array([self._source.initial_seed(), self.get_offset()], np.uint64)
        return torch.from_numpy(words.view(np.uint8))

    def set_state(self, state: torch.Tensor) -> Self:
        if state.numel() != _STATE_BYTES:
            _Real.set_state(self._source, state)
            return self
        seed, offset = map(int, _bytes_of(state).view(np.uint64))
        if seed != self._source.initial_seed():
            self._source.manual_seed(seed)
        return self.set_offset(offset)


class _DefaultGenerator(_CudaState):
    """Shares its numbers with `torch.default_generator`, so that `torch.manual_seed` seeds it."""

    _source = torch.default_generator
    device = CUDA

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


class _CudaGenerator(_CudaState, torch.Generator):
    device = CUDA

    @property
    def _source(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), _Real.get_state(self)

    def __setstate__(self, state: torch.Tensor) -> None:  # type: ignore[override]
        self.set_state(state)


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Real)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _Real(device) if real_device(device) is device else _CudaGenerator()


class Generator(metaclass=_AnyGenerator):
    """Stands for the class `torch.Generator`."""


DEFAULT_GENERATOR = _DefaultGenerator()
