"""Small launches that cover the language. Each returns what it computed and what it should have."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

SAMPLES = {}


def sample(function):
    SAMPLES[function.__name__] = function
    return function


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).cuda()


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed)).int().cuda()


@triton.jit
def _classify(x):
    if x < 0:
        return -x
    if x < 1:
        return x * 0
    return x + 10


@triton.jit(noinline=True)
def _steps_to_one(n):
    steps = 0
    while n != 1:
        if n % 2 == 0:
            n = n // 2
        else:
            n = 3 * n + 1
        steps += 1
    return steps


@triton.jit
def _diverge(x_ptr, y_ptr, counts_ptr, out_ptr):
    pid = tl.program_id(0)
    if pid % 7 == 3:
        return
    lane = tl.arange(0, 4)
    if pid % 2:
        source = x_ptr + lane
    else:
        source = y_ptr + lane
    total = tl.zeros((4,), tl.float32)
    for outer in range(tl.load(counts_ptr + pid), 0, -1):
        for _ in range(pid % 3):
            total += _classify(tl.load(x_ptr + outer))
        total += tl.load(source)
        source += 4
    tl.store(out_ptr + pid * 4 + lane, total + _steps_to_one(pid + 1))


@sample
def divergent_control_flow():
    x, y, counts, out = randn(32), randn(32, seed=1), randint(8, 40), randn(40, 4) * 0
    _diverge[(40,)](x, y, counts, out)
    classes, expected = torch.where(x < 0, -x, (x + 10) * (x >= 1)), out * 0
    for pid, count in enumerate(counts.tolist()):
        n, steps = pid + 1, 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        rows = (x if pid % 2 else y).view(8, 4)[:count].sum(0)
        expected[pid] = (rows + classes[1 : count + 1].sum() * (pid % 3) + steps) * (pid % 7 != 3)
    return out, expected


@triton.jit
def _then(gain_a, bias_a, gain_b, bias_b):
    return gain_a * gain_b, bias_a * gain_b + bias_b


@triton.jit
def _rows(x_ptr, y_ptr, out_ptr, N: tl.constexpr):
    lane = tl.arange(0, N)
    x, y = tl.load(x_ptr + tl.program_id(0) * N + lane), tl.load(y_ptr + lane)
    out_ptr += tl.program_id(0) * 9 * N + lane
    bins = (tl.abs(x) * 4).to(tl.int32)
    tl.store(out_ptr, tl.associative_scan((x, y), 0, _then)[1])
    tl.store(out_ptr + N, tl.reduce((x, y), 0, _then)[0])
    tl.store(out_ptr + 2 * N, tl.cumsum(x, 0, reverse=True))
    tl.store(out_ptr + 3 * N, tl.sort(x, descending=True))
    tl.store(out_ptr + 4 * N, tl.argmax(bins, 0) + 100 * tl.argmin(x, 0))
    tl.store(out_ptr + 5 * N, tl.histogram(bins, N, mask=x > 0))
    tl.store(out_ptr + 6 * N, tl.gather(y, bins, 0))
    tl.store(out_ptr + 7 * N, tl.flip(x, 0))
    tl.store(out_ptr + 8 * N, tl.map_elementwise(_classify, x))


@sample
def reductions_scans_and_sorts():
    x, y, out = randn(5, 32), randn(32, seed=1), randn(5, 9, 32)
    _rows[(5,)](x, y, out, N=32)
    bins, states = (x.abs() * 4).long(), [y[0].expand(5)]
    for at in range(1, 32):
        states.append(states[-1] * x[:, at] + y[at])
    expected = [
        torch.stack(states, 1),
        x.prod(1, keepdim=True),
        x.flip(1).cumsum(1).flip(1),
        x.sort(descending=True).values,
        (bins.argmax(1) + 100 * x.argmin(1))[:, None],
        torch.zeros_like(x).scatter_add(1, bins, (x > 0).float()),
        y[bins],
        x.flip(1),
        torch.where(x < 0, -x, (x + 10) * (x >= 1)),
    ]
    return out, torch.stack([one.float().expand(5, 32) for one in expected], 1)


@triton.jit
def _shuffle(x_ptr, out_ptr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    even, odd = tl.split(tl.load(x_ptr + at).reshape(32, 2))
    cube = tl.join(odd, even * 2).reshape(2, 4, 8).permute(2, 0, 1)
    tl.store(tl.trans((out_ptr + at).reshape(8, 8)), cube.reshape(8, 8))


@sample
def split_join_and_transpose():
    x, out = randn(3, 32, 2), randn(3, 8, 8)
    _shuffle[(3,)](x, out)
    cube = torch.stack([x[..., 1], x[..., 0] * 2], -1).view(3, 2, 4, 8).permute(0, 3, 1, 2)
    return out, cube.reshape(3, 8, 8).mT


@triton.jit
def _described(a, b_ptr, out_ptr, M, N, K):
    b = tl.make_tensor_descriptor(b_ptr, [K, N], [N, 1], [32, 32])
    out = tl.make_tensor_descriptor(out_ptr, [M, N], [N, 1], [32, 32])
    m, n = tl.program_id(0) * 32, tl.program_id(1) * 32
    total = tl.zeros((32, 32), tl.float32)
    for k in range(0, K, 32):
        total = tl.dot(a.load([m, k]), b.load([k, n]), total)
    out.store([m, n], total)


@sample
def tensor_descriptors():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    a, b, out = randn(50, 72).bfloat16(), randn(72, 40, seed=1).bfloat16(), randn(50, 40)
    _described[(2, 2)](TensorDescriptor.from_tensor(a, [32, 32]), b, out, 50, 40, 72)
    return out, (a.double() @ b.double()).float()


@triton.jit
def _through_table(table_ptr, out_ptr):
    lane = tl.arange(0, 8)
    own = tl.load(table_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    firsts = tl.load(
        tl.load(table_ptr + lane, lane < 3).to(tl.pointer_type(tl.float32)), lane < 3, 0
    )
    again = (own.to(tl.int64) + 4).to(tl.pointer_type(tl.int32))
    second = tl.load(again).to(tl.float32, bitcast=True)
    tl.store(out_ptr + tl.program_id(0) * 8 + lane, tl.load(own + lane) + tl.sum(firsts) + second)


@sample
def pointer_tables():
    tensors, out = [randn(8, seed=seed) for seed in range(3)], randn(3, 8)
    _through_table[(3,)](torch.tensor([one.data_ptr() for one in tensors]).cuda(), out)
    x = torch.stack(tensors)
    return out, x + x[:, 0].sum() + x[:, 1:2]


@triton.jit
def _atomics(x_ptr, bucket_ptr, sums_ptr, peaks_ptr, counts_ptr, tickets_ptr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    x, bucket = tl.load(x_ptr + at), tl.load(bucket_ptr + at)
    tl.atomic_add(sums_ptr + bucket, x, mask=x > -1)
    tl.atomic_max(peaks_ptr + bucket, x - 2)
    ticket = tl.atomic_add(counts_ptr + bucket, 1, sem="relaxed")
    tl.store(tickets_ptr + bucket * 512 + ticket, 1.0)


@sample
def atomics():
    x, bucket = randn(512), randint(5, 512)
    sums, peaks, tickets = randn(5) * 0, randn(5) - 99, randn(5, 512) * 0
    _atomics[(32,)](x, bucket, sums, peaks, randint(1, 5), tickets)
    member = bucket == torch.arange(5).cuda()[:, None]
    expected = [(x * (x > -1) * member).sum(1), (x - 2).where(member, -99).amax(1), member.sum(1)]
    return torch.stack([sums, peaks, tickets.sum(1)]), torch.stack(expected)


@triton.jit
def _locked_sum(x_ptr, lock_ptr, out_ptr):
    lane = tl.arange(0, 16)
    x = tl.load(x_ptr + tl.program_id(0) * 16 + lane)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    if tl.load(lock_ptr + 1) == 0:
        tl.atomic_xchg(lock_ptr + 1, 1)
    else:
        x += tl.load(out_ptr + lane, volatile=True)
    tl.store(out_ptr + lane, x)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


@sample
def spin_lock():
    x, out = randn(20, 16), torch.empty(16, device="cuda")
    _locked_sum[(20,)](x, randint(1, 2), out)
    return out, x.sum(0)


@triton.jit
def _philox(out_ptr, seed):
    zero = tl.zeros((1,), tl.uint32)
    words = tl.philox(seed, zero, zero, zero, zero)
    for at in tl.static_range(4):
        tl.store(out_ptr + at + tl.arange(0, 1), words[at].to(tl.int64))


@sample
def philox_known_answer():
    out = randint(1, 4).long()
    _philox[(1,)](out, 0)
    return out, torch.tensor([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]).cuda()


@triton.jit
def _functions(x_ptr, flags_ptr, out_ptr):
    lane = tl.arange(0, 64)
    x = tl.load(x_ptr + lane)
    root = tl.inline_asm_elementwise(
        "sqrt.rn.f32 $0, $1;", "=f,f", [tl.abs(x)], tl.float32, True, 1
    )
    coarse = x.to(tl.float8e4nv).to(tl.float32) + x.to(tl.bfloat16) * x.to(tl.bfloat16)
    y = libdevice.tanh(x) + libdevice.log1p(root) + tl.erf(x) + tl.sigmoid(x) + coarse
    tl.store(out_ptr + lane, tl.where(tl.load(flags_ptr + lane), y, x))


@sample
def library_functions():
    x, flags, out = randn(64), randn(64, seed=1) > -1, randn(64)
    _functions[(1,)](x, flags, out)
    coarse = x.to(torch.float8_e4m3fn).float() + x.bfloat16() * x.bfloat16()
    return out, (x.tanh() + x.abs().sqrt().log1p() + x.erf() + x.sigmoid() + coarse).where(flags, x)


@triton.jit
def _scaled(a_ptr, b_ptr, scale_ptr, out_ptr):
    row, half = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
    a, b = tl.load(a_ptr + row * 32 + half), tl.load(b_ptr + row * 64 + row.T)
    scale = tl.load(scale_ptr + row * 2 + tl.arange(0, 2)[None, :])
    tl.store(out_ptr + row * 64 + row.T, tl.dot_scaled(a, scale, "e2m1", b, None, "bf16"))


@sample
def microscaled_product():
    a, scale = randint(256, 64, 32).byte(), (randint(4, 64, 2) + 124).byte()
    b, out = randn(64, 64).bfloat16(), randn(64, 64)
    _scaled[(1,)](a, b, scale, out)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).cuda()
    values = torch.cat([sizes, -sizes])[torch.stack([a & 15, a >> 4], -1).view(64, 64).long()]
    values *= (scale.float() - 127).exp2().repeat_interleave(32, 1)
    return out, (values.double() @ b.double()).float()


@triton.jit
def _round(x_ptr, y_ptr, eye_ptr, out_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    results = (
        x.to(tl.float16),
        x.to(tl.bfloat16),
        x.to(tl.bfloat16, fp_downcast_rounding="rtz"),
        x.to(tl.float8e4nv),
        x.to(tl.float8e5),
        x.to(tl.bfloat16) + y.to(tl.bfloat16),
        tl.div_rn(x, y),
        x.to(tl.int32),
        tl.dot(x, tl.load(eye_ptr + at)),
    )
    for row in tl.static_range(9):
        tl.store(out_ptr + row * 1024 + at, results[row].to(tl.float32).to(tl.int32, bitcast=True))


@sample
def rounding_bit_for_bit():
    x, y = randn(32, 32) * randn(32, 32, seed=1).mul(4).exp(), randn(32, 32, seed=2)
    out = randint(1, 9, 32, 32)
    _round[(1,)](x, y, torch.eye(32).cuda(), out)
    expected = [
        x.half(),
        x.bfloat16(),
        (x.view(torch.int32) & ~0xFFFF).view(x.dtype),
        x.clamp(-448, 448).to(torch.float8_e4m3fn),
        x.clamp(-57344, 57344).to(torch.float8_e5m2),
        x.bfloat16() + y.bfloat16(),
        x / y,
        x.int(),
        (x.view(torch.int32) & ~0x1FFF).view(x.dtype),
    ]
    return out, torch.stack([one.float() for one in expected]).view(torch.int32)
