"""The bases of `torch.cuda.Stream` and `torch.cuda.Event`, on torch's generic classes."""

from typing import Any, Self

from torch._C import Event, Stream

from stand_in_card.library import card

_CUDA = 1  # as a c10::DeviceType


def _initialize() -> None:
    import torch.cuda

    torch.cuda._lazy_init()


class StreamBase(Stream):
    priority = 0

    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **fields: Any) -> Self:
        _initialize()
        if stream_ptr is not None:
            fields = dict(
                stream_id=stream_ptr, device_index=card.current_device(), device_type=_CUDA
            )
        if fields:
            return super().__new__(cls, **fields)
        return super().__new__(cls, "cuda")

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class EventBase(Event):
    def __new__(cls, enable_timing: bool, **ignored: bool) -> Self:
        _initialize()
        event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        event._is_timed = enable_timing
        return event

    def elapsed_time(self, end: "EventBase") -> float:
        """torch's generic method refuses an event of a subclass."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return card.milliseconds_between(self.event_id, end.event_id)

    @property
    def cuda_event(self) -> int:
        return self.event_id


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    card.set_device(device_index)
    card.set_stream(device_index, stream_id)


BINDINGS = {
    "_CudaStreamBase": StreamBase,
    "_CudaEventBase": EventBase,
    "_cuda_getCurrentRawStream": lambda device: card.current_stream(device),
    "_cuda_getCurrentStream": lambda device: (card.current_stream(device), device, _CUDA),
    "_cuda_getDefaultStream": lambda device: (0, device, _CUDA),
    "_cuda_setStream": _set_stream,
}
