"""Listen to the hooks by which Triton announces each launch on a GPU.

They also fire for a `CompiledKernel` that a library has kept, whose launches go round
`kernel[grid](...)` and so reach no launch mode.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from triton import knobs

from kernelgauge.bridge.triton.torch_launches import is_inductor_launching


@contextlib.contextmanager
def _hooked(chain: Any, hook: Callable[[Any], None]) -> Iterator[None]:
    chain.add(hook)
    try:
        yield
    finally:
        chain.remove(hook)


def naming_launches(listener: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Tell `listener` the name of each kernel that is launched, except by Inductor.

    Inductor announces only some of its launches, and the others would look like fallbacks.
    """

    def hook(metadata: Any) -> None:
        if not is_inductor_launching():
            listener(metadata.data["name"] if metadata else "")

    chain = knobs.runtime.launch_enter_hook
    if not isinstance(chain, knobs.HookChain):  # A profiler has put its own hook in its place.
        return contextlib.nullcontext()
    return _hooked(chain, hook)


@contextlib.contextmanager
def around_launches(before: Callable[[Any], None], after: Callable[[Any], None]) -> Iterator[None]:
    hooks = knobs.runtime
    with _hooked(hooks.launch_enter_hook, before), _hooked(hooks.launch_exit_hook, after):
        yield
