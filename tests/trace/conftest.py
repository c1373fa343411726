import contextlib
import sys
from types import ModuleType

import pytest
import torch

from kernelgauge.trace import journal, run
from kernelgauge.trace.plan import CallPicks, TracedOp, TracePlan
from kernelgauge.trace.startup import TracedProcess
from kernelgauge.workers.command.functions import Named


class Stopped(BaseException):
    """Here this takes the place of the end of the process."""


def stop():
    raise Stopped


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def traced(device, tmp_path, monkeypatch):
    """Trace `program` in this process. With a pair, it is given the kernel's stand-in."""
    monkeypatch.setattr(journal, "_end_process", stop)
    monkeypatch.setitem(sys.modules, "references", references := ModuleType("references"))

    def trace(program, kernel=None, reference=None, *, memory_cap=None, **picks):
        references.reference = reference
        named = Named("kernels", "kernel")
        ops = (TracedOp("kernel", named, Named("references", "reference")),) if kernel else ()
        plan = TracePlan(ops, CallPicks(**picks), device, "h100", tmp_path, memory_cap)

        def run_here(command, folder, *_):
            process = TracedProcess(plan, journal.Journal(folder))
            with contextlib.suppress(Stopped), contextlib.ExitStack() as stack:
                process.enter_mode(stack)
                torch.manual_seed(0)
                program(*([process.stand_in(named, kernel)] if kernel else []))
            return 0

        monkeypatch.setattr(run, "run_hooked", run_here)
        return run.trace(["program"], plan)

    return trace
