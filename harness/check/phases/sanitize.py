"""`--sanitize`: run a few cases under `compute-sanitizer`, in a process of their own."""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge import bridge
from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.check.phases.sanitizer_log import read_log
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.build import build_sample
from kernelgauge.judge.judgement import Effort
from kernelgauge.model import sanitizer
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SANITIZER, Finding
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.records import KernelOutcome, Trial
from kernelgauge.trial.triage import required_rejection
from kernelgauge.workers import isolation
from kernelgauge.workers.modules import load
from kernelgauge.workers.scratch import scratch_folder

_LIMIT_S: Final = 600.0
_MAIN: Final = "from kernelgauge.check.phases.sanitize import main; main()"
_REQUEST_FILE: Final = "request"
_KERNELS_FILE: Final = "triton-kernels"


def find_program() -> str | None:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which(SANITIZER, path=os.pathsep.join(folders))


@dataclass(frozen=True)
class _Request:
    ref: OpRef
    dtype: str
    settings: CheckSettings
    indices: Sequence[int]  # among `CaseRunner.for_sanitizer`


def main() -> None:
    """The program under the sanitizer. It runs the kernel alone, and with no guard bands."""
    folder = Path(sys.argv[1])
    request: _Request = pickle.loads((folder / _REQUEST_FILE).read_bytes())
    op = load(request.ref)
    runner = CaseRunner(op, parse_dtype(request.dtype), request.settings, lambda: None)
    platform, cases = runner.platform, runner.for_sanitizer()
    launched: set[str] = set()
    try:
        with platform.host(op):
            for case in (cases[at] for at in request.indices):
                sample = build_sample(op, case, platform.device)
                _, launches = fresh_run(op, sample, platform, draws_upstream=True)
                launched.update(launch.kernel for launch in launches)
                platform.synchronize()
    finally:
        write_atomically(folder / _KERNELS_FILE, "\n".join(bridge.triton_kernel_names(launched)))


class _Sanitizer:
    """Runs the tools. Those that watch shared memory and barriers leave Triton's kernels out.

    The compiler places both in such a kernel, and racecheck reports its reductions. The kernels'
    names come from the earlier runs, of which memcheck's is the first.
    """

    def __init__(self, program: str) -> None:
        self._program = program
        self._triton_kernels: set[str] = set()

    def run(self, tool: str, request: _Request) -> list[Finding]:
        log, exit_code = self._log_of(tool, request)
        reading = read_log(log, tool, self._triton_kernels)
        if reading.findings:
            return reading.findings
        if reading.untracked:
            raise Unsupported(f"{SANITIZER}'s {tool} missed a launch: {reading.untracked}")
        is_only_tritons = reading.blames_triton and not reading.complaint
        if exit_code == 0 or (exit_code == sanitizer.REPORTED and is_only_tritons):
            return []
        why = reading.complaint or log.strip().rpartition("\n")[2]
        raise Unsupported(f"{SANITIZER}'s {tool} ended with exit code {exit_code}: {why}")

    def _log_of(self, tool: str, request: _Request) -> tuple[str, int]:
        environment = os.environ | sanitizer.ENVIRONMENT
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        options = sanitizer.options_for(tool)
        if tool != sanitizer.MEMORY_TOOL:
            for name in sorted(self._triton_kernels):
                options += ["--kernel-name-exclude", f"kne={name}"]
        isolation.expect_silence(2 * _LIMIT_S)
        with scratch_folder() as folder:
            (folder / _REQUEST_FILE).write_bytes(pickle.dumps(request))
            try:
                done = subprocess.run(
                    [self._program, *options, sys.executable, "-c", _MAIN, folder],
                    env=environment,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=_LIMIT_S,
                )
            except subprocess.TimeoutExpired:
                raise Unsupported(f"{SANITIZER}'s {tool} took over {_LIMIT_S:g} s") from None
            if (folder / _KERNELS_FILE).exists():
                self._triton_kernels.update((folder / _KERNELS_FILE).read_text().split())
        return f"{done.stdout}\n{done.stderr}", done.returncode


def sanitized_trials(
    ref: OpRef, op: Op, runner: CaseRunner, settings: CheckSettings
) -> Iterator[Trial]:
    """All cases run in one process. Only after a report are they run singly, to find the case."""
    cases: list[Case] = runner.for_sanitizer()
    indices = [at for at, case in enumerate(cases) if not required_rejection(op, case.params)]
    nothing, dtype = Sample(cases[0], []), dtype_name(cases[0].dtype)
    if (program := find_program()) is None:
        yield Trial(nothing, unchecked=f"--sanitize: {SANITIZER} is not on PATH or under CUDA_HOME")
        return
    tools = _Sanitizer(program)
    try:
        for tool in sanitizer.TOOLS:
            if not (findings := tools.run(tool, _Request(ref, dtype, settings, indices))):
                continue
            for at in indices:
                if own := tools.run(tool, _Request(ref, dtype, settings, [at])):
                    findings = own
                    break
            # A bundle needs the case's upstream gradients and configs, which only a run gives.
            plain = runner.run(cases[at], Effort.SURE)
            yield Trial(
                plain.sample, tuple(findings), kernel=KernelOutcome(launches=plain.kernel.launches)
            )
    except Unsupported as error:
        yield Trial(nothing, unchecked=str(error))
    else:
        note = f"{SANITIZER} ran {len(indices)} cases of each dtype: {', '.join(sanitizer.TOOLS)}"
        yield Trial(nothing, notes=(note,))


def run_sanitizer(runner: CaseRunner, log: FindingLog) -> list[str]:
    """Return the notes for the result, which say what the sanitizer ran."""
    notes: list[str] = []
    if not (runner.settings.sanitize and runner.ref):
        return notes
    if bridge.EngineKind.EMULATOR in runner.ledger.engines:
        runner.ledger.add_gap("--sanitize needs a GPU, and its kernels ran in the emulator")
        return notes
    for trial in sanitized_trials(runner.ref, runner.op, runner, runner.settings):
        if trial.unchecked:
            runner.ledger.add_gap(trial.unchecked)
        notes += trial.notes
        if log.record(trial, shrink=False, diagnose=False):
            break
    return notes
