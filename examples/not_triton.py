"""A kernel is any callable over tensors. This one is NumPy, and `extension/` has one in C++.

It runs natively, so `kernelgauge bench` gives its wall time.
"""

import numpy as np
import torch

import kernelgauge as kg


def numpy_segment_sum(x, offsets):
    totals = np.concatenate([[0], np.cumsum(x.double().numpy())])
    return torch.from_numpy(np.diff(totals[offsets.numpy()])).to(x.dtype)


def torch_segment_sum(x, offsets):
    segment = torch.repeat_interleave(offsets.diff())
    return (
        x.new_zeros(len(offsets) - 1, dtype=torch.float32)
        .index_add(0, segment, x.float())
        .to(x.dtype)
    )


@kg.op(
    kernel=numpy_segment_sum,
    reference=torch_segment_sum,
    params={"n": kg.size(0, 2048), "segments": kg.size(1, 32)},
    devices=["cpu"],
    workloads=[{"n": 1 << 20, "segments": 1024, "dtype": "float32"}],
)
def segment_sum(make, n, segments):
    return {"x": make.tensor(n), "offsets": make.offsets(segments, n)}
