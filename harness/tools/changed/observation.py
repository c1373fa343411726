"""In a worker: run a few cases of each op on one side of the change, and record what they use.

Each op has a process of its own that imports only its own file, as in a check. Otherwise a table
that an earlier op has cached, or a class that another file registers, would hide what it uses.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.model.op import OpRef
from kernelgauge.tools.changed.accesses import AccessRecorder, FileAccess
from kernelgauge.tools.changed.ownership import Ownership
from kernelgauge.workers import modules, pool
from kernelgauge.workers.checkout import Checkout
from kernelgauge.workers.isolation import Lost

_STALL_S: Final = 120.0  # for one case; an op that takes longer is in doubt, and runs
_DYNAMO: Final = "torch._dynamo"


@dataclass(frozen=True)
class ObservationJob:
    refs: Sequence[OpRef]
    package: str | None  # which their files import first, if any; None for one op and no fork
    checkout: Checkout
    is_base: bool
    device: str


@dataclass(frozen=True)
class Observed:
    digest: str  # of the code that ran, all that this code names, and the results
    accesses: frozenset[FileAccess]
    used_dynamo: bool
    launched: bool  # If not, its kernel may be native code that was built from anything.


def _observe(job: ObservationJob, files: AccessRecorder, ref: OpRef, emit: pool.Emit) -> Observed:
    from kernelgauge.tools.changed.calls import CallRecorder
    from kernelgauge.tools.changed.fingerprint import Fingerprints, InDoubt
    from kernelgauge.tools.changed.rehearsal import rehearse

    owner = Ownership(job.checkout)
    op, calls, results = modules.load(ref), CallRecorder(owner), []
    processes = files.processes
    launched = False
    with calls.recording():
        for result, launches in rehearse(op, job.device, modules.import_gpu()):
            results.append(result)
            launched |= launches > 0
            emit(None)
    if files.processes > processes:
        raise InDoubt("it starts another process")
    accesses = files.accesses
    with modules.as_on_a_gpu():
        digest = Fingerprints(owner).of([op, calls.reached(), results, sorted(files.builds)])
    return Observed(digest, accesses, _DYNAMO in sys.modules, launched)


def observe(job: ObservationJob, emit: pool.Emit) -> dict[str, Observed | Lost]:
    """The keys of the result are the ops' labels."""
    refs = job.refs
    if job.is_base:
        refs = [job.checkout.counterpart_of(ref) for ref in refs]
        if job.device == "cpu":  # entries name the worktree's path, so no later run could use them
            os.environ["TRITON_CACHE_DIR"] = f"{job.checkout.folder}.cache"
    work = functools.partial(_observe, job, AccessRecorder(Ownership(job.checkout)))
    with job.checkout.entered() if job.is_base else contextlib.nullcontext():
        if job.package is None:
            return {ref.label: work(ref, emit) for ref in refs}
        if job.package:
            modules.import_ahead_of(Path(refs[0].file), job.package)
        observed = {}
        for ref in refs:
            found = observed[ref.label] = pool.run_one(
                work,
                ref,
                start=pool.Start.FORK,
                stall_s=_STALL_S,
                on_progress=lambda *_: emit(None),
            )
            # Any custom op imports Dynamo, which would take seconds in each fork.
            if isinstance(found, Observed) and found.used_dynamo:
                importlib.import_module(_DYNAMO)
        return observed
