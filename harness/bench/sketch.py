"""A few numbers for each tensor, by which two processes can tell how far their results lie apart.

A tensor is cut into pieces, and each piece is projected on a few fixed random vectors. The
projections of two tensors differ by about the norm of the difference, so every element counts.
"""

import functools
import math
from dataclasses import dataclass
from typing import Final

import numpy as np
import torch

from kernelgauge.judge.numerics import as_numbers

_PIECE: Final = 1 << 16
_PIECES_AT_ONCE: Final = 64
_PROJECTIONS: Final = 4
# Another order of summation moves a float32 result by more than one rounding.
_LEAST_ROUNDING: Final = 1e-5


@dataclass(frozen=True, eq=False)
class Sketch:
    shape: tuple[int, ...]
    rounding: float  # the relative size of one step of its type; 0 for integers
    projections: np.ndarray  # a row for each piece
    norms: np.ndarray

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def distance(self, other: "Sketch") -> float:
        """The largest difference in any piece, as a share of its norm or of the mean norm."""
        if (self.shape, self.projections.shape) != (other.shape, other.projections.shape):
            return math.inf
        norms = np.maximum(self.norms, other.norms)
        if not norms.any():
            return 0.0
        apart = np.sqrt(np.square(self.projections - other.projections).mean(axis=1))
        return float((apart / np.maximum(norms, norms.mean())).max())


@functools.cache
def _vectors() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_PIECE, _PROJECTIONS))


def sketch_of(tensor: torch.Tensor) -> Sketch:
    """Sketch a tensor, counting NaN and infinities as zeros."""
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    flat = (dense.dequantize() if dense.is_quantized else dense).flatten()
    rows = [np.zeros((0, _PROJECTIONS + 1))]
    for start in range(0, len(flat), _PIECE * _PIECES_AT_ONCE):
        numbers = as_numbers(flat[start : start + _PIECE * _PIECES_AT_ONCE])
        numbers = numbers.double().flatten().nan_to_num(0, 0, 0)
        length = min(len(numbers), _PIECE)
        pieces = torch.cat([numbers, numbers.new_zeros(-len(numbers) % length)]).view(-1, length)
        projections = pieces @ torch.from_numpy(_vectors()[:length]).to(pieces.device)
        rows.append(torch.cat([projections, pieces.norm(dim=1, keepdim=True)], 1).cpu().numpy())
    table = np.concatenate(rows)
    return Sketch(tuple(tensor.shape), _rounding(flat.dtype), table[:, :-1], table[:, -1])


def _rounding(dtype: torch.dtype) -> float:
    """The relative size of one rounding. Integers and floats of a byte or less must be exact."""
    if (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1:
        return max(torch.finfo(dtype).eps, _LEAST_ROUNDING)
    return 0.0
