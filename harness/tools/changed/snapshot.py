"""In a worker: import the ops on one side of the change, and take their fingerprints."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelgauge.model.errors import UsageError, describe
from kernelgauge.model.op import Op, OpRef
from kernelgauge.tools.changed.accesses import AccessRecorder, compiled_files
from kernelgauge.tools.changed.ownership import Ownership
from kernelgauge.workers import pool
from kernelgauge.workers.checkout import Checkout
from kernelgauge.workers.modules import as_on_a_gpu, load


@dataclass(frozen=True)
class SnapshotJob:
    refs: Sequence[OpRef]
    checkout: Checkout
    is_base: bool


@dataclass
class Snapshot:
    prints: dict[str, str] = field(default_factory=dict)  # by label
    doubts: dict[str, str] = field(default_factory=dict)  # why an op has none
    words: dict[str, set[str]] = field(default_factory=dict)  # in the code that an op reaches
    effects: str = ""
    files: Sequence[Path] = ()  # the project's modules that were loaded
    compiled: set[Path] = field(default_factory=set)  # into the extensions that those load


def _loaded(job: SnapshotJob, snapshot: Snapshot) -> Mapping[str, Op]:
    ops = {}
    for ref in job.refs:
        file = job.checkout.counterpart(ref.file, ref.module)
        try:
            if job.is_base and not (file.is_relative_to(job.checkout.folder) and file.exists()):
                raise UsageError("the repository did not have its file")
            ops[ref.label] = load(replace(ref, file=str(file)) if job.is_base else ref)
        except UsageError as error:
            snapshot.doubts[ref.label] = str(error)
    return ops


def take_snapshot(job: SnapshotJob, emit: pool.Emit) -> Snapshot:
    from kernelgauge.tools.changed.effects import import_effects, loaded_modules
    from kernelgauge.tools.changed.fingerprint import Fingerprints, InDoubt

    snapshot, owner = Snapshot(), Ownership(job.checkout)
    prints, files = Fingerprints(owner), AccessRecorder(owner)
    with job.checkout.entered() if job.is_base else contextlib.nullcontext():
        environment, ops = dict(os.environ), _loaded(job, snapshot)
        with as_on_a_gpu():  # a function's own imports are made too
            for label, op in ops.items():
                emit(None)
                try:
                    snapshot.prints[label] = prints.of([op])
                    snapshot.words[label] = prints.words
                except Exception as error:
                    why = str(error) if isinstance(error, InDoubt) else describe(error)
                    snapshot.doubts[label] = why
            snapshot.effects = import_effects(owner, ops.values(), environment)
    snapshot.files = list(loaded_modules(owner))
    snapshot.compiled = compiled_files(files.accesses)
    return snapshot
