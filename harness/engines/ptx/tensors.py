"""The global memory of one launch, as the native machine is told of it."""

import struct
from collections.abc import Sequence
from typing import Final, Protocol

import numpy as np

from kernelgauge.engines.core.memory import NOWHERE, Memory, Region, Storage
from kernelgauge.engines.core.records import Argument, Buffer, Pointer, Resolver, Touched
from kernelgauge.engines.ptx.decode.scope import parameter_offsets
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.library import native_machine
from kernelgauge.engines.ptx.records import AccessMode, StorageLayout
from kernelgauge.engines.ptx.variables import aligned_bytes, pointer_to_bytes
from kernelgauge.model.errors import KernelFault, NoMemory

_LONGEST_STRING: Final = 4096
_GRID_WORKSPACE_BYTES: Final = 8  # a size, and the counter of the grid's barrier


class ExactHooks(Protocol):
    """What an exact run adds to a launch."""

    @property
    def state(self) -> int:
        """The address of the native ExactRun."""

    @property
    def constants(self) -> np.ndarray:
        """The program's constants, with their shadows."""

    @property
    def parameter_shadows(self) -> np.ndarray | None:
        """A float64 for each 2 bytes of the parameters."""

    def shadows(self, pointer: Pointer) -> tuple[np.ndarray, int] | None:
        """A float64 for each element of the pointer's whole buffer, and an element's size."""


def bytes_of_argument(argument: Argument, size: int) -> bytes:
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, float):
        with np.errstate(over="ignore"):
            return np.array(argument, f"<f{size}").tobytes()
    if isinstance(argument, Pointer):
        return struct.pack("<Q", argument.buffer.address + argument.offset)
    return (int(argument or 0) % (1 << 8 * size)).to_bytes(size, "little")


def _unwritten_size(storage: Storage) -> int:
    """The size of the elements in which the UNWRITTEN word can be told from data, or 0."""
    pointer = storage.regions[0].pointer
    if not storage.buffer.fresh:
        return 0
    if pointer.itemsize == 1 or pointer.dtype in ("int16", "uint16"):
        return 4
    return min(pointer.itemsize, 8)


class LaunchTensors:
    def __init__(
        self,
        kernel: PtxKernel,
        args: Sequence[Argument],
        resolve: Resolver | None,
        exact: ExactHooks | None,
    ) -> None:
        sizes = kernel.parameter_sizes
        if len(args) < len(sizes):
            raise ValueError(f"{kernel.name} takes {len(sizes)} arguments, not {len(args)}")
        self._kernel, self._resolve, self._exact = kernel, resolve, exact
        self._machine = 0
        self._numbers: dict[Storage, int] = {}
        self._arrays: list[np.ndarray] = []  # The machine has their addresses.
        self.memory = Memory(None)
        self.raised: BaseException | None = None  # by `resolve`, while the machine was running
        *offsets, end = parameter_offsets(kernel.function.parameters)
        self.parameters = aligned_bytes(end + -end % 8)
        self.parameter_regions = np.zeros(end // 8 + 1, np.uint32)
        for at, argument in enumerate(args):
            region = self.memory.add(argument).index if isinstance(argument, Pointer) else NOWHERE
            if at < len(sizes):
                data = bytes_of_argument(argument, sizes[at])
                if len(data) != sizes[at]:
                    raise ValueError(f"parameter {at} of {kernel.name} has {sizes[at]} bytes")
                self.parameters[offsets[at] : offsets[at] + sizes[at]] = np.frombuffer(data, "u1")
                self.parameter_regions[offsets[at] // 8] |= region
        self.parameter_region = self.memory.add(pointer_to_bytes("parameters", self.parameters))

    def add_grid_workspace(self) -> int:
        workspace = pointer_to_bytes("the grid's barrier", aligned_bytes(_GRID_WORKSPACE_BYTES))
        return self.memory.add(workspace).pointer.buffer.address

    def attach(self, machine: int) -> None:
        self._machine = machine
        layouts: dict[Storage, StorageLayout] = {}
        for region in self.memory.regions:
            if region.storage not in layouts:
                layouts[region.storage] = self._layout_of(region.storage)
            self._announce(region, layouts[region.storage])

    def _announce(self, region: Region, layout: StorageLayout) -> None:
        number = self._numbers.setdefault(region.storage, len(self._numbers))
        add_region = native_machine().ptx_add_region
        if not add_region(self._machine, region.index, number, layout, region.low, region.high):
            raise NoMemory(f"there is too little memory to emulate {self._kernel.name}")

    def _layout_of(self, storage: Storage) -> StorageLayout:
        buffer, first = storage.buffer, storage.regions[0]
        spans = {(region.low, region.high) for region in storage.regions if region.dense}
        low = min(max(0, min(region.low for region in storage.regions)), buffer.nbytes)
        high = max(low, min(max(region.high for region in storage.regions), buffer.nbytes))
        layout = StorageLayout(buffer.address, storage.data.ctypes.data, buffer.nbytes, low, high)
        if (low, high) not in spans:
            self._arrays.append(storage.allowed())
            layout.allowed = storage.allowed().ctypes.data
        layout.holds_raw_bytes = first.pointer.itemsize == 1
        if self._exact is None:
            layout.unwritten_size = _unwritten_size(storage)
        elif shadows := self._shadows_of(first, self._exact):
            self._arrays.append(shadows[0])
            layout.shadows, layout.shadow_step = shadows[0].ctypes.data, shadows[1]
        return layout

    def _shadows_of(self, region: Region, exact: ExactHooks) -> tuple[np.ndarray, int] | None:
        if region is self.parameter_region:
            given = exact.parameter_shadows
            shadows = None if given is None else (np.resize(given, self.parameters.size // 2), 2)
        else:
            shadows = exact.shadows(region.pointer) if region.index != NOWHERE else None
        if shadows and len(shadows[0]) < region.storage.buffer.nbytes // shadows[1]:
            raise ValueError(f"{region.name} has too few shadows")
        return shadows

    def resolve(self, address: int, is_accessed: int) -> int:
        """The machine calls this, and no exception may pass through it. See `Resolve` there."""
        try:
            return 1 + self._add_holder(address, bool(is_accessed))
        except BaseException as error:
            self.raised = error
            return 0

    def _add_holder(self, address: int, is_accessed: bool) -> int:
        found: Buffer | Pointer | None = self._kernel.variables.holder(address)
        if found is None and self._resolve is not None and address != 0:
            try:
                found = self._resolve(address)
            except KernelFault:
                if is_accessed:
                    raise
        if found is None:
            return NOWHERE
        region = self.memory.add_resolved(found)
        self._announce(region, self._layout_of(region.storage))
        return region.index

    def string_at(self, address: int) -> str | None:
        """The C string at an address, if it lies in a variable of the module or in a tensor."""
        holder = self._kernel.variables.holder(address)
        for buffer in [holder.buffer] if holder else [storage.buffer for storage in self._numbers]:
            start = address - buffer.address
            if buffer.data is not None and 0 <= start < buffer.nbytes:
                text = buffer.data[start : start + _LONGEST_STRING].tobytes()
                return text.partition(b"\0")[0].decode(errors="replace")
        return None

    def touched(self, runs: np.ndarray, *, writes: bool) -> list[Touched]:
        """The machine's log, as one record for each instruction, storage and length."""
        runs = runs[(runs["mode"] & AccessMode.WRITES != 0) == writes]
        runs = runs[runs["storage"] != self._numbers[self.parameter_region.storage]]
        keys = np.stack([runs["instruction"], runs["storage"], runs["length"]])
        order = np.lexsort(keys[::-1])
        changes = np.flatnonzero(np.diff(keys[:, order]).any(0)) + 1
        storages, records = list(self._numbers), []
        for group in np.split(runs[order], changes) if len(runs) else ():
            first = group[0]
            storage, length = storages[first["storage"]], int(first["length"])
            size = storage.regions[0].pointer.itemsize
            starts = group["offset"].astype(np.int64)
            record = Touched(
                source=self._kernel.program.steps[first["instruction"]].source,
                address=storage.buffer.address,
                starts=starts // size,
                length=-(-length // size),
                programs=group["block"].astype(np.int64),
                itemsize=size,
                is_atomic=bool(first["mode"] & AccessMode.ATOMIC),
            )
            records.append(record)
        return records
