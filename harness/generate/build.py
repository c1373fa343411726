"""Run an op's builder."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kernelgauge import bridge
from kernelgauge.bridge.torch.dispatch.value_checks import raising_as_on_a_cpu
from kernelgauge.generate.copies import tensors
from kernelgauge.generate.layouts import lay_out, overlaps_itself
from kernelgauge.generate.make import Make
from kernelgauge.generate.values import fill
from kernelgauge.model.case import PLAIN, Case, Sample, TensorSpec
from kernelgauge.model.errors import (
    DeclarationError,
    NoMemory,
    Unsupported,
    describe,
    is_out_of_memory,
)
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op, format_params
from kernelgauge.model.options import UPSTREAM
from kernelgauge.model.tree import is_under, map_leaves

# Streams of random numbers, kept apart: an upstream gradient equal to an input hides faults.
_INPUTS, _EARLIER, _UPSTREAM = range(3)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators, and hand the caller's state back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def written_inputs(op: Op, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The input tensors that the kernel may write to."""
    roots = (*op.mutates, *op.clobbers)
    found = tensors(inputs).items()
    return {path: tensor for path, tensor in found if any(is_under(path, root) for root in roots)}


def _call_builder(op: Op, params: Mapping[str, Any], make: Make) -> dict[str, Any]:
    seed = int(np.random.default_rng([*make._seed, make.step]).integers(1 << 62))
    try:
        with (
            seeded(seed, make.device),
            torch.enable_grad(),
            bridge.default_device(make.device),
            raising_as_on_a_cpu(make.device),
        ):
            inputs = op.builder(make, **params)
    except Unsupported:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise NoMemory(f"the builder ran out of memory: {describe(error)}") from error
        place = f" for {format_params(params)}" if params else ""
        raise DeclarationError(f"the builder raised{place}: {describe(error)}") from error
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise DeclarationError(
            f"the builder must return a dict of inputs by name, not {type(inputs).__name__}"
        )
    for argument, names in (("mutates", op.mutates), ("clobbers", op.clobbers)):
        for name in names:
            known = name in inputs or any(is_under(path, name) for path in tensors(inputs))
            if not known and name != UPSTREAM:
                raise DeclarationError(
                    f"`{argument}` names `{name}`, but the inputs are {', '.join(inputs)}"
                )
    return dict(inputs)


def _build_step(
    op: Op, case: Case, device: torch.device, step: int, stream: int
) -> tuple[dict[str, Any], dict[str, TensorSpec]]:
    """The inputs and their specs. A layout that the builder or the op cannot take is dropped."""

    def without(*layouts: str) -> tuple[TensorSpec, ...]:
        plain = PLAIN.layout
        return tuple(
            replace(spec, layout=plain) if spec.layout in layouts else spec for spec in case.specs
        )

    plainest = without(*(spec.layout for spec in case.specs))
    for specs in dict.fromkeys([case.specs, without("expanded"), plainest]):
        make = Make(case.dtype, device, step, (case.seed, stream), specs)
        try:
            inputs = _call_builder(op, case.params, make)
        except DeclarationError:
            if specs == plainest:
                raise
            continue  # `.view()` and the like need a contiguous tensor
        edited = [made for made, _ in make._made if made._version]
        if not any(map(overlaps_itself, [*edited, *written_inputs(op, inputs).values()])):
            break
    if case.guarantee is Guarantee.ALIASED_INPUTS:
        inputs = _with_one_tensor_twice(op, inputs, make, case.seed)
    spec_of = {made.untyped_storage(): spec for made, spec in make._made}
    return inputs, {
        path: spec_of[tensor.untyped_storage()]
        for path, tensor in tensors(inputs).items()
        if tensor.layout == torch.strided and tensor.untyped_storage() in spec_of
    }


def _with_one_tensor_twice(op: Op, inputs: dict[str, Any], make: Make, seed: int) -> dict[str, Any]:
    """Pick two float inputs of the same form and range, and pass one tensor for both."""
    given = {
        path: tensor
        for path, tensor in tensors(inputs).items()
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel()
        if not any(is_under(path, root) for root in op.mutates)
    }

    def form(tensor: torch.Tensor) -> tuple[Any, ...]:
        return (
            tensor.shape,
            tensor.dtype,
            tensor.requires_grad,
            make._ranges.get(tensor.untyped_storage()),
        )

    pairs = [
        (a, b) for a, b in itertools.combinations(given, 2) if form(given[a]) == form(given[b])
    ]
    if not pairs:
        return inputs
    kept, replaced = pairs[seed % len(pairs)]
    return map_leaves(lambda path, leaf: given[kept] if path == replaced else leaf, inputs)


def build_earlier(op: Op, case: Case, device: torch.device) -> dict[str, Any]:
    """The inputs of the call before: those of `tuned_by`, or other values for the same params."""
    if case.earlier_case is not None:
        return _build_step(op, case.earlier_case, device, 1, _INPUTS)[0]
    return _build_step(op, case, device, 1, _EARLIER)[0]


def build_sample(op: Op, case: Case, device: torch.device) -> Sample:
    built = [_build_step(op, case, device, step, _INPUTS) for step in range(1, op.steps + 1)]
    earlier = build_earlier(op, case, device) if case.second_call or case.tuned_by else None
    return Sample(case, [inputs for inputs, _ in built], earlier, specs=built[0][1])


def build_upstream(case: Case, step: int, index: int, like: torch.Tensor) -> torch.Tensor:
    """The gradient that arrives at the `index`-th differentiable result."""
    spec = case.upstream[index % len(case.upstream)]
    rng = np.random.default_rng([case.seed, _UPSTREAM, step, index])
    shape, dtype = tuple(like.shape), like.dtype.to_real()
    values = fill(spec.values, shape, dtype, rng)
    if like.is_complex():
        values = torch.complex(values, fill(spec.values, shape, dtype, rng))
    return lay_out(values.to(like.device), spec.layout, rng)


def build_workload(
    op: Op,
    params: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device | str,
    seed: int = 0,
) -> dict[str, Any]:
    """Contiguous inputs with normal values. On `meta`, small integer tensors stay real."""
    return _call_builder(op, params, Make(dtype, torch.device(device), 1, (seed,), None))
