"""Run each side of a piece once, to learn what the judge must be asked."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.bridge.torch.dispatch.mode import DispatchMode, PassiveMode
from kernelgauge.bridge.torch.dispatch.operators import has_python_body, is_custom
from kernelgauge.check.models.excerpts import Excerpt
from kernelgauge.check.models.pieces import Piece
from kernelgauge.check.models.trees import is_same
from kernelgauge.generate.copies import tensors
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import UsageError
from kernelgauge.model.options import UPSTREAM
from kernelgauge.model.tree import GRAD, RESULT
from kernelgauge.repro.calls.real_call import RealCall, call_of_pair
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform


@dataclass
class ExcerptFacts:
    """What one run of an excerpt did."""

    results: dict[str, Any] = field(default_factory=dict)  # by key
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # by input, where one arrived
    passed_on: dict[str, str] = field(default_factory=dict)  # results that are an unchanged input
    overwritten: set[str] = field(default_factory=set)  # inputs, and perhaps UPSTREAM
    operators: list[Any] = field(default_factory=list)
    kernels: set[str] = field(default_factory=set)
    # The states of torch's generators after the forward pass, if that drew random numbers.
    generators: list[torch.Tensor] = field(default_factory=list)
    has_other_leaves: bool = False  # Its results depend on a trainable tensor that is no input.
    has_returned: bool = False
    error: Exception | None = None

    @property
    def native_operators(self) -> set[str]:
        """The operators of libraries that are not written in Python."""
        called = [func for func in self.operators if isinstance(func, torch._ops.OpOverload)]
        custom = filter(is_custom, called)
        return {str(func) for func in custom if not has_python_body(func, ("CUDA", "CPU"))}


class _OperatorLog(DispatchMode):
    """Compiled code runs as it was written, as a reference does under the oracle."""

    def __init__(self, operators: list[Any]) -> None:
        super().__init__()
        self._operators = operators

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._operators.append(func)
        return func(*args, **(kwargs or {}))


class _CompilingOperatorLog(PassiveMode, _OperatorLog):
    """Compiled code runs as it does for the user."""


def _generators(device: torch.device) -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return states


def _leaves_behind(ends: Iterable[torch.Tensor]) -> set[int]:
    """The identities of the leaves of the autograd graph that leads to these tensors."""
    nodes = [end.grad_fn for end in ends if end.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def real_call(
    piece: Piece, kernel: Any, reference: Any, inputs: Mapping[str, torch.Tensor], **options: Any
) -> RealCall:
    name = type(piece.call.module).__name__
    call = call_of_pair(kernel, reference, (), inputs, name=name, **options)
    return replace(call, autocast=piece.call.autocast)


def facts_of(piece: Piece, excerpt: Excerpt, platform: Platform) -> ExcerptFacts:
    facts = ExcerptFacts()

    def function(**inputs: torch.Tensor) -> dict[str, Any]:
        before = _generators(platform.device)
        run = excerpt.run(inputs)
        after = _generators(platform.device)
        if not all(map(torch.equal, before, after)):
            facts.generators = after
        facts.has_returned, facts.passed_on = True, run.passed_on
        given = _leaves_behind(inputs.values()) | set(map(id, inputs.values()))
        facts.has_other_leaves = bool(_leaves_behind(tensors(run.results).values()) - given)
        return run.results

    writable = [name for name in piece.inputs if name not in piece.weights]
    call = real_call(piece, function, function, piece.inputs, clobbers=writable)
    upstream = {(1, f"{RESULT}.{key}"): gradient for key, gradient in piece.upstream.items()}
    sample = Sample(Case({}, call.dtype), [call.inputs], upstream=upstream)
    log = (_OperatorLog if excerpt.is_twin else _CompilingOperatorLog)(facts.operators)
    side = Side(call.op, call.op.kernel, sample, platform.device, log)
    with session_on(platform) as session:
        try:
            [outputs] = side.run()
        except UsageError:
            raise
        except Exception as error:
            facts.error = error
        facts.error = session.problem or facts.error
        facts.kernels = {launch.kernel for launch in session.launches}
    if facts.error is not None:
        return facts

    for name, value in outputs.values.items():
        if name not in outputs.gradients:
            facts.results[name.removeprefix(f"{RESULT}.")] = value
        elif name not in outputs.missing:
            facts.gradients[name.removesuffix(GRAD)] = value
    facts.passed_on = {
        key: name
        for key, name in facts.passed_on.items()
        if is_same(facts.results[key], call.inputs[name].to(facts.results[key].dtype))
    }
    for name, tensor in outputs.inputs.items():
        if not is_same(tensor, call.inputs[name]):
            facts.overwritten.add(name)
    if not all(is_same(grad, upstream[1, name]) for name, grad in outputs.upstream.items()):
        facts.overwritten.add(UPSTREAM)
    return facts


def session_on(platform: Platform) -> AbstractContextManager[bridge.Session]:
    return bridge.session(platform.device, platform.gpu, platform.tuning(), platform.emulation)


def ran_the_same_code(ours: ExcerptFacts, theirs: ExcerptFacts) -> bool:
    """Whether both ran the same torch operators and no kernel, and gave the same bits."""
    if ours.error or ours.kernels or theirs.kernels or ours.operators != theirs.operators:
        return False
    for mine, other in ((ours.results, theirs.results), (ours.gradients, theirs.gradients)):
        if mine.keys() != other.keys() or not all(is_same(mine[key], other[key]) for key in mine):
            return False
    return ours.overwritten == theirs.overwritten


def draws_other_numbers(ours: ExcerptFacts, theirs: ExcerptFacts) -> bool:
    """Whether both may draw random numbers, and not the same ones."""
    if not theirs.generators or not (ours.generators or ours.kernels):
        return False
    # Fused attention draws other numbers than the oracle's attention does.
    if any("scaled_dot_product" in str(operator) for operator in ours.operators):
        return True
    pairs = itertools.zip_longest(ours.generators, theirs.generators)
    return not all(itertools.starmap(is_same, pairs))
