"""What `paged_attention` promises beyond the values that its suite checks."""

import torch
from kernel_calls import arguments
from torch._dynamo.testing import CompileCounterWithBackend

from kernelgauge import bridge, kernels, reference


def test_the_reference_is_attention_over_the_gathered_tokens():
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 4, 1, 8), torch.randn(1, 2, 6, 8), torch.randn(1, 2, 6, 8)
    caches = [part[0].transpose(0, 1).reshape(3, 2, 2, 8)[[2, 0, 1]] for part in (key, value)]
    actual = reference.paged_attention(
        query[:, :, 0], *caches, torch.tensor([[1, -1, 2, 0]]), torch.tensor([7])
    )
    expected = reference.attention(query, key[:, :, :5], value[:, :, :5])
    torch.testing.assert_close(actual, expected[:, :, 0])


def test_slots_that_hold_no_token_may_hold_anything(cuda):
    inputs = arguments("paged_attention", tokens=2)
    clean = kernels.paged_attention(**inputs)
    for cache in (inputs["key_cache"], inputs["value_cache"]):
        cache[0, 3:], cache[2], cache[3, 2:] = torch.nan, torch.nan, torch.inf
    assert torch.equal(kernels.paged_attention(**inputs), clean)


def test_the_width_of_the_table_changes_no_bit(cuda):
    inputs = arguments("paged_attention", tokens=150)
    wider = torch.nn.functional.pad(inputs["block_tables"], (0, 5000), value=-1)
    padded = kernels.paged_attention(**inputs | {"block_tables": wider})
    assert torch.equal(padded, kernels.paged_attention(**inputs))


def test_one_compiled_graph_serves_every_length(cuda):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(kernels.paged_attention, fullgraph=True, backend=counter, dynamic=True)
    for tokens in (5, 190):
        inputs = arguments("paged_attention", tokens)
        assert torch.equal(compiled(**inputs), kernels.paged_attention(**inputs))
    torch.compiler.reset()
    assert counter.frame_count == 1


def test_lengths_never_change_which_kernels_are_compiled(cuda):
    variants = set()
    for tokens in (1, 2, 16, 17, 5000):
        inputs = arguments("paged_attention", tokens, torch.bfloat16)
        with bridge.dry_run() as dry:
            kernels.paged_attention(**inputs)
        variants.add(frozenset((one.name, one.specialization) for one in dry.launches))
    assert [len(launches) for launches in variants] == [2]
