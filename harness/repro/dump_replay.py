"""Judge a dump of inputs, whole or in slices, and store the failing call as a bundle."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from kernelgauge.call import differentiable
from kernelgauge.generate.copies import tensors
from kernelgauge.model.errors import Unsupported, describe, is_out_of_memory
from kernelgauge.model.op import Op
from kernelgauge.repro.calls.from_dumps import UPSTREAM_KEY, call_of_dump
from kernelgauge.repro.calls.judging import CallVerdict, hosting, judge_call
from kernelgauge.repro.calls.real_call import RealCall
from kernelgauge.repro.calls.saving import save_failure
from kernelgauge.repro.calls.slices import within
from kernelgauge.repro.dumps import read_dump
from kernelgauge.trial.obligations import listed
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.workloads.cap import BYTES_PER_ELEMENT, GIB, Cap
from kernelgauge.workers import memory

_ON_A_CPU_GIB: Final = 4.0  # enough for a matrix of 4096 by 4096
_SLICE_BYTES: Final = GIB // 4  # A slice takes a few seconds, and makes a small bundle.


@dataclass(frozen=True)
class DumpOptions:
    settings: Mapping[str, str]  # inputs that are given on the command line, as text
    memory_cap: float | None  # GiB
    seconds: float  # after which no further slice is begun


@dataclass(frozen=True)
class JudgedDump:
    call: RealCall  # the whole, or the last slice
    verdict: CallVerdict | None  # None if not even a slice could be judged
    unchecked: list[str]
    remarks: list[str]


def _cap_for(platform: Platform, asked_gib: float | None) -> Cap:
    if asked_gib is None and not platform.is_hardware:
        asked_gib = _ON_A_CPU_GIB
    return Cap.on(platform, asked_gib, is_emulated=True).within_free_memory(platform.device)


def _in_slices(call: RealCall, platform: Platform, cap: Cap, seconds: float) -> JudgedDump:
    """A slice can fail, but cannot earn a pass: some faults show only at the full size."""
    reason = f"it is too large for {cap}, which --memory-cap raises"
    small = replace(cap, most_bytes=min(cap.most_bytes, _SLICE_BYTES))
    deadline, passed, part, verdict = time.monotonic() + seconds, 0, call, None
    covered = "cover it"
    try:
        with hosting(call, platform):
            for part, _ in within(call, {}, small):
                if (
                    part is call
                ):  # Its inputs are small, and what the reference makes of them is not.
                    break
                if time.monotonic() > deadline:
                    covered = "fit in the time that --timeout gives"
                    break
                verdict = judge_call(part, platform)
                if verdict.failure:
                    return JudgedDump(part, verdict, [], [])
                if verdict.has_gaps:
                    return JudgedDump(part, verdict, [reason, *verdict.unchecked], [])
                passed += 1
    except Unsupported as error:
        return JudgedDump(call, None, [str(error).replace(str(small), str(cap))], [])
    except Exception as error:
        if is_out_of_memory(error):
            return JudgedDump(call, None, [f"{reason}, and the reference ran out of memory"], [])
        return JudgedDump(call, None, [f"{reason}, and it could not be cut: {describe(error)}"], [])
    if passed:
        reason += f". No fault shows in the {passed:,} slices of its rows that {covered}"
    return JudgedDump(part, verdict, [reason], [])


def _about_gradients(call: RealCall, verdict: CallVerdict) -> list[str]:
    used = {name: grad for (_, name), grad in verdict.trial.sample.upstream.items()}
    if not used:
        return []
    inputs = listed(list(differentiable(call.inputs)))
    origin = f"its {UPSTREAM_KEY}" if call.upstream else "a random upstream gradient"
    return [f"The gradients of {inputs} were judged too, with {origin}."]


def _unused_upstream(call: RealCall, verdict: CallVerdict) -> list[str]:
    """A trial draws a gradient in place of one that does not fit its result."""
    used = {name: grad for (_, name), grad in verdict.trial.sample.upstream.items()}
    for name, given in call.upstream.items():
        if name not in used or (used[name].shape, used[name].dtype) != (given.shape, given.dtype):
            return [f"{UPSTREAM_KEY} does not fit {name} in shape and dtype, or that has no grad"]
    return []


def judge_dump(path: Path, op: Op, platform: Platform, options: DumpOptions) -> JudgedDump:
    """Call this in a worker, whose memory it limits."""
    call = call_of_dump(op, read_dump(path, platform.device), str(path), options.settings)
    cap = _cap_for(platform, options.memory_cap)
    if not platform.is_hardware:
        memory.cap_memory()
    largest = max((tensor.numel() for tensor in tensors(call.inputs).values()), default=0)
    verdict = judge_call(call, platform) if largest * BYTES_PER_ELEMENT <= cap.most_bytes else None
    if verdict is None or (verdict.trial.out_of_memory and not verdict.failure):
        judged = _in_slices(call, platform, cap, options.seconds)
    else:
        judged = JudgedDump(call, verdict, list(verdict.unchecked), [])
    call, verdict = judged.call, judged.verdict
    if verdict and verdict.failure:
        return replace(judged, verdict=replace(verdict, failure=save_failure(call, verdict)))
    if verdict is None or judged.unchecked:
        return judged
    if unused := _unused_upstream(call, verdict):
        return replace(judged, unchecked=unused)
    return replace(judged, remarks=[*call.context, *_about_gradients(call, verdict)])
