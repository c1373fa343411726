"""Cut a call that is too large to judge at once into slices of its rows."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from kernelgauge.generate.copies import dress_like, map_tensors, tensors
from kernelgauge.model.errors import Unsupported, describe
from kernelgauge.repro.calls.arguments import copied
from kernelgauge.repro.calls.real_call import RealCall
from kernelgauge.trial.calls.returned import result_leaves
from kernelgauge.trial.workloads.cap import BYTES_PER_ELEMENT, Cap

_LEAST_DIFFERENCE: Final = 1e-5  # A product in float32 may be summed in another order for a slice.

Outputs = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class _Rows:
    axis: int
    total: int
    first: int
    count: int

    def __str__(self) -> str:
        return f"[{':, ' * self.axis}{self.first}:{self.first + self.count}]"

    def has_them(self, tensor: torch.Tensor) -> bool:
        return tensor.dim() > self.axis and tensor.shape[self.axis] == self.total

    def of(self, tree: Any, only: Collection[str] | None = None) -> Any:
        """`only` has the paths of the tensors to cut."""

        def cut(path: str, tensor: torch.Tensor) -> torch.Tensor:
            if not self.has_them(tensor) or (only is not None and path not in only):
                return tensor
            return dress_like(tensor.detach().narrow(self.axis, self.first, self.count), tensor)

        return map_tensors(cut, tree)


def _reference_outputs(call: RealCall) -> Outputs:
    inputs, op = copied(call.without_gradients().inputs), call.op
    assert op.reference is not None
    result = op.reference(**inputs)
    return tensors(result_leaves(result, inputs))


def _are_alike(whole: torch.Tensor, part: torch.Tensor) -> bool:
    """This only tells whether the reference treats rows apart. It is no verdict on the kernel."""
    if whole.shape != part.shape or not whole.is_floating_point():
        return torch.equal(whole, part)
    share = max(torch.finfo(whole.dtype).eps / 8, _LEAST_DIFFERENCE)
    whole, part = (each.double().nan_to_num(0, 0, 0) for each in (whole, part))
    return bool((whole - part).norm() <= share * whole.norm())


def _choices(call: RealCall, rows: _Rows) -> list[tuple[str, ...]]:
    """Which inputs may hold the rows. A weight can have their number by chance, if it is square."""
    fitting = {
        path: tensor.dim()
        for path, tensor in tensors(call.inputs).items()
        if rows.has_them(tensor) and not isinstance(tensor, torch.nn.Parameter)
    }
    highest = [path for path, rank in fitting.items() if rank == max(fitting.values())]
    return list(dict.fromkeys(map(tuple, (fitting, highest, highest[:1]))))


def _sliced(call: RealCall, rows: _Rows, whole: Outputs, too_large: str) -> RealCall:
    """The first slice for which the reference gives those rows of its `whole` results."""
    wanted, reasons = rows.of(dict(whole)), []
    for paths in _choices(call, rows):
        part = replace(
            call,
            inputs=copied(rows.of(call.inputs, paths)),
            upstream=rows.of(dict(call.upstream)),
            context=(*call.context, f"the slice {rows} of that call"),
        )
        try:
            own = _reference_outputs(part)
        except Exception as error:
            reasons.append(f"a slice raised {describe(error)}")
            continue
        if all(name in own and _are_alike(wanted[name], own[name]) for name in wanted):
            return part
        reasons.append("its rows depend on each other")
    raise Unsupported(f"{too_large}, and {reasons[0]}")


def _cut_further(call: RealCall, real: Outputs, cap: Cap) -> Iterator[tuple[RealCall, Outputs]]:
    """A single row that is still too large is cut along the next axis, where that can be done."""
    parts = within(call, real, cap)
    try:
        first = next(parts)
    except Unsupported:
        first = call, real
    yield first
    yield from parts


def within(call: RealCall, real: Outputs, cap: Cap) -> Iterator[tuple[RealCall, Outputs]]:
    """The call, or else slices that cover it, each with its part of the `real` outputs.

    The reference must show that each slice has the results of those rows. Raises Unsupported.
    """
    given = [*tensors(call.inputs).values(), *real.values(), *call.upstream.values()]
    largest = max(given, key=torch.Tensor.numel, default=torch.empty(0))
    count = math.ceil(largest.numel() * BYTES_PER_ELEMENT / max(cap.most_bytes, 1))
    if count <= 1:
        yield call, real
        return
    too_large = f"it is too large for {cap}, which --memory-cap raises"
    if call.op.reference is None:
        raise Unsupported(f"{too_large}, and it has no reference to show that rows are apart")
    whole = _reference_outputs(call)
    shape = max(whole.values(), key=torch.Tensor.numel, default=torch.empty(())).shape
    axis = next((at for at, size in enumerate(shape) if size > 1), None)
    if axis is None:
        raise Unsupported(f"{too_large}, and its results have no rows")
    step = max(shape[axis] // count, 1)
    for first in range(0, shape[axis], step):
        rows = _Rows(axis, shape[axis], first, min(step, shape[axis] - first))
        part, its_outputs = _sliced(call, rows, whole, too_large), rows.of(dict(real))
        if count > shape[axis]:
            yield from _cut_further(part, its_outputs, cap)
        else:
            yield part, its_outputs
