import pytest
import torch
from kernel_calls import HIDDEN, randn

from kernelgauge import kernels, reference


def torch_layer(intermediate, norm_first):
    layer = torch.nn.TransformerEncoderLayer(
        HIDDEN, 2, intermediate, 0.0, "gelu", batch_first=True, norm_first=norm_first, device="cuda"
    )
    for param in layer.parameters():
        torch.nn.init.normal_(param, std=0.3)
    return layer


@pytest.mark.parametrize(
    ("intermediate", "norm_first"), [(None, False), (HIDDEN, True), (80, False), (77, True)]
)
def test_the_module_and_the_reference_match_torchs_layer(cuda, intermediate, norm_first):
    theirs = torch_layer(intermediate or 4 * HIDDEN, norm_first)
    ours = kernels.TransformerLayer(HIDDEN, 2, intermediate, norm_first=norm_first, device="cuda")
    ours.load_state_dict(theirs.state_dict())
    x, upstream = randn(2, 9, HIDDEN), randn(2, 9, HIDDEN)
    padding = torch.arange(9, device="cuda") >= torch.tensor([[9], [4]], device="cuda")

    def run(layer, y):
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)]

    expected = run(theirs, theirs(x, src_key_padding_mask=padding))
    torch.testing.assert_close(run(ours, ours(x, padding)), expected, rtol=1e-4, atol=1e-4)
    plain = reference.transformer_layer(
        x, dict(ours.named_parameters()), heads=2, key_padding_mask=padding, norm_first=norm_first
    )
    torch.testing.assert_close(run(ours, plain), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("argument", "sizes"),
    [("heads", (30, 4)), ("heads", (512, 2)), ("intermediate", (32, 2, 80.0))],
)
def test_impossible_sizes_are_refused(argument, sizes):
    with pytest.raises(ValueError, match=f"^{argument}"):
        kernels.TransformerLayer(*sizes)


@pytest.mark.long
def test_a_compiled_model_learns_under_autocast(cuda):
    layer = kernels.TransformerLayer(HIDDEN, 2, norm_first=True, device="cuda")
    x, target = randn(2, 8, HIDDEN).detach(), torch.randint(HIDDEN, (2, 8), device="cuda")
    optimizer = kernels.AdamW(layer.parameters(), lr=0.02)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss_of(x):
        return kernels.cross_entropy(layer(x), target)

    losses = []
    for _ in range(8):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
