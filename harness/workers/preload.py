"""What the fork server imports, so that no worker pays for it again."""

import atexit
import contextlib
import gc
import importlib
import os
import signal

from kernelgauge.workers import interrupts

# Triton's first launch imports Gluon, and torch's first backward pass imports SymPy.
_AT_ONCE = (
    "triton.experimental.gluon.nvidia.hopper",
    "torch.fx.experimental.symbolic_shapes",
    "kernelgauge.workers.catalog",
    "kernelgauge.check.jobs.job",
    "kernelgauge.check.search",
    "kernelgauge.check.jobs.on_a_gpu",
)
# The first operator on a meta tensor imports Dynamo, which takes as long as torch itself. A check
# that fails never gets to its dry run, so these wait for SIGUSR1. The pool sends that before it
# starts a worker, once an earlier one has needed them.
_ON_REQUEST = ("torch._dynamo", "kernelgauge.bench.worker")
_FOR_WATCHING = ("kernelgauge.tools.watch.last_failure", "multiprocessing.popen_fork")


def _load(names: tuple[str, ...]) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # the worker meets the same error, and reports it
            importlib.import_module(name)
    gc.freeze()  # a collection in a worker would otherwise copy every page of the libraries


def _load_more(*_: object) -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _load(_ON_REQUEST)


def _load_all(*_: object) -> None:
    """`check --watch` asks for this with SIGUSR2: it pays once, for many rounds of workers.

    Nothing here may import a user's module, start a thread or use CUDA.
    """
    _load_more()
    with contextlib.suppress(Exception):  # a worker that needs these meets the same error
        from triton.runtime.cache import triton_key

        from kernelgauge.bridge.triton.ttir_cache import toolchain

        toolchain()
        triton_key()  # It hashes all of Triton, before a process's first compile for a GPU.
    _load(_FOR_WATCHING)


interrupts.end_silently()

# Workers run side by side, one a core. The libraries read these once, at import.
for _variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_variable] = "1"

gc.disable()  # imports make next to no garbage, and collections would slow them down
_load(_AT_ONCE)
gc.enable()
gc.set_threshold(30_000)  # parsed kernels are many small objects that stay, and need no walking
signal.signal(signal.SIGUSR1, _load_more)
signal.signal(signal.SIGUSR2, _load_all)
# Taking torch apart would hold the command's output pipe open for most of a second.
atexit.register(os._exit, 0)
