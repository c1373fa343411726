"""What Vortex's Triton ops compute, in plain torch, for `capture --reference`."""

import torch
import torch.nn.functional as F


def _hcl_compute_filter(residues, log_poles, t):
    return torch.einsum("ds,dsl->dl", residues, torch.exp(log_poles[..., None] * t))


def _hcm_bias_residual(y, u, bias):
    return (y + u * bias[:, None]).to(u.dtype)


def _hcl_bias_residual_gate(y, x1v, bias, x2):
    return _hcm_bias_residual(y, x1v, bias) * x2


def _hcm_complex_mul(u_f, k_f, fft_size):
    return u_f * k_f / fft_size


def _circular(u, taps, size):
    return torch.fft.irfft(torch.fft.rfft(u, size) * torch.fft.rfft(taps, size), size)


def hcl_fft_conv(h, x1v, x2, D, L, fft_size):
    return _hcl_bias_residual_gate(_circular(x1v, h, fft_size)[..., :L], x1v, D, x2)


def hcm_fft_conv(u, k, D):
    length = u.shape[-1]
    return _hcm_bias_residual(_circular(u, k[:, 0], 2 * length)[..., :length], u, D)


def hcs_depthwise_conv(u, weight):
    return F.conv1d(F.pad(u, (weight.shape[-1] - 1, 0)), weight, groups=len(weight))


def hcs_conv(x1, x2, v, weight, bias=None, gated_bias=False, padding_mask=None):
    u = x1 * v
    z = hcs_depthwise_conv(u.float(), weight.float()).to(u.dtype)
    if bias is not None:
        z = z + bias[:, None] * (u if gated_bias else 1)
    return x2 * (z if padding_mask is None else z * padding_mask[:, None])
