"""Find out whether a launch has turned finite values into NaN or infinity.

A sum over each tensor that it may write clears most launches. The others are run again by the
engine, on copies, which tells a value that the launch made from a mask and from one it was given.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall
from kernelgauge.bridge.launch_mode import LaunchMode, LaunchWatcher
from kernelgauge.bridge.modes.snapshots import LaunchSnapshot, unobserved
from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.engine import failures_as_unsupported
from kernelgauge.engines.core.origins import origin_of_non_finite, with_shadow
from kernelgauge.engines.core.records import Argument, Buffer, LaunchOptions
from kernelgauge.engines.core.sites import Rounder
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind, SourceLine

_REMEMBERED: Final = 1024  # launches that were found to be harmless
_MOST_EXACT_ELEMENTS: Final = 1 << 22  # of one tensor, since an exact run is never cut short
_PACKED: Final = (getattr(torch, "float4_e2m1fn_x2", None),)  # These have only finite values.


@dataclass(frozen=True)
class _Counts:
    nan: int
    positive: int  # infinities
    negative: int

    @classmethod
    def of(cls, tensor: torch.Tensor, among: torch.Tensor | None = None) -> "_Counts":
        """Elements that nobody wrote are left out."""
        values = _numbers(tensor)
        counted = ~values.isfinite() if among is None else ~values.isfinite() & among
        if counted.any() and (unwritten := memory.unwritten(tensor)) is not None:
            counted &= ~unwritten
        found = values[counted]
        return cls(int(found.isnan().sum()), int((found > 0).sum()), int((found < 0).sum()))

    @property
    def total(self) -> int:
        return self.nan + self.positive + self.negative

    @property
    def is_beyond_a_mask(self) -> bool:
        return bool(self.nan or self.positive)

    def __str__(self) -> str:
        kinds = {"NaN": self.nan, "inf": self.positive, "-inf": self.negative}
        return " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)


def _has_floats(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype not in _PACKED


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.element_size() == 1 else tensor


def _is_clear(tensor: torch.Tensor) -> bool:
    """A sum is the quickest test. One that overflows only costs a closer look."""
    wide = torch.float32 if tensor.dtype == torch.float16 else None
    return math.isfinite(_numbers(tensor).sum(dtype=wide).item())


@dataclass(frozen=True)
class Finiteness:
    """What is known of a launch that was not found to make a NaN or an infinity."""

    gap: str = ""  # why that could not be ruled out
    given: str = ""  # the argument whose NaN or infinity it passed on


class NonFiniteSearch:
    """It remembers harmless launches, so that a kernel that writes masks is emulated only once."""

    def __init__(self) -> None:
        self._harmless: dict[Hashable, Finiteness] = {}
        self._keeps_old_values: set[Hashable] = set()

    def before(self, mode: LaunchMode, snapshot: LaunchSnapshot) -> Finiteness:
        """Call this before the launch. Raises KernelFault.

        No snapshot covers what a table of addresses points to, so such a launch is run twice.
        """
        if snapshot.compiled is None or not snapshot.compiled.code.makes_pointers:
            return Finiteness()
        if mode.native:
            return Finiteness("it reaches memory through a table of addresses")
        try:
            _follow(mode, snapshot, 0.0)
        except Unsupported as error:
            return Finiteness(f"it reaches memory through a table of addresses, and {error}")
        return Finiteness()

    def after(self, mode: LaunchMode, snapshot: LaunchSnapshot) -> Finiteness:
        """Call this after the launch. Raises KernelFault."""
        new: dict[str, _Counts] = {}
        unchanged = []
        for name in snapshot.before:
            tensor = snapshot.tensors[name]
            if _has_floats(tensor) and not _is_clear(tensor):
                if (counts := _Counts.of(tensor, snapshot.changed(name))).total:
                    new[name] = counts
                else:
                    unchanged.append(tensor)
        if not new:
            if unchanged:
                self._rule_out_rewriting(mode, snapshot, unchanged)
            return Finiteness()
        old = {
            name: _Counts.of(tensor)
            for name, tensor in (snapshot.tensors | snapshot.before).items()
            if _has_floats(tensor) and not _is_clear(tensor)
        }
        key = (snapshot.compiled and snapshot.compiled.code, *new.items(), None, *old.items())
        if key not in self._harmless:
            if len(self._harmless) == _REMEMBERED:
                del self._harmless[next(iter(self._harmless))]
            self._harmless[key] = _examined(mode, snapshot, new, old)
        return self._harmless[key]

    def _rule_out_rewriting(
        self, mode: LaunchMode, snapshot: LaunchSnapshot, tensors: list[torch.Tensor]
    ) -> None:
        """A GPU reuses memory, so a launch may write its NaN over that of one that was not watched.

        If the values turn out to be left from before, this kernel is not emulated for that again.
        """
        code = snapshot.compiled and snapshot.compiled.code
        if code not in self._keeps_old_values and any(_Counts.of(each).total for each in tensors):
            with contextlib.suppress(Unsupported):  # No finite element has been lost, at least.
                _follow(mode, snapshot, 0.0)
            self._keeps_old_values.add(code)


def _examined(
    mode: LaunchMode, snapshot: LaunchSnapshot, new: dict[str, _Counts], old: dict[str, _Counts]
) -> Finiteness:
    name = max(new, key=lambda name: new[name].is_beyond_a_mask)
    tensor = snapshot.tensors[name]
    outcome = f"{name} has {new[name]} among {tensor.numel():,} elements"
    given = next((name for name, counts in old.items() if counts.is_beyond_a_mask), "")
    lost = (~_numbers(tensor).isfinite() & snapshot.changed(name)).flatten()
    reason = "no operation in it made them when it was emulated"
    try:
        passes_on = _follow(mode, snapshot, int(lost.byte().argmax()) / len(lost))
        if passes_on and (given or not new[name].nan):
            return Finiteness(given=given if new[name].is_beyond_a_mask else "")
    except Unsupported as error:
        reason = str(error)
    except KernelFault as fault:
        message = f"{fault.message}. Afterwards {outcome}"
        subject = fault.argument or name
        raise KernelFault(
            fault.kind, message, fault.source, fault.program, subject, fault.offset
        ) from None
    if given or not new[name].is_beyond_a_mask:
        return Finiteness(f"it stores values that are not finite, of unknown origin: {reason}")
    message = f"{snapshot.call.name} was given no NaN and no inf, and afterwards {outcome}"
    if source := _origin_in_exact_run(mode, snapshot, name):
        raise KernelFault(Kind.NON_FINITE, f"{message}. It starts here", source, argument=name)
    raise KernelFault(Kind.NON_FINITE, f"{message}. The line is not known: {reason}", argument=name)


def _private_buffer(storage: torch.UntypedStorage) -> Buffer:
    data = memory.bytes_of(storage).copy()
    return with_shadow(Buffer(storage.data_ptr(), storage.nbytes(), data, fresh=False))


class _Repeat:
    """The launch once more, on copies in host memory. Raises Unsupported."""

    def __init__(self, mode: LaunchMode, snapshot: LaunchSnapshot) -> None:
        if (compiled := snapshot.compiled) is None:
            raise Unsupported("the emulator cannot read its code")
        self.engine, self.restored = compiled.engine, snapshot.restorer()
        buffers: dict[torch.UntypedStorage, Buffer] = {}

        def pointer(name: str, tensor: Any) -> Argument:
            if name not in snapshot.tensors:
                return int(tensor.data_ptr())
            copy = self.restored(tensor)
            if (storage := copy.untyped_storage()) not in buffers:
                buffers[storage] = with_shadow(replace(memory.buffer_of(storage), fresh=False))
            return memory.view_of(name, copy, buffers[storage])

        options = LaunchOptions(
            audits=False,
            waived=frozenset({*mode.waived, Kind.DEVICE_ASSERT}),
            multiprocessors=mode.gpu.multiprocessors,
        )
        self.grid, resolve = compiled.grid(), memory.AddressResolver(_private_buffer)
        self.launch = (compiled.code, self.grid, compiled.arguments(pointer), resolve, options)


def _follow(mode: LaunchMode, snapshot: LaunchSnapshot, share: float) -> bool:
    """`share` says how far into its tensor the first suspect element lies."""
    with failures_as_unsupported():
        repeat = _Repeat(mode, snapshot)
        return repeat.engine.follow_non_finite(*repeat.launch, share * math.prod(repeat.grid))


def _origin_in_exact_run(
    mode: LaunchMode, snapshot: LaunchSnapshot, name: str
) -> SourceLine | None:
    def run(rounder: Rounder) -> int:
        repeat = _Repeat(mode, snapshot)
        with np.errstate(all="ignore"):
            repeat.engine.run_exactly(*repeat.launch, BitCasts(rounder))
        return _Counts.of(repeat.restored(snapshot.tensors[name])).total

    if max(tensor.numel() for tensor in snapshot.tensors.values()) > _MOST_EXACT_ELEMENTS:
        return None
    try:
        return origin_of_non_finite(run)
    except Exception:  # The search for a line must never lose the finding.
        return None


class NonFiniteWatcher(LaunchWatcher):
    """Makes a NaN or an infinity a fault of the launch that made it."""

    def __init__(self) -> None:
        self._search = NonFiniteSearch()

    @contextlib.contextmanager
    def around(
        self, mode: LaunchMode, call: KernelCall, compiled: CompiledLaunch | None
    ) -> Iterator[None]:
        with unobserved():
            snapshot = LaunchSnapshot(call, compiled)
            gap = self._search.before(mode, snapshot).gap
        yield
        with unobserved():
            gap = self._search.after(mode, snapshot).gap or gap
        if gap:
            mode.gaps.append(f"{call.name} was not checked for NaN and infinity: {gap}")
