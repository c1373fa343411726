"""What is kept of a call. Plain records: they travel from the command's processes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SeenTensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    is_float: bool
    is_contiguous: bool
    grad: bool
    on_host: bool
    low: float = 0  # of its finite values, leaving out `padding`
    high: float = 0
    padding: int | None = None  # its one negative integer, among others that are not
    is_sorted: bool = False
    is_distinct: bool = False
    is_distinct_but_zeros: bool = False  # as slots are where 0 pads
    total: int = 0  # of integers
    longest_step: int = 0  # from one integer to the next
    integers: tuple[int, ...] = ()  # all of them, if they are few
    rule: str = ""  # that its floats follow: a key of `tensors.RULES`
    is_binary: bool = False  # it holds only zeros and ones
    is_padded_mask: bool = False  # and each row has ones, and then any zeros
    changed: bool = False  # by the call


@dataclass(frozen=True)
class SeenValue:
    code: str  # Python that makes it
    module: str = ""  # which that code needs imported
    integer: int | None = None
    unknown: str = ""  # its type, if there is no such code


@dataclass(frozen=True)
class SeenGroup:
    """A list, a tuple, a dict or a dataclass."""

    opening: str
    closing: str
    items: tuple[tuple[str, Any], ...]  # each with the code that goes before it, such as `eps=`
    module: str = ""


Seen = SeenTensor | SeenValue | SeenGroup | None
SeenCall = Mapping[str, Seen]  # by parameter


class IdleCall(dict[str, Seen]):
    """A call that launched no Triton kernel, as when it asks for another backend."""


@dataclass(frozen=True)
class SeenLaunch:
    kernel: str
    callers: tuple[str, ...]  # as MODULE:NAME, the innermost first
