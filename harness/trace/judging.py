"""Have the judge decide on one real call, forward or backward. All this runs aside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.generate.copies import same_bits, tensors
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.options import UPSTREAM
from kernelgauge.model.status import Failure
from kernelgauge.model.tree import GRAD, RESULT, is_under
from kernelgauge.repro.calls import slices
from kernelgauge.repro.calls.arguments import copied
from kernelgauge.repro.calls.judging import hosting, judge_call, platform_for
from kernelgauge.repro.calls.real_call import CallForm, RealCall
from kernelgauge.repro.calls.saving import save_failure
from kernelgauge.trace.aside import random_state, random_state_restored
from kernelgauge.trace.journal import bundle_prefix
from kernelgauge.trace.plan import TracePlan
from kernelgauge.trial.calls.returned import result_leaves
from kernelgauge.trial.workloads.cap import Cap

_OF_VALUES: Final = (Kind.MISMATCH, Kind.GRADIENT)


@dataclass(frozen=True)
class MadeCall:
    """A call with copies of its inputs, and what it did in the run."""

    call: RealCall
    activations: tuple[str, ...] = ()  # the inputs that the run's graph has computed
    picks: Sequence[bridge.Pick] = ()  # the configs that a GPU's autotuners gave it
    is_random: bool = False  # It drew random numbers, which a repeat draws anew.


def outputs_of(result: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors of the result, and the inputs, which the call may have changed."""
    return tensors(inputs) | tensors(result_leaves(result, inputs))


def _changed(before: dict[str, Any], after: slices.Outputs) -> list[str]:
    return [
        path
        for path, tensor in tensors(before).items()
        if path in after and not same_bits(tensor, after[path])
    ]


def with_writes_declared(call: RealCall, real: slices.Outputs) -> RealCall:
    """A pair has no declaration, so its reference shows which inputs are meant to change.

    The kernel may also overwrite an input with its result.
    """
    if call.form is not CallForm.PAIR:
        return call
    inputs, platform = call.without_gradients().inputs, platform_for(call)
    with hosting(call, platform), random_state_restored():
        try:
            call.op.reference(**inputs)  # type: ignore[misc]
        except Exception:  # The judge reports that in its own words.
            return call
    mutates = _changed(call.inputs, tensors(inputs))
    returned = {each.untyped_storage() for path, each in real.items() if is_under(path, RESULT)}
    in_place = [
        path
        for path in _changed(call.inputs, real)
        if path not in mutates and real[path].untyped_storage() in returned
    ]
    declared = replace(call.declared, mutates=tuple(mutates), clobbers=tuple(in_place))
    return replace(call, declared=declared)


def with_upstream(made: MadeCall, upstream: slices.Outputs) -> MadeCall:
    """A pair's backward pass may put its gradients where upstream ones and activations were."""
    declared = made.call.declared
    if made.call.form is CallForm.PAIR:
        spent = [path for path in made.activations if path not in declared.mutates]
        declared = replace(declared, clobbers=(*declared.clobbers, *spent, UPSTREAM))
    return replace(made, call=replace(made.call, declared=declared, upstream=upstream))


def _giving(real: slices.Outputs, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, with the values that it gave in the run: a repeat may give others."""

    def as_in_the_run(**inputs: Any) -> Any:
        for path, tensor in tensors(inputs).items():
            if tensor.requires_grad and path + GRAD in real:
                tensor.register_hook(lambda _, name=path + GRAD: real[name].clone())
        result = kernel(**inputs)
        for path, tensor in outputs_of(result, inputs).items():
            was = real.get(path)
            if was is not None and was.shape == tensor.shape and not same_bits(was, tensor):
                tensor.data.copy_(was.detach())
        return result

    return as_in_the_run


def _draws_like_its_reference(call: RealCall) -> bool:
    states = []
    for function in (call.op.kernel, call.op.reference):
        with hosting(call, platform_for(call)), random_state_restored():
            function(**copied(call.without_gradients().inputs))  # type: ignore[misc]
            states.append(random_state())
    return states[0] == states[1]


def judge(made: MadeCall, real: slices.Outputs, plan: TracePlan) -> Failure | None:
    """Return the failure, with its bundle. Raises Unsupported if the call has earned no pass.

    The `real` outputs are judged in place of the repeat's, unless they owe something to chance.
    """
    platform = replace(platform_for(made.call), pinned=tuple(made.picks))
    cap = Cap.on(platform, plan.memory_cap, is_emulated=False).within_free_memory(platform.device)
    unchecked: list[str] = []
    with hosting(made.call, platform):
        for call, outputs in slices.within(made.call, real, cap):
            # The run's gradient of a weight is a sum over all the slices.
            is_comparable = not made.is_random and (call is made.call or not call.upstream)
            calling = _giving(outputs, call.op.kernel) if is_comparable else None
            verdict = judge_call(
                call, platform, every_config=False, second_engine=False, calling=calling
            )
            unchecked += verdict.unchecked
            if verdict.failure is None:
                continue
            may_be_chance = made.is_random and verdict.failure.finding.kind in _OF_VALUES
            if may_be_chance and call.form is CallForm.PAIR and not _draws_like_its_reference(call):
                raise Unsupported(
                    "it draws other random numbers than its reference. Declare it with "
                    "`properties`, or pass the seed as an argument"
                )
            return save_failure(call, verdict, plan.bundle_folder(), prefix=bundle_prefix())
    if unchecked:
        raise Unsupported("; ".join(dict.fromkeys(unchecked)))
    return None
