"""Run a reference in float64 without its knowing.

The reference sees tensors of the dtypes it asked for, so `finfo`, seeded `rand`, bit casts and
branches on dtype behave as usual. Behind each storage stands a float64 shadow. Every operator is
computed from the shadows, and the visible tensor only gets a rounded copy of the answer.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import torch

from kernelgauge.dispatch.mode import DispatchMode
from kernelgauge.dispatch.operators import Operator, flat, operator
from kernelgauge.model.errors import KernelFault, Unsupported, describe, is_out_of_memory

WIDER: Final = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.float64: torch.float64,
    torch.complex64: torch.complex128,
    torch.complex128: torch.complex128,
}
"""Integers and 8-bit floats are missing: their rounding is what the op means."""

_NO_ARITHMETIC: Final = frozenset(
    [
        "empty",
        "empty_like",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
        "zeros",
        "zeros_like",
        "new_zeros",
        "ones",
        "ones_like",
        "new_ones",
        "set",
        "resize",
        "resize_as",
    ]
)

_LISTS: Final = (list, tuple)
_DRAWS: Final = ("rand", "normal", "uniform", "bernoulli")  # both sides draw the same values

# From the base class, since the fake GPU's stand-ins look at their caller each time.
_to: Final = torch._C.TensorBase.to
_is_meta: Final = vars(torch._C.TensorBase)["is_meta"].__get__

# The dtypes that an operator returns, by `_signature`: learnt by running it once as it was called.
_result_dtypes: dict[tuple[Any, ...], list[torch.dtype]] = {}


@dataclass
class Trail:
    """A tensor's part in attention, as the rules of noise have followed it."""

    shift: float = 0.0  # 1 plus the size of what was subtracted to make it, if anything was
    scores: float = 0.0  # it is made of exponentials of scores that were this large
    weights: torch.Tensor | None = None  # it is V, and was multiplied by this P
    drift: torch.Tensor | None = None  # it comes from dP, and dS is off by this


@dataclass
class Shadow:
    memory: torch.Tensor  # float64, with one element for each of the storage's
    dtype: torch.dtype  # of the storage's elements
    computed: bool = False  # arithmetic made it, so an implementation had to round it
    statistic: bool = False  # it comes from reductions alone, like a mean
    forward: bool = True  # it was made before the backward pass
    trail: Trail = field(default_factory=Trail)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, _LISTS) or isinstance(value, torch.Size):
        return change(value)
    items = [_map(change, item) if isinstance(item, _LISTS) else change(item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim() == 0
    if isinstance(value, _LISTS):
        return tuple(map(_signature, value))
    return value if isinstance(value, (bool, torch.dtype)) else type(value)


def has_shadow(tensor: torch.Tensor) -> bool:
    return tensor.dtype in WIDER and tensor.layout == torch.strided and not _is_meta(tensor)


def _is_rounded(values: torch.Tensor) -> bool:
    """Zeros, ones, masks and memory that nobody wrote are not."""
    return bool((values * 16).frac_().abs_().nansum())


class _Refused(Exception):
    """An operator raised, and its arguments are as they were before."""


def _attempt(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[torch.Tensor] = ()
) -> Any:
    """Call an operator that may refuse float64. What it wrote to a shadow is replaced later."""
    saved = [(tensor, tensor.clone()) for tensor in written if not has_shadow(tensor)]
    try:
        return func(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        for tensor, before in saved:
            tensor.copy_(before)
        raise _Refused from error


class Oracle(DispatchMode):
    """While active, torch computes in float64. `wide` reads the full-precision values."""

    audits = True  # whether it keeps `rounded_storages` and `reads_bits`

    def __init__(self) -> None:
        super().__init__()
        # Floats that came from outside the run, already rounded: a cached table, or native code's.
        self.rounded_storages: set[torch.UntypedStorage] = set()
        self.reads_bits = False  # of a float that it computed, which were rounded for that
        self.in_backward = False
        self.operators = self.elements = 0  # a measure of the work that is the same in every run
        self.products = 0
        self.not_widened: set[str] = set()  # operators that have no float64 form
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, Shadow]
        self._shadows = weakref.WeakKeyDictionary()

    def shadow(self, tensor: torch.Tensor) -> Shadow:
        return self.shadow_of(tensor.untyped_storage(), tensor.dtype.to_real())

    def shadow_of(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, *, trusted: bool = False
    ) -> Shadow:
        shadow = self._shadows.get(storage)
        count = storage.nbytes() // dtype.itemsize
        if shadow is None or shadow.dtype != dtype or shadow.memory.numel() != count:
            whole = torch.empty(0, dtype=dtype, device=storage.device).set_(
                storage, 0, (count,), (1,)
            )
            shadow = self._shadows[storage] = Shadow(whole.to(torch.float64, copy=True), dtype)
            if self.audits and not trusted and _is_rounded(shadow.memory):
                self.rounded_storages.add(storage)
        return shadow

    def trust(self, tensors: Iterable[torch.Tensor]) -> None:
        """Their values are exact by definition, as those of an input are."""
        for tensor in filter(has_shadow, tensors):
            self.shadow_of(tensor.untyped_storage(), tensor.dtype.to_real(), trusted=True)

    def wide(self, tensor: torch.Tensor) -> torch.Tensor:
        """A float64 view of the shadow. Call it while the mode is not active."""
        return self._view(tensor) if has_shadow(tensor) else tensor

    def _view(self, tensor: torch.Tensor) -> torch.Tensor:
        memory = self.shadow(tensor).memory
        if tensor.is_complex():
            memory = memory[: len(memory) // 2 * 2].view(torch.complex128)
        view = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else -view if tensor.is_neg() else view

    def disturb_argument(self, value: Any) -> Any:
        """The oracle itself adds no error, here or in the methods below. A subclass does."""
        return value

    def disturb_scalar(self, value: float) -> float:
        return value

    def disturb_input(
        self, op: Operator, args: Sequence[Any], tensor: torch.Tensor, wide: torch.Tensor
    ) -> torch.Tensor:
        return wide

    def disturb_result(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        return wide

    def trace(self, op: Operator, args: Sequence[Any], result: torch.Tensor) -> None:
        """Called with each visible result, for a subclass to note where it came from."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = operator(func), kwargs or {}
        if op.name == "_efficientzerotensor":  # which has no memory to shadow
            op = operator(func := torch.ops.aten.zeros.default)
        if op.composite:  # autograd unfolds these, but not inside a mode or under inference_mode
            with self:
                return op.composite(*args, **kwargs)
        if op.is_view or op.name in _NO_ARITHMETIC:
            return self._without_arithmetic(func, op, args, kwargs)
        given = flat([*args, *kwargs.values()])
        written = flat([args[at] if at < len(args) else kwargs.get(k) for at, k in op.written])
        self.operators += 1
        self.products += op.name in ("mm", "bmm", "addmm", "baddbmm")
        self.elements += max(map(torch.numel, given), default=0)
        floats = any(map(has_shadow, given)) or kwargs.get("dtype") in WIDER
        # An `out=` tensor that is still to be resized has no shadow to write to.
        widens = floats and not op.is_random and all(map(torch.numel, written))
        if widens:
            try:
                return self._in_float64(func, op, args, kwargs, written)
            except _Refused:
                pass  # If the reference is at fault, the call below raises too.
            except Exception as error:
                if isinstance(error, KernelFault | Unsupported) or is_out_of_memory(error):
                    raise
                raise Unsupported(f"the oracle failed on {func} with {describe(error)}") from error
        result = func(*args, **kwargs)
        if widens:
            self.not_widened.add(str(func))
        elif op.is_random:
            self.trust(flat([result]) if op.name.startswith(_DRAWS) else [])
        elif not written and isinstance(result, torch.Tensor) and has_shadow(result):
            return self._from_integers(func, op, args, kwargs, result)
        for tensor in written:
            if has_shadow(tensor):
                self.wide(tensor).copy_(tensor)
            elif tensor.layout == torch.strided:
                self._shadows.pop(tensor.untyped_storage(), None)  # written through a bit cast
        return result

    def _without_arithmetic(
        self, func: Any, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        result = func(*args, **kwargs)
        if op.name == "lift_fresh":  # from `torch.tensor`; NumPy's memory is not resizable
            if result.dtype.itemsize >= 4 and result.untyped_storage().resizable():
                self.trust([result])
        elif self.audits and func is torch.ops.aten.view.dtype and has_shadow(args[0]):
            visible = args[0].detach()
            differs = (self.wide(visible) != visible) & ~visible.isnan()
            self.reads_bits |= result.dtype != visible.dtype and bool(differs.any())
        return result

    def _from_integers(
        self, func: Any, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> torch.Tensor:
        """A float in torch's default dtype, as `arange(n) / n` and `full` give."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            wide = func(*args, **kwargs)
        finally:
            torch.set_default_dtype(default)
        if wide.dtype != WIDER[result.dtype]:
            return result
        tensor = self._show(self.disturb_result(op, args, wide, result.dtype), result.dtype)
        self.trace(op, args, tensor)
        return tensor

    def _in_float64(
        self,
        func: Any,
        op: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: list[torch.Tensor],
    ) -> Any:
        self.trust(written)
        targets = {id(tensor): self.wide(tensor) for tensor in written}

        def widen(value: Any) -> Any:
            if isinstance(value, float):
                return self.disturb_scalar(value)
            if not isinstance(value, torch.Tensor):
                return WIDER.get(value, value) if isinstance(value, torch.dtype) else value
            if id(value) in targets:
                return targets[id(value)]
            if not has_shadow(value):
                return value
            return self.disturb_input(op, args, value, self._view(value))

        wide_args = _map(widen, args)
        if op.name in ("_softmax", "_log_softmax"):
            wide_args = (*wide_args[:2], False)  # `half_to_float` refuses float64
        wide_kwargs = {name: _map(widen, value) for name, value in kwargs.items()}
        if written:
            result = _attempt(func, wide_args, wide_kwargs, written)
            for tensor in filter(has_shadow, written):
                wide = targets[id(tensor)]
                tensor.copy_(wide.copy_(self.disturb_result(op, args, wide, tensor.dtype)))
                self.trace(op, args, tensor)
            visible = {id(targets[id(tensor)]): tensor for tensor in written}
            return _map(lambda item: visible.get(id(item), item), result)

        key = (func, _signature(args), tuple(kwargs), _signature(list(kwargs.values())))
        if (dtypes := _result_dtypes.get(key)) is None:
            dtypes = _result_dtypes[key] = [
                one.dtype for one in flat([_attempt(func, args, kwargs)])
            ]
        result = _attempt(func, wide_args, wide_kwargs)
        if len(dtypes) != len(flat([result])):  # as many results as the values call for
            dtypes = [tensor.dtype for tensor in flat([func(*args, **kwargs)])]
        order = iter(dtypes)

        def narrow(wide: Any) -> Any:
            if not isinstance(wide, torch.Tensor):
                return wide
            dtype = next(order)
            if dtype not in WIDER or not has_shadow(wide):
                return wide.to(dtype)
            if wide.dtype != WIDER[dtype]:
                wide = wide.to(WIDER[dtype])
            tensor = self._show(self.disturb_result(op, args, wide, dtype), dtype)
            self.trace(op, args, tensor)
            return tensor

        return _map(narrow, result)

    def _show(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A tensor of `dtype` that has `wide` for its shadow."""
        tensor = _to(wide, dtype, copy=True)
        if tensor.stride() != wide.stride() or wide.storage_offset() or wide.is_conj():
            wide = torch.empty_like(tensor, dtype=wide.dtype).copy_(wide)
        memory = wide.as_strided((wide.numel(),), (1,))
        if wide.is_complex():
            memory = torch.view_as_real(memory).flatten()
        self._shadows[tensor.untyped_storage()] = Shadow(memory, dtype.to_real())
        return tensor


class QuickProducts(DispatchMode):
    """Half-precision products by way of float32: the same values, 25 times sooner on a CPU."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        op, dtypes = operator(func), {getattr(arg, "dtype", None) for arg in args}
        plain = op.name in ("mm", "bmm", "addmm", "baddbmm") and not op.written
        if plain and dtypes in ({torch.float16}, {torch.bfloat16}):
            return func(*(arg.float() for arg in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))
