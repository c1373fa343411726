import numpy as np
import pytest
import torch
from fake_device import FakeClock

from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.compiled import compiles_nothing
from kernelgauge.measure.timing.measure import Measured
from kernelgauge.measure.timing.rivals import measure_without_failing_rivals
from kernelgauge.measure.timing.sampler import sample
from kernelgauge.measure.timing.stopping import Rule


def measure(trials):
    return {k: Measured(v.seconds) for k, v in sample(trials, FakeClock(), Rule()).items()}


def failing_at(count):
    runs = iter(range(count))

    def run():
        if next(runs, None) is None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 1e-3

    return TimedCall(run)


def test_a_slow_rival_does_not_use_up_the_kernels_time():
    noise = iter(np.random.default_rng(0).uniform(1e-4, 2e-4, 10_000))
    times = measure({"kernel": TimedCall(lambda: next(noise)), "slow": TimedCall(lambda: 0.2)})
    assert {name: len(one.seconds) for name, one in times.items()} == {"kernel": 200, "slow": 10}


def test_a_rival_that_raises_late_is_left_out_alone():
    trials = {"kernel": failing_at(10**6), "flaky": failing_at(20), "other": failing_at(10**6)}
    times, failed = measure_without_failing_rivals(trials, "kernel", measure)
    assert (list(times), list(failed)) == (["kernel", "other"], ["flaky"])


def test_a_kernel_that_raises_alone_too_is_not_timed():
    with pytest.raises(torch.OutOfMemoryError):
        measure_without_failing_rivals(
            {"kernel": failing_at(20), "other": failing_at(10**6)}, "kernel", measure
        )


@pytest.mark.slow
@pytest.mark.parametrize("captures", [True, False])
def test_a_compiled_function_with_no_graph_is_told(captures):
    inner = (lambda x: x.sin() + 1) if captures else torch.compiler.disable(lambda x: x.sin() + 1)
    compiled = torch.compile(lambda x: inner(x), backend="eager")
    trial = TimedCall(lambda: compiled(torch.ones(3)))
    trial.run()
    assert compiles_nothing(trial) is not captures
    assert not compiles_nothing(TimedCall(lambda: inner(torch.ones(3))))
