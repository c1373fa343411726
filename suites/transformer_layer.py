import functools
from typing import Any

import torch
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._padding import KINDS, padding_mask
from kernelgauge.suites._promises import IN_A_MODEL


def stacked(layer: Any) -> Any:
    def stack(x: Tensor, layers: list[dict[str, Tensor]], **options: Any) -> Tensor:
        for weights in layers:
            x = layer(x, weights, **options)
        return x

    return stack


@functools.cache
def bare_layer(hidden: int, heads: int, intermediate: int, norm_first: bool) -> torch.nn.Module:
    return torch.nn.TransformerEncoderLayer(
        hidden,
        heads,
        intermediate,
        0.0,
        "gelu",
        batch_first=True,
        norm_first=norm_first,
        device="meta",
    )


def call_with(module: torch.nn.Module, weights: dict[str, Tensor], args: tuple[Any, ...]) -> Any:
    """`torch.compile` of `functional_call` itself captures nothing, since it skips torch's code."""
    return torch.func.functional_call(module, weights, args)


def as_torch_layers(run: Any) -> Any:
    """Give `run` torch's own module, built outside whatever `torch.compile` traces."""

    def layer(
        x: Tensor,
        weights: dict[str, Tensor],
        heads: int,
        key_padding_mask: Tensor | None,
        norm_first: bool,
        **_: Any,
    ) -> Tensor:
        module = bare_layer(x.shape[2], heads, len(weights["linear1.bias"]), norm_first)
        return run(module=module, weights=weights, args=(x, None, key_padding_mask))

    return stacked(layer)


@kg.op(
    kernel=stacked(kernels.transformer_layer),
    reference=stacked(reference.transformer_layer),
    params={
        "layers": [2, 1, 3],
        "batch": kg.size(0, 2),
        "length": kg.size(0, 70),
        "heads": kg.size(1, 3),
        "head_size": kg.size(1, 24),
        "expansion": [4, 1, 2.5, "odd"],
        "norm_first": [False, True],
        "padding": KINDS,
        "activation": ["gelu", "gelu_tanh"],
    },
    known=[
        kg.known(
            "attention keeps its output in the op's dtype for backward, as flash attention does",
            kind="rounding",
        )
    ],
    # Several bands of row tiles, and more than one program across the widest gradient.
    cases=[
        {"layers": 1, "batch": 8, "length": 140, "heads": 3, "head_size": 88, "dtype": "float32"}
    ],
    workloads=[
        # BERT large, and ViT-H/14 with its heads of 80
        {
            "batch": 64,
            "length": 512,
            "heads": 16,
            "head_size": 64,
            "padding": "trailing",
            "layers": 1,
            "dtype": "bfloat16",
        },
        {
            "batch": 128,
            "length": 257,
            "heads": 16,
            "head_size": 80,
            "norm_first": True,
            "layers": 1,
            "dtype": "bfloat16",
        },
    ],
    dry_runs=[
        {"layers": 1, "length": 2**22 + 200, "heads": 2, "head_size": 128, "dtype": "bfloat16"},
        {"layers": 1, "batch": 2**19 + 1, "length": 4096, "dtype": "bfloat16"},
    ],
    guarantees=IN_A_MODEL,
    baselines={name: as_torch_layers(run) for name, run in baselines(call_with).items()},
)
def transformer_layer(
    make: kg.Make, layers: int, batch: int, length: int, heads: int, head_size: int,
    expansion: float | str, padding: str, **options: Any,
) -> dict[str, Any]:  # fmt: skip
    hidden = heads * head_size
    intermediate = 3 * hidden | 1 if isinstance(expansion, str) else int(expansion * hidden)
    shapes = kernels.TransformerLayer(hidden, heads, intermediate, device="meta").state_dict()
    return {
        "x": make.tensor(batch, length, hidden, grad=True),
        "layers": [
            {name: make.tensor(*like.shape, grad=True) for name, like in shapes.items()}
            for _ in range(layers)
        ],
        "heads": heads,
        "key_padding_mask": padding_mask(make, padding, batch, length),
        **options,
    }
