"""Make a real call again from its bundle, with today's code."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelgauge.model.errors import UsageError
from kernelgauge.model.guarantees import BatchInvariant, Guarantee
from kernelgauge.model.op import Op
from kernelgauge.model.options import Tolerance, known, rejects
from kernelgauge.model.places import is_harness
from kernelgauge.repro.bundle import Bundle
from kernelgauge.repro.bundle_header import damage_refused
from kernelgauge.repro.calls.real_call import (
    CallForm,
    RealCall,
    call_of_op,
    declared_launch,
    declared_pair,
)
from kernelgauge.repro.calls.revival import NotStored, ObjectDecoder
from kernelgauge.repro.calls.saving import FLAG_OPTIONS, PLAIN_OPTIONS
from kernelgauge.repro.calls.signatures import UnfitInputs, fitted_inputs
from kernelgauge.trial.obligations import listed
from kernelgauge.trial.records import Trial
from kernelgauge.workers.modules import as_on_a_gpu


def imports_of(bundle: Bundle) -> list[str]:
    """The files and installed modules that a replay would import. This imports nothing."""
    found = [bundle.relative_file] if bundle.is_of_an_op else []
    for entry in bundle.call.section["objects"] if bundle.call else ():
        place = entry.get("jit", entry)
        if "module" in place and not is_harness(str(place["module"])):
            found.append(str(place["module" if place["is_installed"] else "relative_file"]))
    return list(dict.fromkeys(found))


def stored_call(bundle: Bundle, path: Path, op: Op | None) -> RealCall:
    """The call with its own kernel and reference, or with those of `op`."""
    assert bundle.call is not None
    section, sample = bundle.call.section, bundle.sample
    with damage_refused(path), as_on_a_gpu():
        decode = ObjectDecoder(bundle.call.decode, section, path)
        inputs, positional = decode(bundle.call.inputs), tuple(section["positional"])
        if op is not None:
            call = call_of_op(op, (), fitted_inputs(op, inputs, str(path), positional))
            guarantees = (sample.case.guarantee,) if sample.case.guarantee else ()
            declared = replace(call.declared, steps=len(sample.steps), guarantees=guarantees)
            call = replace(call, declared=declared)
        else:
            form, grid = CallForm(section["form"]), decode(section["grid"])
            call = RealCall(form, _declared(bundle, decode, inputs), inputs, positional, grid)
        return replace(
            call,
            upstream={name: grad for (step, name), grad in sample.upstream.items() if step == 1},
            autocast=decode(section["autocast"]),
            copies_objects=bool(section["copies_objects"]),
            context=tuple(map(str, section["context"])),
        )


def lost_kernels(bundle: Bundle, trial: Trial) -> list[str]:
    """A program may have patched its kernels in, and a replay without them proves nothing."""
    kernels = bundle.call.section.get("kernels") if bundle.call else None
    if not kernels or trial.kernel.launches:
        return []
    return [
        f"the real call launched {listed(list(map(str, kernels)))}, and its replay launches no "
        "kernel. If the program had patched that in, declare an op, and name it with --target"
    ]


def kept_call(bundle: Bundle, path: Path, op: Op) -> RealCall:
    """A call among the op's `cases`. Launches, modules and other arguments keep their own code."""
    assert bundle.call is not None
    section = bundle.call.section
    if section["form"] == CallForm.OP:
        return stored_call(bundle, path, op)
    with damage_refused(path):
        has_weights = "instance" in section["objects"][section["kernel"]["object"]]
    if section["form"] == CallForm.PAIR and not has_weights:
        with contextlib.suppress(UnfitInputs):
            return stored_call(bundle, path, op)
    return stored_call(bundle, path, None)


def _declared(bundle: Bundle, decode: ObjectDecoder, inputs: dict[str, Any]) -> Op:
    assert bundle.call is not None
    section = bundle.call.section
    kernel, reference = decode(section["kernel"]), decode(section["reference"])
    for role, function in (("kernel", kernel), ("reference", reference)):
        if isinstance(function, NotStored):
            raise UsageError(
                f"the bundle has the inputs, but could not name its {role}, {function.label}. "
                "Declare the op, and name it with --target FILE::op"
            )
    if section["form"] == CallForm.LAUNCH:
        return declared_launch(kernel, inputs)
    stored = section["options"]
    options = {name: decode(stored[name]) for name in (*PLAIN_OPTIONS, *FLAG_OPTIONS)}
    by_name = [name for name in stored["guarantees"] if name != Guarantee.BATCH_INVARIANT]
    batches = [BatchInvariant(tuple(names), dim) for names, dim in stored["batches"]]
    options |= {
        "name": bundle.op,
        "tolerance": {name: Tolerance(**given) for name, given in stored["tolerance"].items()},
        "known": [known(reason, kind, output=output) for reason, kind, output in stored["known"]],
        "rejects": [rejects(*decode(rule)) for rule in stored["rejects"]],
        "guarantees": [*by_name, *batches],
    }
    return declared_pair(kernel, reference, inputs, options)
