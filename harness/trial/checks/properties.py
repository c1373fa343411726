"""The declaration's own `properties`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelgauge.bridge.torch.dispatch.value_checks import raising_as_on_a_cpu
from kernelgauge.generate.copies import private_copy
from kernelgauge.model.errors import (
    DeclarationError,
    KernelFault,
    Unsupported,
    describe,
    finding_of,
    is_out_of_memory,
)
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.lost_context import surviving_asserts
from kernelgauge.trial.calls.sides import carry
from kernelgauge.trial.records import CallRecord


def check(record: CallRecord) -> Iterator[Finding]:
    op, outputs, device = record.op, record.outputs, record.platform.device
    if op.properties:
        subject = (op.name, record.sample.case, record.step)
        with surviving_asserts(device, "a property", subject), raising_as_on_a_cpu(device):
            found = list(broken_properties(op, outputs.result, outputs.inputs, record.before))
        yield from found


def broken_properties(
    op: Op, result: Any, after: Mapping[str, Any], before: Mapping[str, Any]
) -> Iterator[Finding]:
    """Properties see the inputs as they were passed, but the `mutates` ones as they are now."""
    for check in op.properties:
        name = getattr(check, "__name__", "property")
        inputs = private_copy(dict(before))
        try:
            with torch.no_grad():
                verdict = check(carry(op, inputs, after), result)
        except Unsupported:
            raise
        except KernelFault as fault:  # the property launched a kernel itself
            yield finding_of(fault)
        except (NameError, TypeError, AttributeError, KeyError, ImportError) as error:
            raise DeclarationError(f"property {name} raised {describe(error)}") from error
        except Exception as error:
            if is_out_of_memory(error):
                raise
            yield Finding(Kind.PROPERTY, f"property {name} failed: {describe(error)}", name)
        else:
            if verdict is not None and not bool(torch.as_tensor(verdict).all()):
                yield Finding(Kind.PROPERTY, f"property {name} is false", name)
