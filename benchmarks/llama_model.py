"""A small Hugging Face Llama with random weights, and its copy with Liger's kernels.

It needs `transformers` and `liger-kernel`, and downloads nothing. Call these functions on a GPU or
inside `kg.emulate()`.
"""

import copy

import torch

VOCABULARY = 256


def plain_llama(layers: int = 2, dtype: torch.dtype = torch.bfloat16) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:  # Weights of 1 would hide a kernel that ignores them.
            torch.nn.init.normal_(weight, 1.0, 0.1)
    return model.to("cuda", dtype).train()


def with_liger(plain: torch.nn.Module) -> torch.nn.Module:
    """A patched copy. Liger patches RoPE in Llama's Python module, and so for `plain` as well."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    patched = copy.deepcopy(plain)
    apply_liger_kernel_to_llama(model=patched)
    return patched


def batch(seed: int = 0, rows: int = 2, tokens: int = 12) -> dict[str, torch.Tensor]:
    """The keyword arguments of a training step."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (rows, tokens), generator=generator).to("cuda")
    return {"input_ids": ids, "labels": ids}
