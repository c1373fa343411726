"""The search's generators as Hypothesis strategies, for tests of your own.

They shrink toward small sizes, first choices, normal values and contiguous layouts.
"""

from typing import Any, Final, Literal

import torch
from hypothesis import strategies as st

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.make import Make
from kernelgauge.generate.schedule import SPECS
from kernelgauge.generate.sizes import edges
from kernelgauge.generate.values import VALUES
from kernelgauge.model.case import Case, TensorSpec
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds, size
from kernelgauge.trial.platform import Platform

__all__ = ["cases", "sizes", "tensors"]

_SPECS: Final = st.builds(TensorSpec, st.sampled_from(list(VALUES)), st.sampled_from(LAYOUTS))
_SEEDS: Final = st.integers(0, (1 << 32) - 1)


def _as_strategy(given: Any) -> st.SearchStrategy[Any]:
    return given if isinstance(given, st.SearchStrategy) else st.just(given)


def sizes(low: int, high: int, multiple_of: int = 1) -> st.SearchStrategy[int]:
    """Sizes from `low` to `high` inclusive, often an end, a prime or next to a power of two."""
    spec = size(low, high, multiple_of)
    steps = st.integers(spec.low // multiple_of, spec.high // multiple_of)

    def choose(anywhere: int, edge: int, is_edge: int) -> int:
        return edge if is_edge else anywhere * multiple_of

    # Both are always drawn, so that an edge can shrink to a smaller size that is none.
    return st.builds(choose, steps, st.sampled_from(edges(spec)), st.integers(0, 2))


def tensors(
    *shape: int | st.SearchStrategy[int],
    grad: bool = False,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] = torch.float32,
    low: float | None = None,
    high: float | None = None,
    contiguous: bool | Literal["rows"] = False,
    device: torch.device | str = "cpu",
) -> st.SearchStrategy[torch.Tensor]:
    """Tensors as `make.tensor` makes them. Each size, and the dtype, may be a strategy."""

    def build(dims: tuple[int, ...], chosen: torch.dtype, spec: TensorSpec, seed: int) -> Any:
        make = Make(chosen, torch.device(device), 1, (seed,), [spec])
        return make.tensor(*dims, grad=grad, low=low, high=high, contiguous=contiguous)

    dims = st.tuples(*map(_as_strategy, shape))
    return st.builds(build, dims, _as_strategy(dtype), _SPECS, _SEEDS)


def _param(spec: Any) -> st.SearchStrategy[Any]:
    if isinstance(spec, Size):
        return sizes(spec.low, spec.high, spec.multiple_of)
    return st.sampled_from(spec) if isinstance(spec, tuple) else spec


def cases(
    op: Op, *, dtype: torch.dtype | str | None = None, device: torch.device | str = "cpu"
) -> st.SearchStrategy[dict[str, Any]]:
    """Inputs from the builder of a `kg.op`, in `dtype` or in any of the op's."""
    if not isinstance(op, Op):
        raise DeclarationError(f"cases() takes what @kg.op returns, not {op!r}")
    platform = Platform(torch.device(device), op.default_gpu)
    space = st.fixed_dictionaries({name: _param(spec) for name, spec in op.params.items()})

    def is_valid(params: dict[str, Any]) -> bool:
        return holds(op.where, params) and not any(holds(rule.when, params) for rule in op.rejects)

    def inputs(case: Case) -> dict[str, Any]:
        with platform.host(op):
            return build_sample(op, case, platform.device).steps[0]

    dtypes = st.sampled_from(op.dtypes if dtype is None else [parse_dtype(dtype)])
    specs = st.tuples(*[_SPECS] * SPECS)
    return st.builds(Case, space.filter(is_valid), dtypes, _SEEDS, specs).map(inputs)
