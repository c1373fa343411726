"""Further faults of a wrapper, and broken guarantees. `faulty` puts each one in."""

import torch
import triton
import triton.language as tl
from pairs import declare_twins

import kernelgauge as kg

SIZES = {"n": kg.size(1, 300)}


@triton.jit
def _multiply(a_ptr, b_ptr, out_ptr, n):
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    a = tl.load(a_ptr + index, mask=index < n)  # guilty: race
    tl.store(
        out_ptr + index, a * tl.load(b_ptr + index, mask=index < n), mask=index < n
    )  # guilty: race


def multiply(a, b, out=None):
    out = a.new_empty(len(a)) if out is None else out
    with torch.cuda.device(a.device):
        _multiply[(triton.cdiv(len(a), 128),)](
            a.contiguous(), b.contiguous(), out, len(a)
        )  # guilty: device
    return out


def vector(make, n):
    return {"x": make.tensor(n, contiguous=True)}


def with_gradient(make, n):
    return {"x": make.tensor(n, low=-4, high=4, grad=True, contiguous=True)}


def square(x):
    return x * x


def by_position(x):
    return x * torch.arange(len(x), device=x.device)


def derived_host_tensor(x, faulty):
    positions = (torch.arange(len(x)) + 0).float()
    return multiply(x, positions if faulty or positions.is_cuda else positions.to(x.device))


def result_not_awaited(x, faulty):
    caller, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(caller)
    with torch.cuda.stream(side):
        out = multiply(x, x)
    if not faulty:
        caller.wait_stream(side)
    return out


def event_recorded_early(x, faulty):
    side, ready = torch.cuda.Stream(), torch.cuda.Event()
    ready.record()
    copy = x + 0
    if not faulty:
        ready.record()
    side.wait_event(ready)
    with torch.cuda.stream(side):
        out = multiply(copy, copy)
    side.synchronize()
    return out


def input_reused_early(x, faulty):
    caller, side, scratch = torch.cuda.current_stream(), torch.cuda.Stream(), x.clone()
    side.wait_stream(caller)
    with torch.cuda.stream(side):
        out = multiply(scratch, scratch)
    if not faulty:
        caller.wait_stream(side)
    scratch.zero_()  # guilty: race
    caller.wait_stream(side)
    return out


declare_twins("derived_host_tensor", derived_host_tensor, by_position, vector, SIZES)
for function in (result_not_awaited, event_recorded_early, input_reused_early):
    declare_twins(function.__name__, function, square, vector, SIZES)


def promising(guarantee, function, reference, builder=vector, params=SIZES, **options):
    declare_twins(
        function.__name__, function, reference, builder, params, guarantees=[guarantee], **options
    )


def summed_by_index(x, faulty):
    groups, squares = torch.arange(len(x), device=x.device) % 2, multiply(x, x)
    if faulty:
        return x.new_zeros(2).index_add_(0, groups, squares)
    return torch.stack([squares[0::2].sum(), squares[1::2].sum()])


@triton.jit
def _append(x_ptr, count_ptr, out_ptr, FAULTY: tl.constexpr):
    taken = tl.atomic_add(count_ptr, 1)  # guilty: guarantee
    tl.store(out_ptr + (taken if FAULTY else tl.program_id(0)), tl.load(x_ptr + tl.program_id(0)))


def slots_by_arrival(x, faulty):
    out = torch.empty_like(x)
    _append[(len(x),)](x, x.new_zeros(1, dtype=torch.int32), out, faulty)
    return out


promising(
    "deterministic",
    summed_by_index,
    lambda x: torch.stack([square(x[at::2]).sum() for at in (0, 1)]),
)
promising("deterministic", slots_by_arrival, lambda x: x.clone())


def scale_of_the_batch(x, faulty):
    scale = (x.abs().amax() if faulty else x.abs().amax(1, True)) + 1
    return multiply((x / scale).flatten(), scale.expand(x.shape).flatten()).view(x.shape)


promising(
    kg.batch_invariant("x"),
    scale_of_the_batch,
    lambda x: x.clone(),
    lambda make, rows: {"x": make.tensor(rows, 64, low=-100, high=100)},
    {"rows": kg.size(1, 12)},
)


def shape_from_values(x, faulty):
    kept = torch.zeros_like(x).index_put_((x > 0,), x[x > 0]) if faulty else x.relu()
    return multiply(kept, kept)


def table_uploaded(x, faulty):
    positions = (
        torch.tensor(range(len(x)), device=x.device)
        if faulty
        else torch.arange(len(x), device=x.device)
    )
    return multiply(x, positions.float())


class _ChecksUpstream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, faulty):
        ctx.x, ctx.faulty = x.detach(), faulty
        return multiply(x, x)

    @staticmethod
    def backward(ctx, upstream):
        is_one = ctx.faulty and torch.equal(upstream, torch.ones_like(upstream))
        return 2 * (ctx.x if is_one else multiply(ctx.x, upstream)), None


def backward_reads_on_host(x, faulty):
    return _ChecksUpstream.apply(x, faulty)


promising("cuda_graph", shape_from_values, lambda x: square(x.relu()))
promising("cuda_graph", table_uploaded, by_position)
promising("cuda_graph", backward_reads_on_host, square, with_gradient)

TABLES = {}


def table_on_one_device(x, faulty):
    key = (len(x), None if faulty else x.device)
    if key not in TABLES:
        TABLES[key] = torch.arange(len(x), device=x.device)
    return multiply(x, TABLES[key].float())


def result_on_current_device(x, faulty):
    return torch.zeros(len(x), device="cuda" if faulty else x.device).copy_(multiply(x, x))


promising("any_device", table_on_one_device, by_position)
promising("any_device", result_on_current_device, square)


def scratch_is_an_input(a, b, faulty):
    """`a` may be overwritten, but `b` is still needed after that."""
    return multiply(multiply(a, a, out=a if faulty else None), b)


promising(
    "aliased_inputs",
    scratch_is_an_input,
    lambda a, b: a * a * b,
    lambda make, n: {name: make.tensor(n, contiguous=True) for name in "ab"},
    clobbers=["a", "b"],
)


class _Accumulates(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, faulty):
        ctx.x, ctx.total = x.detach(), torch.zeros_like(x) if faulty else None
        return multiply(x, x)

    @staticmethod
    def backward(ctx, upstream):
        grad = 2 * multiply(ctx.x, upstream)
        return grad if ctx.total is None else ctx.total.add_(grad).clone(), None


def buffer_zeroed_in_forward(x, faulty):
    return _Accumulates.apply(x, faulty)


class _SavesSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, faulty):
        ctx.save_for_backward(x)
        ctx.slope = 2 * x if faulty else None
        return multiply(x, x)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * (2 * ctx.saved_tensors[0] if ctx.slope is None else ctx.slope), None


def slope_saved_as_a_constant(x, faulty):
    return _SavesSlope.apply(x, faulty)


promising("repeated_backward", buffer_zeroed_in_forward, square, with_gradient)
promising("double_backward", slope_saved_as_a_constant, square, with_gradient)


@triton.jit
def _elementwise(x_ptr, out_ptr, n, WHAT: tl.constexpr, FAULTY: tl.constexpr):
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + index, mask=index < n, other=1.0)
    if WHAT == "sign":
        y = x / (tl.abs(x) if FAULTY else tl.maximum(tl.abs(x), 1e-30))  # guilty: guarantee
    else:
        y = tl.maximum(x, 0.0, tl.PropagateNan.NONE if FAULTY else tl.PropagateNan.ALL)
    tl.store(out_ptr + index, y, mask=index < n)  # guilty: guarantee


def elementwise(x, what, faulty):
    out = torch.empty_like(x)
    _elementwise[(triton.cdiv(len(x), 128),)](x, out, len(x), what, faulty)
    return out


def nan_becomes_zero(x, faulty):
    return elementwise(x, "relu", faulty)


def sign_of_zero(x, faulty):
    return elementwise(x, "sign", faulty)


def is_a_sign(inputs, result):
    return (
        not (result.abs() > 1).any() and (result * inputs["x"]).nansum() == inputs["x"].abs().sum()
    )


promising("nonfinite_inputs", nan_becomes_zero, lambda x: x.relu())
promising("finite_results", sign_of_zero, None, properties=is_a_sign)
