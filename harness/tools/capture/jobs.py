"""What workers do for `capture`, so that its own process imports none of the user's code."""

import copy
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelgauge.check.wording import counted
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import DEFAULT_GPU, has_another_maker
from kernelgauge.tools.capture.calling import call_kernel, call_reference
from kernelgauge.tools.capture.draft import Draft
from kernelgauge.tools.capture.inference import Guesses, Infer, Inference, alike
from kernelgauge.tools.capture.seen import IdleCall, SeenCall
from kernelgauge.tools.capture.size_words import words_for_sizes
from kernelgauge.tools.capture.sources import imported
from kernelgauge.workers import pool
from kernelgauge.workers.command.functions import Named, signature_of
from kernelgauge.workers.devices import resolve_device
from kernelgauge.workers.modules import import_module


@dataclass(frozen=True)
class CaptureJob:
    kernel: Named | None
    reference: Named | None
    device: str | None
    gpu: str
    calls: Sequence[SeenCall] = ()
    command: str = ""


def _function(named: Named, option: str) -> Any:
    try:
        module = import_module(named.module)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None
    return named.function_in(module, option)


def resolve(job: CaptureJob, _: pool.Emit) -> tuple[list[Named], str, set[str]]:
    """All the kernel's names, the device, and the files that the two functions import."""
    if job.kernel and job.reference:
        _function(job.kernel, "--kernel")
        _function(job.reference, "--reference")
    return job.kernel.aliases() if job.kernel else [], resolve_device(job.device), imported()


def _completed(calls: Sequence[SeenCall], signature: Any) -> list[SeenCall]:
    """Give each call all the arguments that any call has, in the signature's order."""
    from kernelgauge.tools.capture.summary import summarise

    parameters = signature.parameters if signature else {}
    given = dict.fromkeys(name for call in calls for name in call)
    names = sorted(given, key=[*parameters, *given].index)
    defaults = {
        k: summarise(v.default)() for k, v in parameters.items() if v.default is not v.empty
    }
    return [{name: call.get(name, defaults.get(name)) for name in names} for call in calls]


def _imported(named: Named, alias: str) -> tuple[str, str]:
    """The import statement, and the code that then names the function."""
    first, dot, rest = named.name.partition(".")
    return f"from {named.module} import {first} as {alias}", alias + dot + rest


def _refined(draft: Draft, infer: Infer, job: CaptureJob, emit: pool.Emit) -> Draft:
    import torch

    from kernelgauge.tools.capture.fitting import fit
    from kernelgauge.tools.capture.trying import Trying
    from kernelgauge.trial.platform import Platform

    platform = Platform(torch.device(job.device or "cpu"), job.gpu)
    trying = Trying(draft, platform, lambda: emit(None))
    with platform.host(trying.op):
        return fit(trying, infer)


def write_draft(job: CaptureJob, emit: pool.Emit) -> Draft:
    assert job.kernel and job.reference
    signature = signature_of(kernel := _function(job.kernel, "--kernel"))
    launching = [call for call in job.calls if not isinstance(call, IdleCall)] or job.calls
    calls = alike(_completed(launching, signature))
    last = job.kernel.name.removesuffix("Function.apply").removesuffix(".apply").rpartition(".")[2]
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower().strip("_")
    if keyword.iskeyword(name) or not name.isidentifier():
        name += "_op"
    imports, code = zip(
        _imported(job.kernel, f"{name}_kernel"),
        _imported(job.reference, f"{name}_reference"),
        strict=True,
    )
    origin = f"From {counted(len(calls), 'call')} of {job.kernel} by: {job.command}"
    draft, inputs = Draft(name, origin, list(imports), len(calls)), list(calls[0])
    if has_another_maker([job.gpu], than=DEFAULT_GPU):  # The default card may refuse its launches.
        draft.gpus = [job.gpu]
        draft.remark("gpus=", "The calls were captured on this GPU. Add any others it supports.")
    if idle := len(job.calls) - len(launching):
        draft.remark("params=", f"Not covered: {idle} of the calls, which launched no kernel.")
    if others := len(launching) - len(calls):
        draft.remark(
            "params=", f"Not covered: {others} of the calls, whose ranks or structures differ."
        )
    draft.kernel = call_kernel(code[0], signature, inputs)
    theirs = signature_of(_function(job.reference, "--reference"))
    draft.reference, dropped = call_reference(code[1], theirs, inputs)
    if dropped:
        draft.remark("reference=", f"The reference is not given {', '.join(dropped)}.")
    words = words_for_sizes(kernel)

    def infer(guesses: Guesses) -> Draft:
        Inference(inferred := copy.deepcopy(draft), calls, guesses, words).run()
        return inferred

    emit(first := infer(Guesses()))
    return first if first.edits else _refined(first, infer, job, emit)
