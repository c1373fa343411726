import pytest
import torch
import triton
from host_kernels import accumulate_kernel, tuned_sum
from triton.compiler.errors import CompileTimeAssertionFailure

from kernelgauge.bridge import Tuning, session

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
COLD = Tuning(first_call=True)


def ones(n=100):
    return torch.ones(n, device="cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_every_config_can_be_picked(device):
    tuned, total = tuned_sum(16, 32, 64)
    for pick, block in enumerate([16, 32, 64, 16]):
        with session(device, tuning=Tuning(pick)) as s:
            assert total(ones()) == 100
            assert tuned.best_config.kwargs == {"BLOCK": block}
        (launch,) = s.launches
        assert launch.constants == {"BLOCK": block}
        assert launch.grid == (triton.cdiv(100, block), 1, 1)
        assert launch.config == launch.configs[pick % 3]
        assert launch.config.startswith(f"BLOCK={block}, num_warps=4")


@pytest.mark.parametrize("device", DEVICES)
def test_a_cold_autotuner_spoils_the_first_call_for_each_key(device):
    _, total = tuned_sum(16, 32)
    with session(device, tuning=COLD) as s:
        assert [total(ones()), total(ones()), total(ones(50))] == [200, 100, 100]
    assert [launch.trial for launch in s.launches] == [True, False, False, True, False]


@pytest.mark.parametrize(
    ("options", "first", "later"),
    [({"reset_to_zero": ["total_ptr"]}, 100, 105), ({"restore_value": ["total_ptr"]}, 105, 105)],
)
def test_hooks_act_while_tuning_and_not_afterwards(options, first, later):
    _, total = tuned_sum(16, 32, **options)
    with session("cpu", tuning=COLD):
        assert [total(ones(), 5.0), total(ones(), 5.0)] == [first, later]


def test_the_hook_of_a_config_runs_before_every_launch():
    tuned, total = tuned_sum(16, 32)
    for config in tuned.configs:
        config.pre_hook = lambda named: named["total_ptr"].zero_()
    with session("cpu", tuning=COLD):
        assert [total(ones(), 5.0), total(ones(), 5.0)] == [100, 100]


def test_picks_reach_every_pair_of_two_autotuners():
    totals, pairs = [tuned_sum(16, 32, 64)[1] for _ in range(2)], set()
    for pick in range(9):
        with session("cpu", tuning=Tuning(pick)) as s:
            assert [total(ones()) for total in totals] == [100, 100]
        pairs.add(tuple(launch.config for launch in s.launches))
    assert len(pairs) == 9


def test_a_single_config_is_never_tried_first():
    with session("cpu", tuning=COLD):
        assert tuned_sum(16)[1](ones()) == 100


def test_pruned_configs_are_not_picked():
    prune = {"early_config_prune": lambda configs, named, **kwargs: configs[1:]}
    _, total = tuned_sum(16, 32, 64, prune_configs_by=prune)
    with session("cpu") as s:
        total(ones())
    assert s.launches[0].constants == {"BLOCK": 32}
    assert len(s.launches[0].configs) == 3


def test_a_config_that_fails_a_static_assertion_is_passed_over():
    with session("cpu") as s:
        assert tuned_sum(128, 32)[1](ones()) == 100
        with pytest.raises(CompileTimeAssertionFailure):
            tuned_sum(128, 256)[1](ones())
    assert s.launches[0].constants == {"BLOCK": 32}


@pytest.mark.parametrize("device", DEVICES)
def test_nothing_is_left_in_the_autotuner(device):
    tuned, total = tuned_sum(16, 32, restore_value=["total_ptr"])
    before = dict(vars(tuned))
    with session(device, tuning=COLD):
        total(ones())
        assert len(tuned.cache) == 1
    assert vars(tuned) == before
    assert tuned.cache == {}


def test_a_librarys_own_autotuner_is_steered_too():
    class Homemade(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self.nargs = dict(zip(self.arg_names, args, strict=False))
            timings = {
                config: self._bench(*args, config=config, **kwargs) for config in self.configs
            }
            self.cache["best"] = min(timings, key=timings.get)
            return self.fn.run(*args, **kwargs, **self.cache["best"].all_kwargs())

    configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]
    tuned = Homemade(accumulate_kernel, accumulate_kernel.arg_names, configs, [], None, None)
    with session("cpu", tuning=Tuning(pick=1, first_call=True)) as s:
        tuned[(1,)](ones(10), torch.zeros(()), 10)
    assert [(launch.constants["BLOCK"], launch.trial) for launch in s.launches] == [
        (64, True),
        (32, False),
    ]
    assert tuned.cache == {}


def test_heuristics_apply():
    kernel = triton.heuristics({"BLOCK": lambda named: triton.next_power_of_2(named["n"])})
    with session("cpu") as s:
        kernel(accumulate_kernel)[(1,)](ones(20), torch.zeros(()), 20)
    assert s.launches[0].constants == {"BLOCK": 32}
    assert s.launches[0].config is None
