"""Survey the launches of a dry run, reusing the result for launches that are alike."""

from collections.abc import Hashable

from kernelgauge import bridge
from kernelgauge.engines.core.records import Argument, Pointer, Survey
from kernelgauge.model.errors import KernelFault, Unsupported, describe


def _cache_key(argument: Argument, first_seen: dict[int, int]) -> Hashable:
    """The part of an argument that a survey depends on, as a cache key.

    Addresses are left out, except to record which arguments share memory.
    """
    if not isinstance(argument, Pointer):
        return repr(argument)
    buffer = argument.buffer
    values = None if buffer.data is None else hash(buffer.data.tobytes())
    shared = first_seen.setdefault(buffer.address, len(first_seen))
    return argument.offset, argument.shape, argument.strides, buffer.nbytes, values, shared


class Surveyor:
    """Caches surveys, since a stack of layers or a loop over tensors repeats a few launches."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Survey] = {}

    def __call__(self, launch: bridge.DryLaunch) -> Survey:
        first_seen: dict[int, int] = {}
        arguments = (_cache_key(arg, first_seen) for arg in launch.args)
        key = (launch.kernel, launch.grid, launch.engine.block_sizes, *arguments)
        if key not in self._known:
            try:
                found = launch.engine.survey(
                    launch.kernel, launch.grid, launch.args, launch.resolve
                )
            except (KernelFault, Unsupported):
                raise
            except Exception as error:
                failure = f"the emulator failed on {launch.name} with {describe(error)}"
                raise Unsupported(failure) from error
            self._known[key] = found
        return self._known[key]
