"""The base of the harness's dispatch modes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch._library.triton import set_wrap_triton_enabled
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelgauge.bridge.torch.dispatch.operators import run_body
from kernelgauge.bridge.torch.dispatch.tracing import dynamo_is_loaded, untraced


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first op does not spend two seconds importing Dynamo."""

    def __init_subclass__(cls) -> None:
        untraced(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Self:
        """Force compiled functions to run eagerly while this dispatch mode is active.

        Torch does that anyway under a dispatch mode, but raises for one with `fullgraph=True`.
        Likewise `wrap_triton` launches its kernel directly, as it does inside a `triton_op`.
        """
        stances = vars(self).setdefault("_stances", [])
        stances.append(contextlib.ExitStack())
        stances[-1].enter_context(set_wrap_triton_enabled(False))
        if dynamo_is_loaded():
            stances[-1].enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        vars(self)["_stances"].pop().close()

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Turn the mode back on inside its own `__torch_dispatch__`, where torch has it off."""
        _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            _python_dispatch._pop_mode()


class PassiveMode(DispatchMode):
    """A dispatch mode under which `torch.compile` works as usual."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Self:
        return TorchDispatchMode.__enter__(self)

    def __exit__(self, *exception: Any) -> None:
        TorchDispatchMode.__exit__(self, *exception)

    def run_inside(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: str = "cpu"
    ) -> Any:
        """Run a library's operator with this mode on, which torch would leave off inside it."""
        with self.again():
            return run_body(op, args, kwargs, device)
