"""Give guard bands to what a wrapper allocates, in Python or in C++."""

from typing import Any

import torch

from kernelgauge.bridge.launch_mode import STACK
from kernelgauge.bridge.memory import mark_unwritten, storage_of
from kernelgauge.bridge.torch.dispatch.mode import PassiveMode
from kernelgauge.bridge.torch.dispatch.operators import flat, is_custom, operator
from kernelgauge.bridge.torch.guard_bands import MADE, GuardBands
from kernelgauge.model.places import users_line


def _is_ordinary(tensor: torch.Tensor) -> bool:
    lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return not (lazy or tensor.is_quantized or tensor.is_nested or storage_of(tensor) is None)


class Banding(PassiveMode):
    def __init__(self, bands: GuardBands) -> None:
        super().__init__()
        self._bands = bands

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_plain = isinstance(op, torch._ops.OpOverload) and set(types) <= {torch.Tensor}
        if not (is_plain and STACK):
            return op(*args, **kwargs)
        if not STACK[-1].takes_bands():
            self._bands.left_one_out = True
            return op(*args, **kwargs)
        about = operator(op)
        if about.name in ("resize", "resize_as") and about.written and _is_ordinary(args[0]):
            return self._resized(op, args, kwargs)
        if about.is_view or (about.written and not is_custom(op)):
            return op(*args, **kwargs)
        given = flat([*args, *kwargs.values()])
        if is_custom(op):
            if self._can_enter(given):
                return self.run_inside(op, args, kwargs, self._bands.device.type)
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        if not (made := flat([result])) or not all(map(_is_ordinary, made)):
            return result
        new_storages = {tensor.untyped_storage() for tensor in made} - set(map(storage_of, given))
        if len(new_storages) < len(made):
            return result  # Copies of tensors that share memory would no longer share it.
        if isinstance(result, list | tuple):
            return type(result)([self._moved(item, about.name) for item in result])
        return self._moved(result, about.name)

    def _resized(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """A storage between bands cannot grow, so a tensor that outgrows one moves to another."""
        tensor: torch.Tensor = args[0]
        old = tensor.untyped_storage()
        with torch._C._DisableTorchDispatch():
            grown = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            grown.set_(old.clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
            op(grown, *args[1:], **kwargs)
        if grown.untyped_storage().nbytes() == old.nbytes():
            return op(*args, **kwargs)
        storage = self._bands.copy(grown, f"{MADE} `resize_`", users_line())
        if storage is None:
            return op(*args, **kwargs)
        before = tensor.detach()
        with torch._C._DisableTorchDispatch():
            tensor.set_(storage, grown.storage_offset(), grown.shape, grown.stride())
        STACK[-1].was_moved(before, tensor)
        return tensor

    def _can_enter(self, given: list[torch.Tensor]) -> bool:
        """Whether a library's operator would run its plain kernel for the bands' device."""
        accelerators = {tensor.device.type for tensor in given} - {"cpu"}
        is_on_that_device = accelerators == {self._bands.device.type} - {"cpu"}
        return bool(given) and is_on_that_device and all(map(_is_ordinary, given))

    def _moved(self, tensor: Any, maker: str) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        storage = self._bands.copy(tensor, f"{MADE} `{maker}`", users_line())
        if storage is None:
            return tensor
        with torch._C._DisableTorchDispatch():
            moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if "empty" in maker:
            mark_unwritten(moved)
        STACK[-1].was_moved(tensor, moved)
        return moved
