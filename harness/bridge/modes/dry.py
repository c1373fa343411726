"""Launch modes in which no kernel runs: the full-size dry run, and stubbed launches for timing."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall
from kernelgauge.bridge.launch_mode import CPU, META, STACK, LaunchMode
from kernelgauge.bridge.modes.activation import activate
from kernelgauge.bridge.torch.fake_cuda import placement
from kernelgauge.bridge.tuning.tuner import Tuning, label_of
from kernelgauge.engines.core.engine import Code, Engine
from kernelgauge.engines.core.records import Argument, Buffer, Grid, Pointer, Resolver
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.gpus import Gpu

# Integer tensors up to this size keep their values in a dry run. That covers the indices and
# offsets of a million tokens, at no more than 8 MB a tensor.
SMALL_ELEMENTS = 1 << 20

# Made-up addresses for meta storages: above any real one, aligned as CUDA's, and well apart.
_FIRST_ADDRESS = 1 << 56
_ADDRESS_STEP = 1 << 20


@dataclass(frozen=True, eq=False)
class DryLaunch:
    """A launch that did not run. Its `engine` can survey its `kernel`."""

    name: str
    gpu: Gpu
    engine: Engine[Any]
    grid: Grid
    args: list[Argument]
    resolve: Resolver
    call: KernelCall  # its keywords include the autotuner's config
    config: str | None
    configs: tuple[tuple[str, dict[str, Any]], ...]  # label and keywords of those left by pruning
    specialization: str  # a GPU compiles once for each value of this

    @property
    def kernel(self) -> Code:
        return self.compiled.code

    @property
    def compiled(self) -> CompiledLaunch:
        """The code is compiled on demand, inside the dry run or after it."""
        call = replace(self.call, warmup=True)
        if STACK and isinstance(STACK[-1], DryRun) and STACK[-1].gpu is self.gpu:
            return call.compile(self.gpu)
        with activate(Stubbed(self.gpu, False, META, Tuning())):  # a kernel may ask for its target
            return call.compile(self.gpu)


class Observer(Protocol):
    """Receives the launches, torch ops and host syncs of a dry run as they happen."""

    def launch(self, launch: DryLaunch) -> None: ...

    def op(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Return the result of a torch op, as a rule by calling `run`."""

    def sync(self, what: str) -> None:
        """The host is about to wait for the GPU, through something that is not a torch op."""


def _stays_real(elements: int, dtype: torch.dtype) -> bool:
    return elements <= SMALL_ELEMENTS and not (dtype.is_floating_point or dtype.is_complex)


class DryRun(LaunchMode):
    """GPU tensors are meta tensors, but small integer ones keep their values while they can."""

    watches_addresses = True

    def __init__(self, gpu: Gpu, tuning: Tuning, observer: Observer | None) -> None:
        super().__init__(gpu, True, META, tuning)
        self.launches: list[DryLaunch] = []
        self.observer = observer
        # Real storages whose values are out of date, because a kernel that did not run, or an op on
        # meta tensors, has since written to them.
        self.stale: WeakSet[torch.UntypedStorage] = WeakSet()
        self._placed: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self._by_address: list[Buffer] = []

    def has_values(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and memory.storage_of(tensor) not in self.stale

    def on_host(self, tensor: torch.Tensor) -> bool:
        """Whether it came from `.cpu()`, or from a factory that was given no device."""
        return tensor.is_cpu and placement.on_host(tensor)

    def waits(self, what: str) -> None:
        if self.observer is not None:
            self.observer.sync(what)

    def allocate(
        self, factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        sources = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if "out" in kwargs or factory is torch.from_numpy or any(t.is_meta for t in sources[1:]):
            return factory(*args, **kwargs)
        if sources and factory in (torch.normal, torch.as_tensor, torch.asarray, torch.tensor):
            return factory(*args, **kwargs)
        with torch._C._DisableTorchDispatch():
            probe = factory(*args, **{**kwargs, "device": META})
        on_host = kwargs.get("device") in (None, "cpu") and not sources
        small = probe.numel() <= SMALL_ELEMENTS
        real = _stays_real(probe.numel(), probe.dtype) or (on_host and small)
        return factory(*args, **{**kwargs, "device": CPU if real else META})

    def left_unwritten(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu and (storage := memory.storage_of(tensor)) is not None:
            memory.bytes_of(storage).fill(0)

    def home_of(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.device:
        if tensor.is_cpu and dtype == tensor.dtype and not self.has_values(tensor):
            return CPU  # no copy, so that a kernel still writes to the tensor that it was meant to
        return CPU if self.has_values(tensor) and _stays_real(tensor.numel(), dtype) else META

    def address_of(self, tensor: torch.Tensor) -> int:
        storage = memory.storage_of(tensor)
        if storage is None:
            return tensor.data_ptr()
        return self._place(storage).address + int(tensor.storage_offset()) * tensor.element_size()

    def _place(self, storage: torch.UntypedStorage) -> Buffer:
        if storage not in self._placed or self._placed[storage].nbytes != storage.nbytes():
            last = self._by_address[-1] if self._by_address else None
            end = last.address + last.nbytes if last else _FIRST_ADDRESS
            address = (end // _ADDRESS_STEP + 2) * _ADDRESS_STEP
            self._placed[storage] = Buffer(address, storage.nbytes(), None, fresh=False)
            self._by_address.append(self._placed[storage])
        return self._placed[storage]

    def _resolve(self, address: int) -> Buffer | None:
        at = bisect.bisect_right(self._by_address, address, key=lambda buffer: buffer.address) - 1
        if at >= 0 and address < self._by_address[at].address + self._by_address[at].nbytes:
            return self._by_address[at]
        return None

    def launch(self, call: KernelCall) -> Any:
        try:
            if not call.warmup:
                keep = self.observer.launch if self.observer else self.launches.append
                keep(self._describe(call))
        except (KernelFault, Unsupported) as problem:
            self.fail(problem)
        return call.uncompiled_result()

    def _describe(self, call: KernelCall) -> DryLaunch:
        name, choice = call.name, self.tuner.choice
        candidates = choice.candidates if choice else ()
        if len(candidates) > 1:
            call.compile(self.gpu)  # a config that fails a static assertion is passed over
        real: dict[int, torch.UntypedStorage] = {}
        buffers: dict[torch.UntypedStorage, Buffer] = {}

        def pointer(argument: str, tensor: Any) -> Argument:
            storage = memory.storage_of(tensor) if isinstance(tensor, torch.Tensor) else None
            if storage is None:
                raise Unsupported(f"{argument} of {name} is not a plain tensor")
            if storage not in buffers:
                buffers[storage] = placed = self._place(storage)
                if self.has_values(tensor):
                    values = memory.bytes_of(storage).copy()  # as they are at this launch
                    buffers[storage] = Buffer(placed.address, placed.nbytes, values, False)
                    real[placed.address] = storage
            return memory.view_of(argument, tensor, buffers[storage])

        bound = call.bind(self.gpu)
        grid = bound.grid()
        launch = DryLaunch(
            name=name,
            gpu=self.gpu,
            engine=bound.engine,
            grid=grid,
            args=bound.arguments(pointer),
            resolve=self._resolve,
            call=replace(call, grid=grid),
            config=label_of(choice.config) if choice else None,
            configs=tuple((label_of(config), config.all_kwargs()) for config in candidates),
            specialization=bound.variant(),
        )
        if real:
            self.stale.update(real[at] for at in _written_addresses(launch) if at in real)
        return launch


def _written_addresses(launch: DryLaunch) -> list[int]:
    try:
        written = [launch.args[at] for at in launch.compiled.written_arguments()]
    except Unsupported:
        written = launch.args
    return [arg.buffer.address for arg in written if isinstance(arg, Pointer)]


class Stubbed(LaunchMode):
    """A launch does the work that it would do on the host for a compiled kernel, and no more."""

    def launch(self, call: KernelCall) -> Any:
        call.do_host_work(self.gpu)
        return call.uncompiled_result()
