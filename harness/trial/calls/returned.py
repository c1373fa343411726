"""Take apart what a function returns, into the leaves that can be compared."""

import contextlib
from collections.abc import Collection
from enum import Enum
from numbers import Number
from types import SimpleNamespace
from typing import Any, Final

import numpy as np
import torch

from kernelgauge.model.tree import RESULT, leaves

# Leaves of these types are compared with `==`.
PLAIN_VALUES: Final = (str, bytes, type(None), range, Enum, torch.dtype, torch.device)
_DEFINED_IN_PYTHON: Final = 1 << 9  # the flag Py_TPFLAGS_HEAPTYPE


def result_leaves(result: Any, inputs: Any) -> dict[str, Any]:
    """Every leaf by its path, with plain objects opened by their attributes.

    An object among the `inputs` stays closed, since the kernel and the reference share it.
    """
    return _opened(result, RESULT, {id(leaf) for leaf in leaves(inputs).values()})


def _opened(tree: Any, path: str, closed: Collection[int]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, leaf in leaves(tree, path).items():
        attributes = {} if id(leaf) in closed else attributes_of(leaf)
        if attributes:
            found |= _opened(attributes, name, {*closed, id(leaf)})
        else:
            found[name] = leaf
    return found


def attributes_of(leaf: Any) -> dict[str, Any]:
    """Empty unless the attributes are all of the object's state."""
    if isinstance(leaf, (torch.Tensor, Number, *PLAIN_VALUES)):
        return {}
    classes = [base for base in type(leaf).__mro__ if base not in (object, SimpleNamespace)]
    if not all(base.__flags__ & _DEFINED_IN_PYTHON for base in classes):
        return {}
    state = object.__getstate__(leaf)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}


def as_tensor(leaf: Any) -> Any:
    """A number or a NumPy array of numbers as a tensor of its own. Any other leaf as it is."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # torch has no such type
        if isinstance(leaf, np.ndarray):
            return torch.from_numpy(np.array(leaf, order="C"))
        if isinstance(leaf, Number | np.bool_):
            return torch.tensor(leaf)
    return leaf


def can_be_compared(leaf: Any) -> bool:
    """For a leaf that has been through `as_tensor`."""
    if isinstance(leaf, torch.Tensor):
        return not leaf.is_meta
    return isinstance(leaf, PLAIN_VALUES)
