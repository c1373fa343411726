"""One dry run on the way up a size: its launches, the memory that it takes, and how it ended."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.call import BACKWARD
from kernelgauge.engines.core.engine import Code, Engine
from kernelgauge.engines.core.records import Argument, Grid, Pointer, Resolver
from kernelgauge.generate.copies import tensors
from kernelgauge.measure.costs import torch_ops
from kernelgauge.measure.costs.plan import DryRunPlan, NeedsValues
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import (
    DeclarationError,
    KernelFault,
    Unsupported,
    is_out_of_memory,
    raised_at,
)
from kernelgauge.model.gpus import GPUS

_LONGEST_QUOTE: Final = 100  # characters of a wrapper's error
# With these errors a builder turns a size down. Any other may be due to the meta tensors.
_CHECKS: Final = (ValueError, AssertionError)


@dataclass(frozen=True, eq=False)
class BareLaunch:
    """A launch without its tensors, which would otherwise count as memory in use."""

    engine: Engine[Any]
    kernel: Code
    grid: Grid
    args: list[Argument]
    resolve: Resolver
    configs: int
    sizes: tuple[int, ...]  # the grid, the integer arguments and the bytes of each tensor

    def covers(self, other: "BareLaunch") -> bool:
        """Whether it runs the same kernel as `other`, with no size smaller."""
        if self.kernel is not other.kernel or len(self.sizes) != len(other.sizes):
            return False
        return all(own >= theirs for own, theirs in zip(self.sizes, other.sizes, strict=True))


def _sizes_in(data: bytes) -> list[int]:
    """The types in a parameter are not known, so each 4 bytes count as one unsigned size."""
    return [int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4)]


def _bare(launch: bridge.DryLaunch) -> BareLaunch:
    sizes = [*launch.grid, *launch.engine.block_sizes]
    for arg in launch.args:
        if isinstance(arg, Pointer):
            sizes.append(arg.buffer.nbytes)
        elif isinstance(arg, bytes):
            sizes += _sizes_in(arg)
        else:
            sizes.append(abs(arg) if isinstance(arg, int) else 0)
    configs = len(launch.configs)
    return BareLaunch(
        launch.engine, launch.kernel, launch.grid, launch.args, launch.resolve, configs, (*sizes,)
    )


@dataclass
class Rung:
    launches: list[BareLaunch] = field(default_factory=list)
    peak_bytes: int = 0  # the inputs, and what the forward and backward pass hold at once
    fits: bool = True
    refusal: str = ""  # the error with which the op refused the size, as a clause
    unknown: str = ""  # why the dry run could not be followed to its end
    operators: int = 0  # torch's operators and launches, the builder's included
    builder_seconds: float = 0.0

    @property
    def is_whole(self) -> bool:
        return not (self.refusal or self.unknown)


class _RungTracer(Tracer):
    def __init__(self, plan: DryRunPlan) -> None:
        super().__init__(plan, self._keep)
        self.rung = Rung()
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._live_bytes = 0
        self._is_built = False
        self.forward_launches = 0

    def follow(self) -> None:
        started = time.process_time()
        with self.dry_run() as passes:
            self.rung.builder_seconds = time.process_time() - started
            self._is_built = True
            for tensor in tensors(passes.inputs).values():
                self._count(tensor)
            self.run(passes)

    def _keep(self, phase: str, launch: bridge.DryLaunch) -> None:
        self.rung.operators += 1
        self.rung.launches.append(_bare(launch))
        if phase != BACKWARD:
            self.forward_launches = len(self.rung.launches)

    def op(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        self.rung.operators += 1
        if op.is_view or not self._is_built:
            return run()
        result = super().op(op, args, kwargs, run)
        for tensor in torch_ops.flat([result]):
            self._count(tensor)
        return result

    def _count(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or (storage := tensor.untyped_storage()) in self._counted:
            return
        self._counted.add(storage)
        self._live_bytes += storage.nbytes()
        self.rung.peak_bytes = max(self.rung.peak_bytes, self._live_bytes)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, nbytes: int) -> None:
        self._live_bytes -= nbytes


def trace_rung(plan: DryRunPlan) -> Rung:
    """Make one dry run, without surveying its launches. Errors are recorded and not raised."""
    tracer = _RungTracer(plan)
    rung = tracer.rung
    try:
        tracer.follow()
    except bridge.COMPILE_ERRORS:
        rung.refusal = "a kernel does not compile"
    except (KernelFault, NeedsValues) as error:
        rung.unknown = str(error)
    except Unsupported as error:
        cause = error.__cause__
        is_ours = isinstance(cause, Unsupported | DeclarationError | NotImplementedError)
        if isinstance(cause, DeclarationError) and isinstance(cause.__cause__, _CHECKS):
            rung.refusal = f"the builder {_raises(cause.__cause__)}"
        elif cause is None or is_ours or is_out_of_memory(cause) or tracer.problem:
            rung.unknown = str(error)
        else:
            rung.refusal = f"the op {_raises(cause)}"
    if rung.refusal:
        # A forward pass that has returned stands, whatever the backward pass refuses.
        del rung.launches[tracer.forward_launches if BACKWARD in tracer.passes else 0 :]
    rung.fits = rung.peak_bytes <= GPUS[plan.gpu].memory
    return rung


def _raises(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[:_LONGEST_QUOTE]}..."
    return f"raises {type(error).__name__} ({text or raised_at(error)})"
