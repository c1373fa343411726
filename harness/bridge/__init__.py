"""Every use of a private interface of Triton or torch.

`bridge.session` and the other names of `api` are imported on first use. So the judge, which needs
only `bridge.torch.dispatch`, loads no Triton.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelgauge.bridge.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from kernelgauge.bridge import memory` asks here before it imports the submodule.
        if name.startswith("_") or find_spec(f"{__name__}.{name}") is not None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.api"), name)
        return globals()[name]
