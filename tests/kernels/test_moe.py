import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from kernel_calls import arguments, randn, with_gradients

import kernelgauge as kg
from kernelgauge import bridge, kernels, reference
from kernelgauge.generate import build_workload
from kernelgauge.suites import moe as suite

WEIGHTS = ("gate_up", "down")


def share_of(inputs, rank, ranks):
    return inputs | {name: inputs[name].chunk(ranks)[rank] for name in WEIGHTS}


def assert_close(actual, expected):
    """Within float32 rounding of each tensor's largest values."""
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("fused", [True, False])
def test_the_parts_sum_to_the_whole_of_the_other_path(cuda, ranks, fused):
    def summed(**inputs):
        return sum(
            kernels.moe(
                **share_of(inputs, rank, ranks), first_expert=rank * 4 // ranks, fused=fused
            )
            for rank in range(ranks)
        )

    inputs = arguments("moe", 40)
    whole = with_gradients(partial(kernels.moe, fused=not fused), inputs)
    assert_close(with_gradients(summed, inputs), whole)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("fused", [True, False])
def test_the_path_asked_for_is_the_one_launched(ranks, fused):
    with bridge.session("cpu") as session:
        part = {} if ranks == 1 else {"first_expert": 0}
        kernels.moe(**share_of(arguments("moe"), 0, ranks), **part, fused=fused)
    assert any(launch.constants.get("SWIGLU") for launch in session.launches) == fused
    assert any(launch.kernel == "_swiglu_forward_kernel" for launch in session.launches) != fused


def test_the_suites_probe_tells_the_unfused_path_from_the_fused():
    params = suite.sizes(3, 2, 2, 1, 1, routing="probe")
    inputs = build_workload(suite.moe, params, torch.float16, "cpu")
    with kg.emulate():
        fused, unfused = suite.moe.kernel(**inputs), suite.moe.kernel(**inputs | {"fused": False})
    suite.fused_path_ran(inputs, fused)
    with pytest.raises(AssertionError, match="through memory"):
        suite.fused_path_ran(inputs, unfused)


def test_many_experts_most_of_them_empty(cuda):
    weights = {"gate_up": randn(130, 16, 8), "down": randn(130, 8, 8)}
    inputs = {"x": randn(5, 8), "router_logits": randn(5, 130), **weights, "top_k": 8}
    assert_close(with_gradients(kernels.moe, inputs), with_gradients(reference.moe, inputs))


def test_logits_that_are_not_finite_stay_with_their_token(cuda):
    inputs = arguments("moe", 3)
    rows = [[torch.nan] * 4, [-torch.inf] * 4, [-torch.inf, -torch.inf, -torch.inf, 1.0]]
    inputs["router_logits"] = torch.tensor([rows, [[0.0, 1.0, 2.0, 3.0]] * 3], device="cuda")
    actual, expected = kernels.moe(**inputs), reference.moe(**inputs)
    assert actual[0, :2].isnan().all()
    assert_close([actual[0, 2], actual[1]], [expected[0, 2], expected[1]])


def run_rank(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    with kg.emulate():
        inputs = arguments("moe", 20)
        expected = with_gradients(reference.moe, inputs)
        expected[-2:] = [gradient.chunk(2)[rank] for gradient in expected[-2:]]
        together = partial(kernels.moe, group=dist.group.WORLD)
        assert_close(with_gradients(together, share_of(inputs, rank, 2)), expected)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_gloo_available(), reason="needs torch.distributed with gloo")
@pytest.mark.long
def test_two_processes_each_get_the_whole_result_and_its_gradients(tmp_path):
    paths = [str(Path(__file__).parents[1] / "support"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)}
    ranks = [
        subprocess.Popen([sys.executable, __file__, rank, tmp_path / "store"], env=environment)
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=240) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
