"""Declare a kernel twice: with its fault, and without."""

from functools import partial

import kernelgauge as kg


def declare_twins(name, kernel, reference, builder, params, dtypes=("float32",), **options):
    for suffix, faulty in (("broken", True), ("fixed", False)):
        kg.op(
            name=f"{name}_{suffix}",
            kernel=partial(kernel, faulty=faulty),
            reference=reference,
            params=params,
            dtypes=dtypes,
            **options,
        )(builder)
