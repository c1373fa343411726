"""Read a file of inputs that `torch.save` or safetensors wrote. No code in it is ever run."""

import contextlib
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import numpy as np
import safetensors
import torch

from kernelgauge.generate.copies import map_tensors, private_copy, tensors
from kernelgauge.model.errors import UsageError, is_out_of_memory
from kernelgauge.model.tree import map_leaves
from kernelgauge.repro.bundle_header import FileKind, kind_of

_ADVICE: Final = "Save a dict of tensors, numbers, strings, lists and None"


@dataclass(frozen=True)
class Dump:
    content: Any
    holds_only_tensors: bool = False  # as a safetensors file does
    metadata: Mapping[str, str] = field(default_factory=dict)  # of such a file


class _NumpyType:
    """Takes the place of `numpy.dtype` in a pickle, which may hold nothing but a number's type."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufc":
            raise pickle.UnpicklingError(f"Unsupported global: GLOBAL numpy.{self.dtype.name} ")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _numpy_scalar(kind: _NumpyType, content: bytes) -> Any:
    return np.frombuffer(content, kind.dtype).item()


@contextlib.contextmanager
def _only_numbers_allowed() -> Iterator[None]:
    """Classes that a library has declared safe to unpickle are refused too."""
    before = torch.serialization.get_safe_globals()
    scalars = [(_numpy_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals([(_NumpyType, "numpy.dtype"), *scalars])
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def _refusal(path: Path, error: Exception) -> UsageError:
    text = str(error)
    if name := re.search(r"(?:GLOBAL|unsupported GLOBAL) ([\w.]+)", text):
        return UsageError(
            f"{path} holds a pickled {name[1]}, and unpickling it could run code. {_ADVICE}"
        )
    if "TorchScript" in text:
        return UsageError(f"{path} is a TorchScript program, and no dump of inputs. {_ADVICE}")
    if "Unsupported operand" in text or "magic number" in text:
        return UsageError(
            f"{path} is a pickle that cannot be read without running code. "
            "Write it with torch.save, and leave `pickle_protocol` as it is"
        )
    cause = text.partition("\n")[0].partition(". ")[0][:160] or type(error).__name__
    return UsageError(f"{path} is truncated or damaged, or torch.save did not write it: {cause}")


def _read_pickle(path: Path, device: torch.device) -> Any:
    on_a_gpu: set[int] = set()

    def on_the_host(storage: Any, location: str) -> Any:
        if location != "cpu":
            on_a_gpu.add(storage.data_ptr())
        return storage

    try:
        # Given a name, torch would choose the format by its suffix.
        with _only_numbers_allowed(), path.open("rb") as stream:
            content = torch.load(stream, map_location=on_the_host, weights_only=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(path, error) from None
    content = map_leaves(lambda _, leaf: _device_here(leaf, device), content)
    if device.type == "cpu":
        return content
    # Where some tensors were saved from a GPU, the others were on the host on purpose.
    given = [each for each in tensors(content).values() if each.layout == torch.strided]
    moving = [t for t in given if not on_a_gpu or t.untyped_storage().data_ptr() in on_a_gpu]
    moved = dict(zip(map(id, moving), private_copy(moving, device), strict=True))
    return map_tensors(lambda _, tensor: moved.get(id(tensor), tensor), content)


def _device_here(leaf: Any, device: torch.device) -> Any:
    return device if isinstance(leaf, torch.device) and leaf.type == "cuda" else leaf


def read_dump(path: Path, device: torch.device) -> Dump:
    """Raises UsageError, which says what is wrong with the file."""
    if kind_of(path) is FileKind.PICKLE:
        dump = Dump(_read_pickle(path, device))
    else:
        try:
            with safetensors.safe_open(path, "pt") as file:
                names = file.keys()
                content = {name: file.get_tensor(name).to(device, copy=True) for name in names}
                dump = Dump(content, True, file.metadata() or {})
        except safetensors.SafetensorError as error:
            raise UsageError(f"{path} is truncated or damaged: {error}") from None
    for name, tensor in tensors(dump.content).items():
        if tensor.is_meta:
            raise UsageError(f"{path} has no values for {name}, which was on the meta device")
    return dump
