"""`--sanitize`: run a few cases under `compute-sanitizer`, in a process of their own."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SANITIZER, Finding
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.runner.check.cases import CaseRunner
from kernelgauge.runner.check.sanitizer_log import complaint_in, findings_in
from kernelgauge.runner.check.settings import CheckSettings
from kernelgauge.runner.process import isolation
from kernelgauge.runner.process.modules import load
from kernelgauge.runner.trial.fresh_run import fresh_run
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.triage import required_rejection

# Every check finds memory that nobody wrote, so `initcheck` would add nothing.
_TOOLS: Final = ("memcheck", "racecheck", "synccheck")
_LIMIT_S: Final = 600.0
_REPORTED: Final = 86  # the exit code that it is told to give
_MAIN: Final = "from kernelgauge.runner.check.sanitize import main; main()"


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
    request: _Request = pickle.loads(Path(sys.argv[1]).read_bytes())
    op = load(request.ref)
    runner = CaseRunner(op, parse_dtype(request.dtype), request.settings, lambda: None)
    platform, cases = runner.platform, runner.for_sanitizer()
    with platform.host(op):
        for case in (cases[at] for at in request.indices):
            fresh_run(op, build_sample(op, case, platform.device), platform, leads=True)
            platform.synchronize()


def _run(program: str, tool: str, request: _Request) -> list[Finding]:
    # Without torch's cache each tensor is an allocation of its own, whose ends the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    options = ["--tool", tool, "--error-exitcode", str(_REPORTED), "--print-limit", "20"]
    options += ["--report-api-errors", "no"] * (tool == "memcheck")
    isolation.expect_silence(2 * _LIMIT_S)
    with tempfile.NamedTemporaryFile() as file:
        file.write(pickle.dumps(request))
        file.flush()
        try:
            done = subprocess.run(
                [program, *options, sys.executable, "-c", _MAIN, file.name],
                env=environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_LIMIT_S,
            )
        except subprocess.TimeoutExpired:
            raise Unsupported(f"{SANITIZER}'s {tool} took over {_LIMIT_S:g} s") from None
    log = f"{done.stdout}\n{done.stderr}"
    if not (findings := findings_in(log, tool)) and done.returncode:
        why = complaint_in(log) or log.strip().rpartition("\n")[2]
        raise Unsupported(f"{SANITIZER}'s {tool} ended with exit code {done.returncode}: {why}")
    return findings


def sanitized_trials(
    ref: OpRef, op: Op, runner: CaseRunner, settings: CheckSettings
) -> Iterator[Trial]:
    """All cases run in one process. Only after a report are they run one by one, to find whose."""
    cases: list[Case] = runner.for_sanitizer()
    indices = [at for at, case in enumerate(cases) if not required_rejection(op, case.params)]
    nothing, dtype = Sample(cases[0], []), dtype_name(cases[0].dtype)
    if (program := find_program()) is None:
        yield Trial(nothing, unchecked=f"--sanitize: {SANITIZER} is not on PATH or under CUDA_HOME")
        return
    try:
        for tool in _TOOLS:
            if not (findings := _run(program, tool, _Request(ref, dtype, settings, indices))):
                continue
            for at in indices:
                if own := _run(program, tool, _Request(ref, dtype, settings, [at])):
                    findings = own
                    break
            yield Trial(build_sample(op, cases[at], runner.platform.device), tuple(findings))
    except Unsupported as error:
        yield Trial(nothing, unchecked=str(error))
    else:
        note = f"{SANITIZER} ran {len(indices)} cases of each dtype: {', '.join(_TOOLS)}"
        yield Trial(nothing, notes=(note,))
