"""Answer the stand-in library's requests, and keep what goes wrong until the extension returns.

No exception of Python's can cross the extension's frames. Nor is a fault reported as CUDA's error:
much code never looks at that, and other code ends the process for it.
"""

import ctypes
from collections.abc import Callable
from typing import Any, Final

from kernelgauge.bridge.cuda.calls import ExtensionCall, running_call
from kernelgauge.bridge.cuda.requests.allocations import AllocationRequests, Allocations
from kernelgauge.bridge.cuda.requests.card import CardRequests, GeneratorRequests
from kernelgauge.bridge.cuda.requests.copies import CopyRequests
from kernelgauge.bridge.cuda.requests.kernels import KernelRequests
from kernelgauge.bridge.cuda.requests.streams import (
    CurrentStreamRequests,
    StreamOrder,
    StreamRequests,
)
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.model.errors import Unsupported

# After a problem, these make no sense, and a loop that waits for their results would never end.
_WORK: Final = ("launch", "copy", "fill")
# If one of these fails, the extension would go on with values that it never got.
_GIVE_VALUES: Final = (
    *("allocate", "copy", "count_resident_blocks", "describe_card", "describe_kernel"),
    *("locate_variable", "refuse", "view_allocation"),
)

Handler = Callable[..., int | None]


def _handlers_of(*groups: object) -> dict[str, Handler]:
    names = [(group, name) for group in groups for name in vars(type(group))]
    return {name: getattr(group, name) for group, name in names if not name.startswith("_")}


def _refuse(call: ExtensionCall, name: int) -> None:
    function = ctypes.string_at(name).decode(errors="replace")
    raise Unsupported(f"{call.name} calls {function}, which the emulator does not have")


class RequestServer:
    def __init__(self) -> None:
        allocations, order = Allocations(), StreamOrder()
        self._quick = _handlers_of(CardRequests(), CurrentStreamRequests())  # They need no tensor.
        self._handlers = {"refuse": _refuse} | _handlers_of(
            AllocationRequests(allocations),
            CopyRequests(allocations, order),
            GeneratorRequests(),
            KernelRequests(allocations, order),
            StreamRequests(order),
        )
        self.stray_problem: BaseException | None = None  # the latest one outside any call

    @untraced
    def serve(self, request: bytes, words: Any, count: int, answer: Any) -> bool:
        """Return False to have the extension's call ended by an exception of C++."""
        name, arguments, running = request.decode(), words[:count], running_call()
        # A static's constructor or destructor runs outside any call, as does a thread of C++.
        call = running or ExtensionCall("the extension", {})
        if call.problem is not None and name in _WORK:
            return False
        try:
            if name in self._quick:
                answer[0] = self._quick[name](*arguments) or 0
            elif running is None:
                answer[0] = self._handlers[name](call, *arguments) or 0
            else:
                with call.outside():
                    answer[0] = self._handlers[name](call, *arguments) or 0
        except BaseException as problem:
            call.keep(problem)
            if running is None:
                self.stray_problem = problem
                return True
            return name not in _GIVE_VALUES or _is_from_a_destructor(name, arguments)
        return True


def _is_from_a_destructor(request: str, arguments: list[int]) -> bool:
    """An exception that leaves a destructor ends the process."""
    function = ctypes.string_at(arguments[0]) if request == "refuse" else b""
    return any(word in function for word in (b"Destroy", b"Free", b"Unregister", b"~"))
