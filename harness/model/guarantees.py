"""The promises that an op may make. Each is a fault for one op, and normal for another."""

from dataclasses import dataclass
from enum import StrEnum

from kernelgauge.model.errors import DeclarationError


class Guarantee(StrEnum):
    """The values are public: declarations, results and bundles use them."""

    DETERMINISTIC = "deterministic"
    BATCH_INVARIANT = "batch_invariant"
    CUDA_GRAPH = "cuda_graph"
    ANY_DEVICE = "any_device"
    ALIASED_INPUTS = "aliased_inputs"
    REPEATED_BACKWARD = "repeated_backward"
    DOUBLE_BACKWARD = "double_backward"
    NONFINITE_INPUTS = "nonfinite_inputs"
    FINITE_RESULTS = "finite_results"


BY_NAME_ALONE = tuple(
    guarantee for guarantee in Guarantee if guarantee is not Guarantee.BATCH_INVARIANT
)

# What it means for a caller if one does not hold.
CONSEQUENCES = {
    Guarantee.DETERMINISTIC: "the same inputs may give other bits",
    Guarantee.BATCH_INVARIANT: "a row's bits depend on the other rows of its batch",
    Guarantee.CUDA_GRAPH: "a call cannot be captured in a CUDA graph and replayed on new values",
    Guarantee.ANY_DEVICE: "it is wrong when its tensors are not on the current GPU",
    Guarantee.ALIASED_INPUTS: "it is wrong when one tensor is passed as two inputs",
    Guarantee.REPEATED_BACKWARD: "a second backward pass under retain_graph is silently wrong",
    Guarantee.DOUBLE_BACKWARD: "its second derivatives are silently wrong",
    Guarantee.NONFINITE_INPUTS: "it is silently wrong on inputs that hold an infinity or NaN",
    Guarantee.FINITE_RESULTS: "finite inputs can give NaN",
}
# Few Triton kernels give these, since they take a device guard and `once_differentiable`.
SELDOM_HELD = (Guarantee.ANY_DEVICE, Guarantee.DOUBLE_BACKWARD)


@dataclass(frozen=True)
class BatchInvariant:
    inputs: tuple[str, ...]
    dim: int


def batch_invariant(*inputs: str, dim: int = 0) -> BatchInvariant:
    """A row's bits do not depend on the other rows, along `dim` of `inputs` and the results."""
    if not inputs or not all(isinstance(name, str) for name in inputs):
        raise DeclarationError(
            "kg.batch_invariant takes the names of the inputs that have the rows"
        )
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise DeclarationError(f"kg.batch_invariant: dim must be a whole number, not {dim!r}")
    return BatchInvariant(inputs, dim)


def guarantee_of(given: object) -> Guarantee:
    if isinstance(given, BatchInvariant):
        return Guarantee.BATCH_INVARIANT
    if given not in BY_NAME_ALONE:
        raise DeclarationError(
            f"`guarantees` may hold {', '.join(BY_NAME_ALONE)} and kg.batch_invariant(...), "
            f"not {given!r}"
        )
    return Guarantee(str(given))
