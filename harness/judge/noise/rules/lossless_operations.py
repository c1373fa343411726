"""An operation that no implementation rounds gets no noise, where integers are judged.

Noise on a whole number plus 8 would make each element a near tie of the cast that follows, and
noise on a product with a power of two would hide how true ties are rounded. A division by any
other number may need no rounding by chance, but a kernel may multiply by its reciprocal instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from kernelgauge.judge.oracle import arithmetic

_SUMS: Final = frozenset({"add", "sub", "rsub"})
_POWERS: Final = frozenset({"exp2", "pow", "ldexp", "reciprocal"})

WITH_LOSSLESS_INPUTS: Final = _SUMS | _POWERS | {"log2", "frexp"}
"""No kernel rearranges these in a way that would round a whole number among their inputs."""


def _are_powers_of_two(values: torch.Tensor) -> bool:
    return bool(((values.frexp().mantissa.abs() == 0.5) | (values == 0)).all())


def lossless_elements(
    name: str,
    args: Sequence[Any],
    wide: Callable[[torch.Tensor], torch.Tensor],
    result: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor | None:
    """The elements of `result` that need no rounding to `dtype`, however they are computed."""

    def values(at: int) -> torch.Tensor:
        given = wide(args[at]) if isinstance(args[at], torch.Tensor) else args[at]
        return torch.as_tensor(given, dtype=torch.float64)

    if result.is_complex() or any(isinstance(arg, list) for arg in args[:1]):
        return None
    if name in _POWERS:
        is_structural = _are_powers_of_two(result)
    elif name == "div":
        is_structural = _are_powers_of_two(values(1))
    elif name == "mul":
        are_whole = not (values(0).frac().any() or values(1).frac().any())
        is_structural = are_whole or _are_powers_of_two(values(0)) or _are_powers_of_two(values(1))
    else:
        is_structural = name in _SUMS or name in arithmetic.CASTS or name == "frexp"
    return result.to(dtype) == result if is_structural else None
