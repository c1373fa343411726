"""Keep what a launch may overwrite, so that it can be examined afterwards as it began."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall, map_arguments

_ALIGNMENT: Final = 256  # bytes: a copy is specialised as its original is


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Torch operators in here are seen by no mode of the user's or of ours, nor by autograd."""
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # `no_grad` takes longer than the rest of a small snapshot.
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        torch._C._set_grad_enabled(was_enabled)


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The elements as integers, each once even if the view is expanded."""
    if 0 in tensor.stride():
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    width = tensor.element_size()
    return tensor.view(memory.SAME_WIDTH_INTEGER.get(width, tensor.dtype))


class LaunchSnapshot:
    """Use it inside `unobserved`. With no `compiled`, each tensor counts as one that is written."""

    def __init__(self, call: KernelCall, compiled: CompiledLaunch | None) -> None:
        self.call, self.compiled = call, compiled
        self.tensors: dict[str, torch.Tensor] = {}
        if compiled is None:
            map_arguments(lambda tensor: self._note(f"tensor {len(self.tensors)}", tensor), call)
            written = list(self.tensors)
        else:
            names: list[Any] = compiled.arguments(self._name_of)
            has_table = compiled.code.makes_pointers
            writes = range(len(names)) if has_table else compiled.written_arguments()
            written = [names[at] for at in sorted(writes) if names[at] in self.tensors]
        self.before = {name: self.tensors[name].clone() for name in written}

    def _note(self, name: str, tensor: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and memory.storage_of(tensor) is not None:
            self.tensors[name] = tensor
        return tensor

    def _name_of(self, name: str, tensor: Any) -> Any:
        self._note(name, tensor)
        return name

    def changed(self, name: str) -> torch.Tensor:
        """A mask of the elements of a written tensor whose bits are not what they were."""
        bits = memory.SAME_WIDTH_INTEGER[self.before[name].element_size()]
        return self.tensors[name].view(bits) != self.before[name].view(bits)

    def restorer(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function that gives a tensor of the launch as it was before, in host memory.

        Of each storage, only the part that the launch's tensors lie in is copied.
        """
        spans = defaultdict(list)
        for tensor in self.tensors.values():
            spans[tensor.untyped_storage()].append(memory.span_of(tensor))
        copies = {}
        for storage, found in spans.items():
            low = min(start for start, _ in found) // _ALIGNMENT * _ALIGNMENT
            copies[storage] = low, memory.copy_to_host(storage, low, max(end for _, end in found))

        def restored(tensor: torch.Tensor) -> torch.Tensor:
            if (storage := memory.storage_of(tensor)) not in copies:
                return tensor
            low, copy = copies[storage]
            offset = tensor.storage_offset() - low // tensor.element_size()
            empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return empty.set_(copy, offset, tensor.shape, tensor.stride())

        for name, before in self.before.items():
            target = _as_bits(restored(self.tensors[name]))
            target.copy_(before.view(target.dtype)[tuple(map(slice, target.shape))])
        return restored
