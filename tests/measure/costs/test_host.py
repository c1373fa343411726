import time

import pytest
import torch
import triton
import triton.language as tl
from scaling import by_metric, plan_for, scale

from kernelgauge.measure.costs.compiles import count_compiles, nearby
from kernelgauge.measure.costs.growth import Profile, fit_seconds
from kernelgauge.measure.costs.host import measure_host
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.options import size


def host(work, rows=200, timer=None, **options):
    def kernel(x, weight):
        work(len(x))
        return scale(x, weight)

    plan = plan_for(kernel, workload={"rows": rows, "cols": 64}, **options)
    return by_metric(measure_host(plan, timer))


def linear(count):
    return [at * 2 for at in range(count)]


def n_log_n(count):
    return [bit for at in range(count) for bit in range(count.bit_length())]


def triangular(count):
    return [sum(one for one in range(at)) for at in range(count)]


def hidden_under_a_large_linear_part(count):
    for at in range(count):
        linear(60)
        for _ in range(at // 8):
            pass


def cubic(count):
    return [triangular(count // 4) for _ in range(count // 4)]


@pytest.mark.parametrize(
    ("work", "power", "word"),
    [
        (lambda count: None, 1, "constant"),
        (linear, 1, "linear in `rows`"),
        (n_log_n, 1, "linear in `rows`"),
        (triangular, 2, "quadratic in `rows`: test_host.py:"),
        (hidden_under_a_large_linear_part, 2, "quadratic in `rows`"),
        (cubic, 3, "cubic in `rows`"),
    ],
)
def test_growth_is_fitted_on_lines_run(work, power, word):
    growth = host(work, timer=None)["host_growth"]
    assert growth.value == power
    assert growth.detail.startswith(word)


@pytest.mark.parametrize("rows", [1, 6, 1000])
def test_a_quadratic_loop_is_found_from_a_workload_of_any_size(rows):
    assert host(triangular, rows)["host_growth"].value == 2


def test_a_sweep_keeps_to_what_the_declaration_allows():
    seen = set()
    host(lambda count: (seen.add(count), linear(count)), where=lambda rows, cols: rows <= 200)
    assert seen == {50, 100, 200}


def test_a_loop_inside_a_builtin_is_found_by_its_time():
    def searching(count):
        seen = []
        for at in range(count):
            if at not in seen:
                seen.append(at)

    assert host(searching, timer=time.thread_time)["host_growth"].value == 2


def test_a_machine_that_slows_down_is_not_a_quadratic_loop():
    loop, body = SourceLine("a.py", 1), SourceLine("a.py", 2)

    def timed(count, slowdown, body_s=20e-6):
        seconds = {loop: count * 1e-6 * slowdown, body: count * body_s * slowdown}
        return [Profile({loop: count, body: count}, {}, seconds)]

    assert fit_seconds((256, 4096), timed(256, 1), timed(4096, 5)).power == 1
    assert fit_seconds((256, 4096), timed(256, 5), timed(4096, 1, 200e-6)).power == 2


def test_steps_count_the_ops_own_lines_and_not_torchs():
    plain = host(lambda count: None)["host_steps"]
    assert host(lambda count: torch.nn.Linear(1, 1) and None)["host_steps"].value == plain.value
    assert host(linear, timer=None)["host_steps"].value > plain.value + plain.slack


def test_a_kernel_with_runtime_sizes_compiles_for_each_alignment_only():
    assert by_metric(count_compiles(plan_for(scale)))["compiles"].parts == {"scale_kernel": 2}


def test_nearby_sizes_keep_to_the_domain():
    assert all(one % 8 == 0 and 2048 < one < 4096 for one in nearby(4096, size(8, 64, 8)))
    assert nearby(64, (64, 80, None, True)) == [80]
    assert nearby(1, size(1, 4)) == [2, 3]


@triton.jit
def _store_constant(out_ptr, VALUE: tl.constexpr):
    tl.store(out_ptr, VALUE)


@pytest.mark.parametrize(
    ("constant", "grows"),
    [
        (lambda cols: cols, 1),
        (lambda cols: triton.cdiv(cols, 64), 1),
        (lambda cols: 1 / cols, 1),
        (lambda cols: cols % 256 == 0, 0),
        (lambda cols: cols & -cols, 0),
    ],
)
def test_compiles_grow_only_where_a_constexpr_follows_a_size(constant, grows):
    plan = plan_for(lambda x, weight: _store_constant[(1,)](x, constant(x.shape[1])))
    figures = by_metric(count_compiles(plan))
    assert (figures["compiles"].value > 1, figures["compile_growth"].value) == (True, grows)


@triton.jit
def _store(out_ptr, value):
    tl.store(out_ptr, value)


def test_compiles_grow_where_the_caller_makes_a_size_a_constexpr():
    plan = plan_for(lambda x, weight: _store[(1,)](x, tl.constexpr(x.shape[1])))
    assert by_metric(count_compiles(plan))["compile_growth"].value == 1
