"""Make Triton's front end keep what its lowering would lose: see `ttir.markers`."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

import triton.language as tl
from triton.language.semantic import TritonSemantic

from kernelgauge.engines.ttir.ir import markers

HINTS: Final = ("multiple_of", "max_contiguous", "max_constancy")
_TMA_ALIGNMENT: Final = 16  # bytes
_ATOMICS: Final = ("add", "min", "max", "and", "or", "xor")
# Where each method has the offsets, among the arguments after the descriptor.
_OFFSETS_AT: Final = {
    "descriptor_load": 0,
    "descriptor_store": 1,
    "descriptor_gather": 1,
    "descriptor_scatter": 2,
    **{f"descriptor_atomic_{name}": 1 for name in _ATOMICS},
}
_MARKERS: Final = {
    "descriptor_atomic_min": markers.FLOAT_MINIMUM,
    "descriptor_atomic_max": markers.FLOAT_MAXIMUM,
}

Method = Callable[..., Any]
_REAL: Final[dict[str, Method]] = {
    name: getattr(TritonSemantic, name) for name in (*HINTS, *_OFFSETS_AT, "make_tensor_descriptor")
}


@contextlib.contextmanager
def _replaced(methods: Mapping[str, Method]) -> Iterator[None]:
    try:
        for name, method in methods.items():
            setattr(TritonSemantic, name, method)
        yield
    finally:
        for name in methods:
            setattr(TritonSemantic, name, _REAL[name])


def _line(semantic: Any) -> int:
    match = re.search(r'":(\d+):\d+', str(semantic.builder.get_loc()))
    return int(match[1]) if match else 0


def _with_line(real: Method) -> Method:
    def hint(semantic: Any, x: Any, values: Any) -> Any:
        x.handle.set_attr(markers.HINT_LINE, semantic.builder.get_int32_attr(_line(semantic)))
        return real(semantic, x, values)

    return hint


def _is_aligned(semantic: Any, count: Any, unit: int) -> Any:
    """Whether `count` units of so many bytes keep the alignment."""
    count = semantic.cast(semantic.to_tensor(count), tl.int64)
    spare = semantic.and_(count, semantic.to_tensor(_TMA_ALIGNMENT // unit - 1))
    return semantic.equal(spare, semantic.to_tensor(0))


def _require(semantic: Any, holds: Any, what: str) -> None:
    message = f"{what} is not a multiple of {_TMA_ALIGNMENT} bytes, as TMA requires"
    semantic.builder.create_assert(holds.handle, markers.MISALIGNED + message)


def _make_descriptor(semantic: Any, base: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    descriptor = _REAL["make_tensor_descriptor"](semantic, base, shape, strides, *rest)
    made, unit = "makes a tensor descriptor whose", descriptor.dtype.primitive_bitwidth // 8
    _require(semantic, _is_aligned(semantic, base, 1), f"{made} base")
    for axis, (size, stride) in enumerate(zip(list(shape)[:-1], strides, strict=False)):
        unused = semantic.less_equal(semantic.to_tensor(size), semantic.to_tensor(1))
        holds = semantic.or_(unused, _is_aligned(semantic, stride, unit))
        _require(semantic, holds, f"{made} stride {axis}")
    return descriptor


def _through_descriptor(name: str) -> Method:
    def access(semantic: Any, descriptor: Any, *args: Any, **kwargs: Any) -> Any:
        dtype, real = descriptor.dtype, _REAL[name]
        if name in _MARKERS and dtype in (tl.float16, tl.bfloat16):
            value = args[0]
            marked = semantic.builder.create_extern_elementwise(
                "", "", _MARKERS[name], [value.handle], value.type.to_ir(semantic.builder), False
            )
            real, args = _REAL["descriptor_atomic_add"], (tl.tensor(marked, value.type), *args[1:])
        result = real(semantic, descriptor, *args, **kwargs)
        offsets = args[_OFFSETS_AT[name]]
        inner = offsets if name.endswith(("gather", "scatter")) else list(offsets)[-1]
        holds = _is_aligned(semantic, inner, dtype.primitive_bitwidth // 8)
        _require(semantic, holds, "uses a tensor descriptor at an inner offset that")
        return result

    return access


def annotating(has_tma: bool) -> contextlib.AbstractContextManager[None]:
    """A GPU without TMA turns descriptors into pointers, which need no alignment."""
    methods = {name: _with_line(_REAL[name]) for name in HINTS}
    if has_tma:
        methods |= {name: _through_descriptor(name) for name in _OFFSETS_AT}
        methods["make_tensor_descriptor"] = _make_descriptor
    return _replaced(methods)


def without_hints_on(line: int | None) -> contextlib.AbstractContextManager[None]:
    def unless_there(real: Method) -> Method:
        return lambda semantic, x, values: (
            x if _line(semantic) == line else real(semantic, x, values)
        )

    return _replaced({name: unless_there(_REAL[name]) for name in HINTS})
