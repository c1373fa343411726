"""The declaration by which a dump of the clip's inputs is judged."""

from soft_clip import plain_soft_clip, soft_clip

import kernelgauge as kg


@kg.op(
    kernel=soft_clip,
    reference=plain_soft_clip,
    params={"count": kg.size(1, 500)},
    dtypes=["float32"],
)
def clip(make, count):
    return {"x": make.tensor(count, contiguous=True)}
