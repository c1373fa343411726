"""In a traced process: load what an op's calls are judged by, and copy a call for the judge."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op
from kernelgauge.repro.calls.names import without_our_wrappers
from kernelgauge.repro.calls.real_call import RealCall, call_of_op, call_of_pair
from kernelgauge.trace.adapters import Adapter, adapter_of
from kernelgauge.trace.plan import TracedOp
from kernelgauge.workers import modules
from kernelgauge.workers.command.functions import Named


def _reference(named: Named) -> Any:
    """A script is not imported for its reference, since that would run it again."""
    script = sys.modules["__main__"]
    names = {"__main__", getattr(script.__spec__, "name", "")}
    if file := vars(script).get("__file__"):
        names.add(Path(file).stem)
        if Path(file).resolve() == Path(f"{named.module.replace('.', '/')}.py").resolve():
            names.add(named.module)
    if named.module in names:
        return named.function_in(script, "--reference")
    try:
        module = modules.import_module(named.module)
    except UsageError as error:
        raise UsageError(f"--reference: {error}") from None
    return named.function_in(module, "--reference")


@dataclass(frozen=True)
class CallSubject:
    name: str
    kernel: Any
    reference: Any = None
    declared: Op | None = None
    adapter: Adapter | None = None

    @classmethod
    def load(cls, op: TracedOp, kernel: Any) -> "CallSubject":
        """Raises UsageError."""
        path = list(sys.path)
        try:
            if op.declaration is None:
                assert op.reference is not None
                return cls(op.name, kernel, without_our_wrappers(_reference(op.reference)))
            declared = modules.load(op.declaration)
            if op.is_adapted:
                return cls(op.name, kernel, declared=declared, adapter=adapter_of(declared))
            return cls(op.name, kernel, declared=replace(declared, kernel=kernel))
        finally:  # The run's own imports must find what they would have found.
            sys.path[:] = dict.fromkeys([*path, *sys.path])

    def copy_of(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[RealCall, dict[str, Any]]:
        """Also the run's own arguments, under the names that their copies have."""
        if self.adapter is not None:
            args, kwargs = (), self.adapter.inputs_of(args, kwargs, self.kernel)
        if self.declared is not None:
            call = call_of_op(self.declared, args, kwargs)
        else:
            call = call_of_pair(self.kernel, self.reference, args, kwargs, name=self.name)
        return call.with_own_objects(), dict(zip(call.inputs, args, strict=False)) | kwargs
