"""Autograd Functions that are written in C++. Autograd itself calls their backward."""

from collections.abc import Callable
from typing import Any, Final

import torch

from kernelgauge.bridge.cuda import stand_in
from kernelgauge.bridge.cuda.calls import ExtensionCall
from kernelgauge.bridge.cuda.views import named_tensors
from kernelgauge.bridge.torch.autograd_thread import at_end_of_backward

_CPP_NODE: Final = "torch::autograd::CppNode<"

CallMaker = Callable[[str], ExtensionCall]


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def adopt_nodes(values: Any, first_number: int, make_call: CallMaker) -> None:
    """Make the backward of each new C++ Function behind these tensors a call of the extension."""
    numbers = range(first_number, next_node_number())
    if not numbers:
        return
    seen = set()
    for _, tensor in named_tensors("", values):
        pending = [tensor.grad_fn]
        while pending:
            node: Any = pending.pop()
            if node is None or node in seen or node._sequence_nr() not in numbers:
                continue
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if node.name().startswith(_CPP_NODE) and not node.metadata.get(__name__):
                node.metadata[__name__] = True
                stand_in.autograd_library().kernelgauge_mend_node(node, tensor.is_meta)
                _hook(node, make_call)


def _hook(node: Any, make_call: CallMaker) -> None:
    name = node.name().removeprefix(_CPP_NODE).removesuffix(">") + "::backward"
    running: list[tuple[ExtensionCall, int]] = []

    def before(gradients: tuple[torch.Tensor | None, ...]) -> None:
        call = make_call(name)
        call.begin({"grad_outputs": gradients})
        running.append((call, next_node_number()))
        at_end_of_backward(call.end)  # Autograd calls no hook after a node that raises.

    def after(gradients: tuple[torch.Tensor | None, ...], _: Any) -> None:
        call, first_number = running.pop()
        call.end(gradients)
        adopt_nodes(gradients, first_number, make_call)

    node.register_prehook(before)
    node.register_hook(after)
