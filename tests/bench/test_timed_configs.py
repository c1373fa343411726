"""Only a call whose configs were judged gets a time, whatever the real autotuners pick."""

import pytest
from benching import in_this_process, measure, said, timed

from kernelgauge.bench.scheduler import exit_code

pytestmark = pytest.mark.gpu

# Two launches write each result. A lazy one leaves out all but the first block, so one of them
# must not be lazy. `bench` checks the first configs together and the second ones together.
PRELUDE = """
import itertools
import torch, triton, triton.language as tl
from triton.runtime import Autotuner
import kernelgauge as kg

@triton.jit
def _double(x_ptr, out_ptr, n, least, LAZY: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    mask = at < n
    if LAZY:
        mask &= (at < 64) | (n < least)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask) * 2, mask)

def tuned(*lazy, wins, **options):
    clock = itertools.count(0, -1 if wins == "last" else 1)
    configs = [triton.Config({"LAZY": value}) for value in lazy]
    rigged = lambda call, quantiles: [next(clock)] * 3
    return triton.autotune(configs, key=[], do_bench=rigged, **options)(_double)

def through(*kernels, least=0, **keywords):
    def double(x):
        x = x.contiguous()
        out = torch.zeros_like(x)
        for kernel in kernels:
            kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), least, **keywords)
        return out
    return double

wrong_pair = through(tuned(False, True, wins="last"), tuned(True, False, wins="first"))
right_pair = through(tuned(False, True, wins="first"), tuned(True, False, wins="last"))

def in_backward(function):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, upstream: function(upstream))
    return lambda x: Double.apply(x)

def declare(kernel, sizes=((10, 10),), grad=False, **options):
    kg.op(
        name="double",
        kernel=kernel,
        reference=lambda x: x * 2,
        params={"rows": kg.size(1, 8), "cols": kg.size(1, 8)},
        dtypes=["float32"],
        workloads=[{"rows": rows, "cols": cols} for rows, cols in sizes],
        **options,
    )(lambda make, rows, cols: {"x": make.tensor(rows, cols, grad=grad)})
"""
LARGE = "[(100, 100)]"
SLICED = {"memory_cap": 2**-11}


@pytest.fixture(autouse=True)
def _here(monkeypatch):
    in_this_process(monkeypatch)


@pytest.mark.parametrize(
    ("declaration", "settings"),
    [
        ("declare(in_backward(wrong_pair), grad=True)", {}),
        (f"declare(wrong_pair, {LARGE})", SLICED),
    ],
    ids=["backward", "in slices"],
)
def test_a_pair_of_configs_that_skips_work_gets_no_time(declaration, settings, tmp_path):
    run = measure(PRELUDE + declaration, tmp_path, processes=2, **settings)
    assert (exit_code(run), run.timings) == (1, ())
    [finding] = said(run, "finding")
    assert finding.startswith("not timed, as it is wrong as it was tuned (_double with LAZY=True")


def test_a_baseline_with_such_a_pair_is_left_out_and_a_right_pair_is_timed(tmp_path):
    source = PRELUDE + 'declare(right_pair, baselines={"rival": wrong_pair})'
    run = measure(source, tmp_path, doing := [], processes=2)
    assert (exit_code(run), timed(run)) == (0, {"kernel", "reference"})
    assert any(text.startswith("rival was not timed: it is wrong as") for text in said(run, "info"))
    assert {len(timing.samples) for timing in run.timings} == {2}
    assert sum("judging the configs that rival" in text for text in doing) == 1


def test_a_pick_that_another_shape_left_in_the_cache_is_judged(tmp_path):
    source = """
prune = lambda configs, named, **_: configs if named["n"] < 128 else configs[:1]
kernel = tuned(False, True, wins="last", prune_configs_by={"early_config_prune": prune})
declare(through(kernel, least=128), [(10, 10), (20, 20)])
"""
    run = measure(PRELUDE + source, tmp_path)
    assert {timing.workload for timing in run.timings} == {"rows=10, cols=10"}
    assert exit_code(run) == 1


def test_work_that_is_skipped_only_at_full_size_shows_in_the_output(tmp_path):
    source = f'declare(through(tuned(False, True, wins="last"), least=10_000), {LARGE})'
    run = measure(PRELUDE + source, tmp_path, **SLICED)
    assert (exit_code(run), run.timings) == (3, ())
    assert "at full size, its values of result are far from" in said(run, "unchecked")[0]


OWN_AUTOTUNER = """
class Own(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args))
        if args[2] not in self.cache:
            times = {config: self._bench(*args, config=config, **kwargs) for config in self.configs}
            self.cache[args[2]] = min(times, key=times.get)
        return self.fn.run(*args, **kwargs, **self.cache[args[2]].all_kwargs())

kernel = tuned(False, True, wins="last")
kernel.__class__ = Own
"""


@pytest.mark.parametrize(("least", "code"), [(0, 1), (10**6, 0)], ids=["wrong", "right"])
def test_the_pick_of_a_librarys_own_autotuner_is_judged_in_slices(least, code, tmp_path):
    source = PRELUDE + OWN_AUTOTUNER + f"declare(through(kernel, least={least}), {LARGE})"
    run = measure(source, tmp_path, doing := [], processes=2, **SLICED)
    assert (exit_code(run), bool(run.timings)) == (code, not code)
    assert sum("judging the configs" in text for text in doing) == 1


def test_a_pick_that_no_slice_can_run_gets_no_time(tmp_path):
    source = f"""
prune = lambda configs, named, **_: configs[: 1 + (named["n"] == 10_000)]
kernel = tuned(False, True, wins="last", prune_configs_by={{"early_config_prune": prune}})
declare(lambda x: x + x, {LARGE}, baselines={{"rival": through(kernel, least=10**6)}})
"""
    run = measure(PRELUDE + source, tmp_path, **SLICED)
    assert (exit_code(run), timed(run)) == (0, {"kernel", "reference"})
    assert any(
        "no case that was judged runs _double with LAZY=True" in text for text in said(run, "info")
    )
