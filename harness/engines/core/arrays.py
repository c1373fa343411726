"""Quick helpers for small NumPy arrays."""

from functools import cache, lru_cache

import numpy as np

Shape = tuple[int, ...]


@cache
def ramp(length: int) -> np.ndarray:
    """0, 1, 2 and so on. There is one array of each length, so its views can be recognised."""
    steps = np.arange(length, dtype=np.int32)
    steps.flags.writeable = False
    return steps


def along(vector: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return vector.reshape((1,) * axis + (-1,) + (1,) * (ndim - axis - 1))


@lru_cache(maxsize=4096)
def common_shape(*shapes: Shape) -> Shape:
    return tuple(map(max, *shapes)) if len(shapes) > 1 else shapes[0]


def spread(x: np.ndarray, shape: Shape) -> np.ndarray:
    """`x` repeated to fill `shape`. On small arrays this is far quicker than `broadcast_to`."""
    if x.shape == shape:
        return x
    full = np.empty(shape, x.dtype)
    full[...] = x
    return full
