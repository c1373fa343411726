"""Run a reference in float64 without its knowing.

The reference sees tensors of the dtypes it asked for, so `finfo`, seeded `rand`, bit casts and
branches on dtype behave as usual. Behind each storage stands a float64 shadow. Every operator is
computed from the shadows, and the visible tensor only gets a rounded copy of the answer.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from kernelgauge.bridge.memory import elements_of
from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.bridge.torch.dispatch.operators import Operator, flat, is_custom, operator
from kernelgauge.bridge.torch.dispatch.value_checks import check_values
from kernelgauge.bridge.torch.fake_cuda.places import place_of, put
from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.sites import SIGNIFICANT_BITS
from kernelgauge.judge.oracle.shadows import WIDER, Shadow, Shadows, has_shadow
from kernelgauge.model.errors import KernelFault, Unsupported, describe, is_out_of_memory
from kernelgauge.model.op import dtype_name

OutsideFloats = list[tuple[torch.UntypedStorage, torch.Tensor]]
"""The storages of floats that came from outside a run, each with a copy of its values."""

_UNWRITTEN: Final = frozenset(
    {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
)
_FILLED: Final = frozenset({"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"})
_NO_ARITHMETIC: Final = _UNWRITTEN | _FILLED | {"set", "resize", "resize_as"}
_PRODUCTS: Final = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_LISTS: Final = (list, tuple)
_DRAWS: Final = ("rand", "normal", "uniform", "bernoulli")  # both sides draw the same values
_BIT_CAST: Final = torch.ops.aten.view.dtype
_REMEMBERED_BIT_CASTS: Final = 4

# The dtypes that an operator returns, by `_signature`. They are learnt by running it once as it was
# called. This is a cache of torch's own rules, and holds nothing about any op or case.
_result_dtypes: dict[tuple[Any, ...], list[torch.dtype]] = {}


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


class _Refused(Exception):
    """An operator raised, and its arguments are as they were before."""


def _attempt(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[torch.Tensor] = ()
) -> Any:
    """Call an operator that may refuse float64. What it wrote to a shadow is replaced later."""
    saved = [(tensor, tensor.clone()) for tensor in written if not has_shadow(tensor)]
    try:
        check_values(func, args, kwargs)
        return func(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        for tensor, before in saved:
            tensor.copy_(before)
        raise _Refused from error


class Oracle(DispatchMode):
    """While active, torch computes in float64. `wide` reads the full-precision values."""

    def __init__(self, casts: BitCasts | None = None) -> None:
        super().__init__()
        self.shadows = Shadows(self.meet_outside)
        self.casts = casts or BitCasts()
        self.outside: OutsideFloats = []
        self.in_backward = False
        self.operators = self.elements = 0  # a measure of the work that is the same in every run
        self.products = 0
        self.not_widened: set[str] = set()  # operators that have no float64 form
        self._gave_bits: deque[torch.Tensor] = deque(maxlen=_REMEMBERED_BIT_CASTS)

    def wide(self, tensor: torch.Tensor) -> torch.Tensor:
        """A float64 view of the shadow. Call it while the mode is not active."""
        return self.shadows.view(tensor) if has_shadow(tensor) else tensor

    def meet_outside(self, storage: torch.UntypedStorage, shadow: Shadow) -> None:
        if storage.device.type == "cpu":  # only there can an exact run follow
            self.outside.append((storage, elements_of(storage, shadow.dtype).clone()))

    def disturb_argument(self, value: Any) -> Any:
        """The oracle itself adds no error, here or in the methods below. A subclass does."""
        return value

    def disturb_scalar(self, value: float) -> float:
        return value

    def disturb_constant(self, tensor: torch.Tensor) -> None:
        """Called with each tensor that is made from Python's numbers."""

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
            with self.again():
                return op.composite(*args, **kwargs)
        if op.is_view or op.name in _NO_ARITHMETIC:
            return self._without_arithmetic(func, op, args, kwargs)
        given = flat([*args, *kwargs.values()] if kwargs else args)
        written: list[torch.Tensor] = []
        if op.written:
            written = flat([args[at] if at < len(args) else kwargs.get(k) for at, k in op.written])
        self.operators += 1
        if op.name in _PRODUCTS:
            self.products += 1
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
        check_values(func, args, kwargs)
        result = func(*args, **kwargs)
        if widens:
            self.not_widened.add(str(func))
        elif op.is_random:
            self.shadows.trust(flat([result]) if op.name.startswith(_DRAWS) else [])
        elif not written and isinstance(result, torch.Tensor) and has_shadow(result):
            return self._from_integers(func, op, args, kwargs, result)
        for tensor in written:
            if has_shadow(tensor):
                self.wide(tensor).copy_(tensor)
            elif tensor.layout == torch.strided:
                self.shadows.drop(tensor.untyped_storage())  # written through a bit cast
        return result

    def _without_arithmetic(
        self, func: Any, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        result = func(*args, **kwargs)
        if func is _BIT_CAST:
            if result.dtype != args[0].dtype and not result.is_meta:
                self._follow_bits(args[0].detach(), result.detach())
        elif op.name == "lift_fresh":  # from `torch.tensor`; NumPy's memory is not resizable
            if result.dtype.itemsize >= 4 and result.untyped_storage().resizable():
                self.shadows.trust([result])
                self.disturb_constant(result)
        elif op.name in _FILLED:
            self.shadows.trust([result])
        elif op.name in _UNWRITTEN and has_shadow(result):
            # With a shadow from the start, any write that bypasses the oracle shows.
            elements_of(result.untyped_storage(), result.dtype).fill_(torch.nan)
            self.shadows.trust([result])
        return result

    def _follow_bits(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """Do for a bit cast in torch what a widened kernel does for its own."""
        if source.device.type != "cpu":
            return
        if dtype_name(source.dtype) in SIGNIFICANT_BITS:
            wide = self.wide(source)
            self._gave_bits.appendleft(wide.clone())
            self.casts.has_lost_bits |= bool(((wide != source) & ~source.isnan()).any())
        format_, storage = dtype_name(result.dtype), result.untyped_storage()
        known = self.shadows.get(storage)
        if format_ not in SIGNIFICANT_BITS or (known and known.dtype == result.dtype):
            return
        shadow = self.shadows.of_storage(storage, result.dtype, is_trusted=True)
        shadow.mirrors = False
        made = self.wide(result)
        origins = [origin.numpy() for origin in self._gave_bits if origin.shape == made.shape]
        values = made.numpy()
        if (widened := self.casts.widened(values, format_, origins, None)) is not values:
            values[...] = widened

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
        return self._narrowed(op, args, wide, result.dtype)

    def _widened(self, op: Operator, args: Sequence[Any], value: Any, targets: Any) -> Any:
        """One argument of an operator. `targets` has the shadows of those that it writes."""
        if isinstance(value, torch.Tensor):
            if id(value) in targets:
                return targets[id(value)]
            if not has_shadow(value):
                return value
            return self.disturb_input(op, args, value, self.shadows.view(value))
        if isinstance(value, float):
            return self.disturb_scalar(value)
        if isinstance(value, _LISTS) and not isinstance(value, torch.Size):
            return [self._widened(op, args, item, targets) for item in value]
        return WIDER.get(value, value) if isinstance(value, torch.dtype) else value

    def _narrowed(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """One result of an operator, as the caller sees it."""
        if dtype not in WIDER or not has_shadow(wide):
            return wide.to(dtype)
        if wide.dtype is not WIDER[dtype]:
            wide = wide.to(WIDER[dtype])
        tensor = self.shadows.visible(self.disturb_result(op, args, wide, dtype), dtype)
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
        targets = {id(tensor): self.wide(tensor) for tensor in written} if written else {}
        wide_args = [self._widened(op, args, value, targets) for value in args]
        if op.name in ("_softmax", "_log_softmax"):
            wide_args[2] = False  # `half_to_float` refuses float64
        wide_kwargs = {k: self._widened(op, args, value, targets) for k, value in kwargs.items()}
        if is_custom(func):  # Which of its kernels runs depends on where its tensors seem to be.
            for tensor, wide in zip(flat(args), flat(wide_args), strict=True):
                put(wide, place_of(tensor))
        if written:
            result = _attempt(func, wide_args, wide_kwargs, written)
            for tensor in filter(has_shadow, written):
                wide = targets[id(tensor)]
                tensor.copy_(wide.copy_(self.disturb_result(op, args, wide, tensor.dtype)))
                self.trace(op, args, tensor)
            visible = {id(targets[id(tensor)]): tensor for tensor in written}
            return _map(lambda item: visible.get(id(item), item), result)

        key = (op, *map(_signature, args), *kwargs, *map(_signature, kwargs.values()))
        if (dtypes := _result_dtypes.get(key)) is None:
            plain = flat([_attempt(func, args, kwargs)])
            dtypes = _result_dtypes[key] = [tensor.dtype for tensor in plain]
        result = _attempt(func, wide_args, wide_kwargs)
        if isinstance(result, torch.Tensor):
            return self._narrowed(op, args, result, dtypes[0])
        if len(dtypes) != len(flat([result])):  # as many results as the values call for
            dtypes = [tensor.dtype for tensor in flat([func(*args, **kwargs)])]
        order = iter(dtypes)

        def narrow(wide: Any) -> Any:
            is_tensor = isinstance(wide, torch.Tensor)
            return self._narrowed(op, args, wide, next(order)) if is_tensor else wide

        return _map(narrow, result)


class QuickProducts(DispatchMode):
    """Half-precision products by way of float32: the same values, 25 times as fast on a CPU."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        op = operator(func)
        if op.name in _PRODUCTS and not op.written:
            if {getattr(arg, "dtype", None) for arg in args} in ({torch.float16}, {torch.bfloat16}):
                return func(*(arg.float() for arg in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))
