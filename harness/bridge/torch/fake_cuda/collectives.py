"""The fake GPU has no NCCL, so code that needs it is unchecked and not at fault."""

from typing import Any

import torch

from kernelgauge.bridge.launch_mode import cuda_is_faked, current
from kernelgauge.bridge.torch.fake_cuda.patching import Patch
from kernelgauge.model.errors import Unsupported

_REASON = "it communicates through NCCL, which needs real GPUs"


def collective_patches() -> list[Patch]:
    if not torch.distributed.is_available():
        return []
    from torch.cuda import nccl
    from torch.distributed import distributed_c10d

    real_new_group = distributed_c10d._new_process_group_helper

    def new_group(size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        """Every way of making a process group ends here."""
        if cuda_is_faked() and "nccl" in str(backend).lower():
            current().fail(Unsupported(_REASON))
        return real_new_group(size, rank, ranks, backend, *args, **kwargs)

    def refuse(*args: Any, **kwargs: Any) -> None:
        current().fail(Unsupported(_REASON))

    collectives = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter")
    return [
        (distributed_c10d, "_new_process_group_helper", new_group),
        *((nccl, name, refuse) for name in collectives),
    ]
