"""Follow one call through a dry run: its launches, torch ops, allocations and host syncs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.call import BACKWARD, FORWARD
from kernelgauge.generate.build import build_workload
from kernelgauge.generate.copies import tensors
from kernelgauge.measure.costs import torch_ops
from kernelgauge.measure.costs.passes import Passes
from kernelgauge.measure.costs.plan import DryRunPlan, Guess, NeedsValues
from kernelgauge.model.errors import DeclarationError, KernelFault, Unsupported, describe
from kernelgauge.model.places import users_line
from kernelgauge.model.tree import is_under, map_leaves

# Stand-ins for values are real tensors, so only small ones can be made up.
_MOST_MADE_UP = 1 << 24
_SYNC_NAMES = {"_local_scalar_dense": ".item()", "index": "indexing by a mask"}


@dataclass(frozen=True)
class TorchOp:
    name: str
    line: str
    read: list[tuple[int, int]]  # the address of each storage, and the bytes
    written: list[tuple[int, int]]
    flops: int
    dot_flops: int
    operand_bits: int | None  # the width of its narrowest input
    makes_float64: bool


@dataclass
class Pass:
    """What happened in one pass, apart from its launches."""

    torch_ops: list[TorchOp] = field(default_factory=list)
    syncs: list[tuple[str, str]] = field(default_factory=list)  # what, and at which line
    peak: int = 0  # bytes held beyond those at its start
    at_peak: dict[str, int] = field(default_factory=dict)  # by the op that allocated them
    sources: dict[int, int] = field(default_factory=dict)  # bytes it may need to read, by address
    sinks: dict[int, int] = field(default_factory=dict)  # bytes that it delivers
    guessed: bool = False  # it went on with a made-up value


class Tracer:
    """Observes a dry run, and answers requests for values. `records` fills `passes`."""

    def __init__(
        self,
        plan: DryRunPlan,
        on_launch: Callable[[str, bridge.DryLaunch], None] = lambda phase, launch: None,
        records: bool = False,
    ) -> None:
        self.passes: dict[str, Pass] = {}
        self._asked = False  # whether the wrapper asked for a value that the dry run does not have
        self._plan, self._on_launch, self._records = plan, on_launch, records
        self._mode: Any = None
        self._phase = ""  # empty outside the passes that count
        self._answering = False
        self._after_all = False
        self._on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._held: dict[str, int] = {}  # by allocating op, less what was held as the pass began

    @property
    def problem(self) -> Exception | None:
        """What the dry run itself could not do, whatever error the wrapper then made of it."""
        return self._mode and self._mode.problem

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[Passes]:
        """Enter a dry run and build the inputs. Errors that are no fault become Unsupported."""
        plan = self._plan
        with bridge.dry_run(plan.gpu, bridge.Tuning(plan.pick), self) as self._mode:
            try:
                passes = Passes(plan.op, build_workload(plan.op, plan.params, plan.dtype, "meta"))
                self._answering = True
                with torch.enable_grad():
                    yield passes
            except (KernelFault, *bridge.COMPILE_ERRORS):
                raise
            except Exception as error:
                cause = self._mode.problem or error
                if isinstance(cause, Unsupported | DeclarationError):
                    reason = str(cause)
                else:
                    reason = f"the kernel raised {describe(cause)}"
                raise (NeedsValues if self._asked else Unsupported)(reason) from error

    def trace(self, warm: bool = False) -> Passes:
        """With `warm`, an unrecorded call comes first, to fill the caches that a wrapper keeps."""
        with self.dry_run() as passes:
            if warm:
                self.run(passes, counts=False)
            self.run(passes)
        return passes

    def run(self, passes: Passes, counts: bool = True) -> None:
        """Call the kernel, forward and then backward."""
        op = self._plan.op
        call = passes.call()
        with self._during(FORWARD if counts else ""):
            result = call.forward(op.kernel)
        roots = passes.roots(call)
        if self._records and counts:
            mutated = [
                tensor
                for path, tensor in passes.written.items()
                if any(is_under(path, root) for root in op.mutates)
            ]
            self._bound(FORWARD, passes.inputs, (result, mutated))
        if roots is not None:
            with self._during(BACKWARD if counts else ""):
                grads = call.backward(*roots)
            if self._records and counts:
                self._bound(BACKWARD, (passes.inputs, result, roots.upstream), grads)

    @contextlib.contextmanager
    def _during(self, phase: str) -> Iterator[None]:
        self._mode.problem = None  # `select` may have met one
        self._phase, self._held = phase, {}
        if phase:
            self.passes[phase] = Pass()
        try:
            yield
        finally:
            self._phase = ""
        if self._mode.problem is not None:
            raise self._mode.problem  # the wrapper swallowed it

    def _bound(self, phase: str, sources: Any, sinks: Any) -> None:
        for tree, sizes in (
            (sources, self.passes[phase].sources),
            (sinks, self.passes[phase].sinks),
        ):
            for tensor in dict.fromkeys(tensors(tree).values()):
                if size := torch_ops.distinct_bytes(tensor):
                    address = self._address(tensor)
                    sizes[address] = min(
                        sizes.get(address, 0) + size, tensor.untyped_storage().nbytes()
                    )

    def _address(self, tensor: torch.Tensor) -> int:
        return int(self._mode.address_of(tensor) - tensor.storage_offset() * tensor.element_size())

    def launch(self, launch: bridge.DryLaunch) -> None:
        if self._phase:
            self._on_launch(self._phase, launch)

    def sync(self, what: str) -> None:
        if self._phase:
            self.passes[self._phase].syncs.append((what, _users_line()))

    def op(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if op.is_view:
            return run()
        waits = torch_ops.syncs_with_host(op, args, kwargs)
        if waits or _downloads(op, args, kwargs):
            asked = torch_ops.flat(args[1:] if torch_ops.name_of(op) == "index" else args)
            if waits and not all(map(self._is_on_host, asked)):
                self.sync(_SYNC_NAMES.get(torch_ops.name_of(op), str(op.overloadpacket)))
            if self._answering and not all(map(self._mode.has_values, asked)):
                self._asked = True
                if self._plan.guess is not None:
                    return self._make_up(self._plan.guess, op, args, kwargs)
        result = run()
        self._after_all = torch_ops.name_of(op) == "all"
        if self._records:
            self._record(op, args, kwargs, result)
        return result

    def _is_on_host(self, tensor: torch.Tensor) -> bool:
        if tensor.is_meta or tensor.layout != torch.strided:
            return False
        return self._mode.on_host(tensor) or tensor.untyped_storage() in self._on_host

    def _make_up(self, guess: Guess, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._phase:
            self.passes[self._phase].guessed = True
        if torch_ops.name_of(op) in ("equal", "allclose"):
            return guess.all_is_well

        def stand_in(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or self._mode.has_values(leaf):
                return leaf
            if leaf.numel() > _MOST_MADE_UP:
                raise Unsupported(f"{op} needs the values of a large tensor")
            truth = self._after_all == guess.all_is_well
            fill = truth if leaf.dtype == torch.bool else guess.number
            return torch.full(leaf.shape, fill, dtype=leaf.dtype)

        real_args, real_kwargs = map_leaves(stand_in, (args, kwargs))
        return op(*real_args, **real_kwargs)

    def _record(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        inputs = torch_ops.flat([*args, *kwargs.values()])
        outputs = [tensor for tensor in torch_ops.flat([result]) if tensor.layout == torch.strided]
        on_host = bool(inputs) and all(map(self._is_on_host, inputs))
        if on_host and "device" not in kwargs:
            self._on_host.update(tensor.untyped_storage() for tensor in outputs)
            return
        if not self._phase:
            return
        name = str(op.overloadpacket)
        old = {tensor.untyped_storage() for tensor in inputs if tensor.layout == torch.strided}
        for storage in dict.fromkeys(tensor.untyped_storage() for tensor in outputs):
            if storage not in old:
                self._allocate(name, storage)
        read, written = torch_ops.moves(op, args, kwargs, result)
        if written:
            self.passes[self._phase].torch_ops.append(
                TorchOp(
                    name,
                    _users_line(),
                    [(self._address(tensor), size) for tensor, size in read if size],
                    [(self._address(tensor), size) for tensor, size in written],
                    *torch_ops.flops(op, args, kwargs, result),
                    operand_bits=min((8 * arg.element_size() for arg in inputs), default=None),
                    makes_float64=any(tensor.dtype == torch.float64 for tensor in outputs),
                )
            )

    def _allocate(self, name: str, storage: torch.UntypedStorage) -> None:
        self._hold(name, storage.nbytes())
        weakref.finalize(storage, self._hold, name, -storage.nbytes())
        current, held = self.passes[self._phase], sum(self._held.values())
        if held > current.peak:
            current.peak = held
            current.at_peak = {owner: size for owner, size in self._held.items() if size > 0}

    def _hold(self, name: str, size: int) -> None:
        self._held[name] = self._held.get(name, 0) + size


def _downloads(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    return torch_ops.name_of(op) == "_to_copy" and kwargs.get("device") == torch.device("cpu")


def _users_line() -> str:
    """The line of the op's own code that is running now; none for autograd's own formulas."""
    line = users_line(skips_generated=True)
    return f"{Path(line.file).name}:{line.line}" if line else ""
