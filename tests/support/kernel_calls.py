"""Small arguments for each bundled kernel, at any token count."""

import torch

from kernelgauge import kernels

HIDDEN = 32
# Those that have a backward pass.
OPS = (
    "attention", "cross_entropy", "fp8_linear", "layer_norm", "linear", "moe", "rms_norm",
    "softmax", "swiglu", "transformer_layer",
)  # fmt: skip


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda").requires_grad_()


def arguments(op, tokens=5, dtype=torch.float32):
    def new(*shape):
        return randn(*shape, dtype=dtype)

    x = new(2, tokens, HIDDEN)
    padding = torch.arange(2 * tokens, device="cuda").view(2, tokens) % 3 == 2
    match op:
        case "attention":
            query, key, value = (new(2, heads, tokens, 24) for heads in (4, 2, 2))
            options = {"causal": True, "key_padding_mask": padding}
            return {"query": query, "key": key, "value": value, **options}
        case "cross_entropy":
            target = torch.randint(HIDDEN, (2, tokens), device="cuda")
            return {"logits": x, "target": target, "label_smoothing": 0.1}
        case "fp8_linear":
            return {"x": x, "weight": new(48, HIDDEN), "bias": new(48)}
        case "layer_norm":
            return {"x": x, "weight": new(HIDDEN), "bias": new(HIDDEN), "residual": new(*x.shape)}
        case "linear":
            return {"x": x, "weight": new(48, HIDDEN), "bias": new(48), "activation": "gelu"}
        case "moe":
            weights = {"gate_up": new(4, 32, HIDDEN) / 4, "down": new(4, HIDDEN, 16) / 4}
            weights = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
            return {"x": x, "router_logits": new(2, tokens, 4), **weights, "top_k": 2}
        case "paged_attention":
            tables = torch.arange(2 * tokens, device="cuda").view(2, tokens).flip(1)
            key_cache, value_cache = (new(2 * tokens, 4, 2, 24).detach() for _ in range(2))
            return {
                "query": new(2, 4, 24).detach(),
                "key_cache": key_cache,
                "value_cache": value_cache,
                "block_tables": tables,
                "lengths": torch.tensor([4 * tokens - 1, 2], device="cuda"),
            }
        case "rms_norm":
            return {"x": x, "weight": new(HIDDEN)}
        case "softmax":
            return {"x": x}
        case "swiglu":
            return {"gate": x, "up": new(*x.shape)}
        case "transformer_layer":
            layer = kernels.TransformerLayer(HIDDEN, 2, device="cuda", dtype=dtype)
            weights = dict(layer.named_parameters())
            return {"x": x, "weights": weights, "heads": 2, "key_padding_mask": padding}


def adamw_arguments(shapes=((3, 5), (7,)), dtype=torch.float32):
    def zeros(shape):
        return torch.zeros(shape, device="cuda")

    return {
        "params": [randn(*shape, dtype=dtype) for shape in shapes],
        "grads": [randn(*shape, dtype=dtype).detach() for shape in shapes],
        "exp_avgs": [zeros(shape) for shape in shapes],
        "exp_avg_sqs": [zeros(shape) for shape in shapes],
        "steps": [zeros(()) for _ in shapes],
    }


def with_gradients(function, inputs):
    """The results of a call, then the gradients of the sum of their squares."""
    results = function(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    given = [*inputs.values(), *inputs.get("weights", {}).values()]
    leaves = [one for one in given if isinstance(one, torch.Tensor) and one.requires_grad]
    gradients = torch.autograd.grad(results, leaves, [2 * result.detach() for result in results])
    return [*results, *gradients]
