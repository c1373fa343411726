"""AdamW over any number of tensors, in two launches for each pair of parameter and gradient dtypes.

The kernels find the tensors through a table of addresses. Both update rules come down to
`param * decay - rate * m / (sqrt(v) + floor)`, and differ only in `rate` and `floor`.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from kernelgauge.kernels._checks import check_choice, check_not_negative, check_tensor
from kernelgauge.kernels._launch import ceil_div, launcher

Rule = Literal["pytorch", "huggingface"]

CHUNK = 4096
TENSORS_PER_PROGRAM = 32  # one warp
ELEMENTS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# The fields of a tensor's record in the table.
PARAM, GRAD, EXP_AVG, EXP_AVG_SQ, STEP, SIZE, FIRST_CHUNK, FIELDS = map(tl.constexpr, range(8))


@triton.jit(do_not_specialize=["tensors"])
def _adamw_advance_kernel(
    table_ptr: tl.tensor, factors_ptr: tl.tensor, skip_ptr: tl.tensor, lr_ptr: tl.tensor,
    tensors: tl.int32, lr: tl.float32, log_beta1: tl.float32, log_beta2: tl.float32,
    eps: tl.float32, weight_decay: tl.float32, PYTORCH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Count the step of each tensor, and work out its decay, rate and floor."""
    if skip_ptr is not None:
        if tl.load(skip_ptr) != 0:
            return
    if lr_ptr is not None:
        lr = tl.load(lr_ptr)
    tensor = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = tensor < tensors
    step_ptrs = tl.load(table_ptr + tensor * FIELDS + STEP, mask=live, other=0)
    step_ptrs = step_ptrs.to(tl.pointer_type(tl.float32))
    step = tl.load(step_ptrs, mask=live, other=0.0) + 1
    tl.store(step_ptrs, step, mask=live)

    # 1 - beta ** step would lose three digits to cancellation at beta = 0.999.
    root = tl.sqrt_rn(-libdevice.expm1(step * log_beta2))
    rate = lr * root / -libdevice.expm1(step * log_beta1)
    decay = 1 - lr * weight_decay
    tl.store(factors_ptr + 3 * tensor, decay, mask=live)
    tl.store(factors_ptr + 3 * tensor + 1, rate if PYTORCH else rate * decay, mask=live)
    tl.store(factors_ptr + 3 * tensor + 2, eps * root if PYTORCH else eps, mask=live)


@triton.jit
def _pointers(
    address: tl.tensor, at: tl.tensor, dtype: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    pointer = address.to(tl.pointer_type(dtype))
    if WIDE:
        pointer = tl.multiple_of(pointer, 16)
    return pointer + at


@triton.jit
def _update(
    addresses: tl.tuple, at: tl.tensor, live: tl.tensor, factors_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor, weights: tl.tuple,
    PARAM_TYPE: tl.constexpr, GRAD_TYPE: tl.constexpr,
) -> None:  # fmt: skip
    WIDE: tl.constexpr = live is None
    param_ptrs = _pointers(addresses[0], at, PARAM_TYPE, WIDE)
    m_ptrs = _pointers(addresses[2], at, tl.float32, WIDE)
    v_ptrs = _pointers(addresses[3], at, tl.float32, WIDE)
    grad = tl.load(_pointers(addresses[1], at, GRAD_TYPE, WIDE), mask=live).to(tl.float32)
    param = tl.load(param_ptrs, mask=live).to(tl.float32)
    if grad_scale_ptr is not None:
        grad /= tl.load(grad_scale_ptr)
    beta1, rest1, beta2, rest2 = weights
    m = beta1 * tl.load(m_ptrs, mask=live) + rest1 * grad
    v = beta2 * tl.load(v_ptrs, mask=live) + rest2 * grad * grad
    decay, rate, floor = tl.load(factors_ptr), tl.load(factors_ptr + 1), tl.load(factors_ptr + 2)
    tl.store(param_ptrs, param * decay - rate * (m / (tl.sqrt(v) + floor)), mask=live)
    tl.store(m_ptrs, m, mask=live)
    tl.store(v_ptrs, v, mask=live)


@triton.jit(do_not_specialize=["tensors", "depth"])
def _adamw_update_kernel(
    table_ptr: tl.tensor, factors_ptr: tl.tensor, skip_ptr: tl.tensor, grad_scale_ptr: tl.tensor,
    tensors: tl.int32, depth: tl.int32,
    beta1: tl.float32, rest1: tl.float32, beta2: tl.float32, rest2: tl.float32,
    PARAM_TYPE: tl.constexpr, GRAD_TYPE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    if skip_ptr is not None:
        if tl.load(skip_ptr) != 0:
            return
    # Bisect for the last tensor that starts at or before this chunk, which passes over empty ones.
    chunk = tl.program_id(0)
    tensor, beyond = tl.zeros_like(tensors), tensors
    for _ in range(depth):
        middle = (tensor + beyond) // 2
        started = tl.load(table_ptr + middle * FIELDS + FIRST_CHUNK) <= chunk
        tensor, beyond = tl.where(started, middle, tensor), tl.where(started, beyond, middle)

    record = table_ptr + tensor * FIELDS
    param, grad = tl.load(record + PARAM), tl.load(record + GRAD)
    m, v = tl.load(record + EXP_AVG), tl.load(record + EXP_AVG_SQ)
    first, size = (chunk - tl.load(record + FIRST_CHUNK)) * CHUNK, tl.load(record + SIZE)
    addresses, weights = (param, grad, m, v), (beta1, rest1, beta2, rest2)
    factors_ptr += 3 * tensor
    if ((param | grad | m | v) % 16 == 0) & (first + CHUNK <= size):
        # Four to a thread, as float32 has them. With eight of a 16-bit tensor, the state would
        # change threads through shared memory.
        at = tl.max_contiguous(first + tl.arange(0, CHUNK), 4)
        _update(addresses, at, None, factors_ptr, grad_scale_ptr, weights, PARAM_TYPE, GRAD_TYPE)
    else:
        # Scalar accesses need an address each: a quarter at a time keeps the registers few.
        for start in range(first, tl.minimum(first + CHUNK, size), CHUNK // 4):
            part = start + tl.arange(0, CHUNK // 4)
            _update(
                addresses, part, part < size, factors_ptr, grad_scale_ptr, weights,
                PARAM_TYPE, GRAD_TYPE,
            )  # fmt: skip


def _in_one_order(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors are dense with the same strides, as in the channels-last format."""
    strides = tensors[0].stride()
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return all(tensor.permute(order).is_contiguous() for tensor in tensors)


@launcher("params", "exp_avgs", "exp_avg_sqs", "steps")
def _adamw_step(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    steps: list[Tensor], skip: Tensor | None, grad_scale: Tensor | None, lr_tensor: Tensor | None,
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float,
    pytorch: bool, bias_correction: bool,
) -> None:  # fmt: skip
    """Update tensors that share a device, a parameter dtype and a gradient dtype."""
    records: list[int] = []
    copies = []
    chunks = 0
    for p, g, m, v, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps, strict=True):
        plain = p.is_contiguous() and g.is_contiguous() and m.is_contiguous() and v.is_contiguous()
        if not (plain or _in_one_order((p, g, m, v))):
            originals = p, m, v
            p, g, m, v = p.contiguous(), g.contiguous(), m.contiguous(), v.contiguous()
            copies.append((originals, (p, m, v), g))  # g must outlive the launch too
        size = p.numel()
        records += p.data_ptr(), g.data_ptr(), m.data_ptr(), v.data_ptr(), step.data_ptr()
        records += size, chunks
        chunks += ceil_div(size, CHUNK)

    # From pinned memory the copy is queued, and the host does not wait for it.
    table = torch.tensor(records, dtype=torch.int64, device="cpu").pin_memory()
    table = table.to(params[0].device, non_blocking=True)
    count = len(params)
    factors = params[0].new_empty(count, 3, dtype=torch.float32)
    # A logarithm of -inf makes the correction 1.
    logs = [math.log(beta) if beta and bias_correction else -math.inf for beta in (beta1, beta2)]
    _adamw_advance_kernel[(ceil_div(count, TENSORS_PER_PROGRAM),)](
        table, factors, skip, lr_tensor, count, lr, *logs, eps, weight_decay,
        PYTORCH=pytorch, BLOCK=TENSORS_PER_PROGRAM, num_warps=1,
    )  # fmt: skip
    if chunks:
        _adamw_update_kernel[(chunks,)](
            table, factors, skip, grad_scale, count, (count - 1).bit_length(),
            beta1, 1 - beta1, beta2, 1 - beta2,
            ELEMENTS[params[0].dtype], ELEMENTS[grads[0].dtype], CHUNK, num_warps=8,
        )  # fmt: skip
    for originals, updated, _ in copies:
        for original, copy in zip(originals, updated, strict=True):
            if copy is not original:
                original.copy_(copy)
    torch.autograd.graph.increment_version(params)


def check_options(
    lr: float | Tensor, betas: tuple[float, float], eps: float, weight_decay: float, rule: str
) -> None:
    if not isinstance(lr, Tensor):
        check_not_negative("lr", lr)
    if len(betas) != 2 or not (0 <= betas[0] < 1 and 0 <= betas[1] < 1):
        raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
    check_not_negative("eps", eps)
    check_not_negative("weight_decay", weight_decay)
    check_choice("rule", rule, ("pytorch", "huggingface"))


def _kind(p: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Tensor) -> Hashable:
    """All that `_check_record` looks at, but for the shape itself."""
    try:
        return (
            p.dtype, g.dtype, m.dtype, v.dtype, step.dtype,
            p.get_device(), g.get_device(), m.get_device(), v.get_device(), step.get_device(),
            p.shape == g.shape == m.shape == v.shape, step.dim(), g.is_sparse,
        )  # fmt: skip
    except AttributeError:
        return None


def _check_record(at: int, p: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Tensor) -> None:
    check_tensor(f"params[{at}]", p)
    check_tensor(f"grads[{at}]", g, p.shape, beside=p)
    check_tensor(f"exp_avgs[{at}]", m, p.shape, dtypes=[torch.float32], beside=p)
    check_tensor(f"exp_avg_sqs[{at}]", v, p.shape, dtypes=[torch.float32], beside=p)
    check_tensor(f"steps[{at}]", step, [], dtypes=[torch.float32], beside=p)
    if g.is_sparse:
        raise ValueError(f"grads[{at}] must be dense, not sparse")


def _on_device_of(
    param: Tensor, name: str, value: Tensor | None, *also: torch.dtype
) -> Tensor | None:
    """A one-element option, for the GPU that `param` is on."""
    if value is None:
        return None
    check_tensor(name, value, dtypes=[torch.float32, *also])
    if value.numel() != 1:
        raise ValueError(f"{name} must hold one value, not {value.numel()}")
    return value.to(param.device, non_blocking=True)


@torch.no_grad()
def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    rule: Rule = "pytorch",
    bias_correction: bool = True,
    skip: Tensor | None = None,
    grad_scale: Tensor | None = None,
) -> None:
    """Take one AdamW step, updating `params`, both moments and `steps` in place.

    The moments are float32, and each of `steps` is a float32 scalar on the GPU that starts at 0.
    The "pytorch" rule decays first and adds `eps` after the bias correction; "huggingface" folds
    the correction into the step size and decays last. If the one-element tensor `skip` is not 0,
    nothing changes, `steps` included. Gradients are divided by `grad_scale` as they are read.
    """
    check_options(lr, betas, eps, weight_decay, rule)
    lists = {"grads": grads, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs, "steps": steps}
    for name, tensors in lists.items():
        if len(tensors) != len(params):
            raise ValueError(
                f"{name} must be as long as params ({len(params)}), not {len(tensors)}"
            )

    # Records of one kind pass or fail together, so only the first of each is checked in full.
    groups: dict[Hashable, list[tuple[Tensor, ...]]] = {}
    for at, record in enumerate(zip(params, *lists.values(), strict=True)):
        kind = _kind(*record)
        if kind not in groups:
            _check_record(at, *record)
            groups[kind] = []
        groups[kind].append(record)

    lr_tensor, lr = (lr, 0.0) if isinstance(lr, Tensor) else (None, lr)
    for records in groups.values():
        first = records[0][0]
        _adamw_step(
            *[list(column) for column in zip(*records, strict=True)],
            _on_device_of(first, "skip", skip, torch.bool, torch.int32, torch.int64),
            _on_device_of(first, "grad_scale", grad_scale),
            _on_device_of(first, "lr", lr_tensor),
            float(lr), float(betas[0]), float(betas[1]), float(eps), float(weight_decay),
            rule == "pytorch", bias_correction,
        )  # fmt: skip
