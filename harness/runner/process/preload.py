"""What the fork server imports, so that no worker pays for it again."""

import atexit
import contextlib
import gc
import importlib
import os

# Workers run side by side, one a core. The libraries read these once, at import.
for _variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_variable] = "1"

# The first operator on a meta tensor imports dynamo, which takes as long as torch itself, and
# Triton's first launch imports Gluon.
for _name in (
    "torch._dynamo",
    "triton.experimental.gluon.nvidia.hopper",
    "kernelgauge.runner.check.job",
    "kernelgauge.runner.bench.worker",
):
    with contextlib.suppress(Exception):  # the worker meets the same error, and reports it
        importlib.import_module(_name)

gc.freeze()  # a collection in a worker would otherwise copy every page of the libraries
atexit.register(gc.unfreeze)  # or Triton's bindings report the frozen objects as leaked
