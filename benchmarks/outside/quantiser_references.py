"""What the quantisers of `quantisers.py` compute, in plain torch and in float32."""

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def _blocks(x, size):
    """The blocks of each row, and the largest magnitude of each."""
    blocks = x.float().unflatten(-1, (-1, size))
    return blocks, blocks.abs().amax(-1, keepdim=True)


def _flat_blocks(x, size):
    """Likewise for the whole tensor as one row, whose last block is padded with zeros."""
    return _blocks(F.pad(x.flatten(), (0, -x.numel() % size)), size)


def _to_e4m3(x):
    return x.clamp(-448, 448).to(E4M3)


def _nearest(x, table):
    return (x[..., None] - table).abs().argmin(-1).to(torch.uint8)


def _e2m1_codes(x):
    """To the nearest, with ties to even. The step is 0.5 below 2, then 1, and 2 from 4."""
    size = x.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    codes = _nearest((size / step).round() * step, x.new_tensor(E2M1))
    return codes + 8 * x.signbit().to(torch.uint8)


def fp8_tiles(x, block):
    tiles = x.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scale = tiles.abs().amax((1, 3), keepdim=True) / 448
    return _to_e4m3(tiles / scale).reshape(x.shape), scale[:, 0, :, 0]


def fp8_groups(x):
    """Each group is multiplied by 448 / amax, and the reciprocal of that is returned."""
    blocks, amax = _blocks(x, 128)
    scale = 448 / amax.clamp(min=1e-12)
    return _to_e4m3(blocks * scale).flatten(-2), 1 / scale[..., 0]


def mxfp8(x):
    """With the scale of the OCP specification. The largest exponent of e4m3 is 8."""
    blocks, amax = _blocks(x, 32)
    scale = (amax.log2().floor() - 8).clamp(-127, 127).exp2()
    return _to_e4m3(blocks / scale).flatten(-2), scale[..., 0].to(torch.float8_e8m0fnu)


def table_codes(x, table, block):
    """The entry of `table` that is nearest to each value over its block's largest magnitude."""
    blocks, amax = _flat_blocks(x, block)
    codes = _nearest(blocks / amax.clamp(min=1e-30), table)
    return codes.flatten()[: x.numel()].reshape(x.shape), amax[:, 0]


def nf4(x, table, block):
    """The first code of a pair is in the high four bits."""
    codes, amax = table_codes(x, table, block)
    pairs = codes.reshape(-1, 2)
    return pairs[:, :1] << 4 | pairs[:, 1:], amax


def from_nf4(pairs, amax, table, block, shape, dtype):
    numbers = table[torch.cat([pairs >> 4, pairs & 15], 1).flatten().long()]
    return (numbers * amax.repeat_interleave(block)[: len(numbers)]).reshape(shape).to(dtype)


def int8_rows(x):
    scale = (x.float().abs().amax(-1, keepdim=True) / 127).clamp(min=1e-6)
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale


def mxfp4(x):
    """The first code of a pair is in the low four bits. The scales are e8m0 bytes."""
    blocks, amax = _blocks(x, 32)
    exponent = (amax / 6).log2().ceil().clamp(min=-30)
    codes = _e2m1_codes(blocks / exponent.exp2()).flatten(-2)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (exponent[..., 0] + 127).to(torch.uint8)


def silu_mul_fp8(x, power_of_two):
    """The activation is computed in the input's dtype, as an unfused model does."""
    gate, up = x.chunk(2, -1)
    blocks, amax = _blocks(F.silu(gate) * up, 128)
    scale = amax.clamp(min=1e-10) / 448
    if power_of_two:
        scale = scale.log2().ceil().exp2()
    return _to_e4m3(blocks / scale).flatten(-2), scale[..., 0]


def from_nvfp4(pairs, scales, global_scale, dtype):
    table = global_scale.new_tensor(E2M1 + [-size for size in E2M1])
    numbers = table[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).long()]
    return (numbers * (scales.float() * global_scale).repeat_interleave(16, 1)).to(dtype)
