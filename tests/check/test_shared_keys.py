"""A config that the autotuner has cached for one call is run on the others that share its key."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from checking import load, search
from locations import FAULTS

import kernelgauge as kg
from kernelgauge.check.cases.budget import Budget
from kernelgauge.check.phases.shared_keys import SharedKeys
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.replay import rerun
from kernelgauge.repro.script import to_script
from kernelgauge.trial.platform import Platform

pytestmark = pytest.mark.usefixtures("in_tmp")

TWINS = FAULTS / "autotune_key_lacks_flag.py"
QUICK = {"examples": 10, "probes": False, "workloads": False}


@triton.jit
def _double(
    x_ptr, out_ptr, n, stride, bucket, WHOLE: tl.constexpr, BLOCK: tl.constexpr, HOW: tl.constexpr
):
    if HOW == "assertion":
        tl.static_assert(BLOCK > 16 or not WHOLE)
    step = 1 if HOW == "stride" and BLOCK == 16 else stride
    for start in range(0, BLOCK if WHOLE else n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        mask = at < (start + BLOCK if HOW == "tail" and BLOCK == 16 else n)
        tl.store(out_ptr + at, 2 * tl.load(x_ptr + at * step, mask=mask), mask=mask)


def doubling(key, how="", rule=None, pruning=None, both_ways=False, **options):
    """`rule` says from the arguments whether the block of 16 may be used."""

    def prune(configs, arguments, **constants):
        return configs if rule(**arguments, **constants) else configs[1:]

    configs = [triton.Config({"BLOCK": block}) for block in (16, 64)]
    pruning = {"early_config_prune": prune} if rule else pruning
    kernel = triton.autotune(configs, key, prune_configs_by=pruning)(_double)

    def double(x, whole):
        x = x if how == "stride" else x.contiguous()
        for mode in [False, True] if both_ways else [whole]:
            out, bucket = x.new_empty(len(x)), triton.next_power_of_2(len(x))
            kernel[(1,)](x, out, len(x), x.stride(0), bucket, WHOLE=mode, HOW=how)
        return out

    options = {"params": {"n": kg.size(1, 64), "whole": [False, True]}, **options}
    declare = kg.op(
        name="double",
        kernel=double,
        reference=lambda x, whole: 2 * x,
        dtypes=["float32"],
        **options,
    )
    return declare(lambda make, n, whole: {"x": make.tensor(n), "whole": whole})


def loops(n, WHOLE, **_):
    return not WHOLE or n <= 16


def edits_configs(configs, arguments, WHOLE, **_):
    return [triton.Config({"BLOCK": 64 if WHOLE else 16})]


def slow_if_too_small(n, WHOLE, BLOCK, **_):
    return 1000 if WHOLE and n > BLOCK else BLOCK


LOOPING = {"params": {"n": kg.size(1, 64), "whole": [False]}}
FAULTY = {
    "pruner": ("WHOLE", dict(rule=loops)),
    "one case": ("WHOLE", dict(rule=loops, both_ways=True)),
    "top_k": ("WHOLE", dict(pruning={"perf_model": slow_if_too_small, "top_k": 1})),
    "new configs": ("WHOLE", dict(pruning={"early_config_prune": edits_configs})),
    "assertion": ("WHOLE", dict(how="assertion")),
    "rough size": ("n", dict(how="tail", rule=lambda n, **_: n % 16 == 0, **LOOPING)),
    "layout": ("stride", dict(how="stride", rule=lambda stride, **_: stride == 1, **LOOPING)),
}


@pytest.mark.parametrize("name", FAULTY)
def test_each_way_to_tell_calls_apart(name, monkeypatch):
    monkeypatch.setattr("kernelgauge.check.failures.shrink._BISECTIONS", 0)
    lacking, options = FAULTY[name]
    key = ["bucket" if lacking == "n" else "n"]
    settings = QUICK | {"examples": 24 if name == "layout" else 10}
    failure = search(doubling(key, **options), **settings).failures[0]
    assert f"the autotune key of _double leaves out {lacking}, so" in failure.circumstances[-1]
    assert "BLOCK=16" in failure.circumstances[-1]
    assert not search(doubling([*key, lacking], **options), **settings).failures


def test_a_config_that_is_pruned_only_for_speed_is_no_finding():
    assert (
        search(doubling(["n"], rule=lambda n, WHOLE, **_: n <= 16 and WHOLE), **QUICK).status
        == "passed"
    )


def test_a_time_budget_that_ends_this_search_leaves_the_op_unchecked(monkeypatch):
    params = {"n": kg.size(1, 16), "whole": [False, True]}  # Both configs are right up to 16.
    op = doubling(["n"], rule=lambda WHOLE, **_: not WHOLE, params=params)
    assert search(op, **QUICK).status == "passed"
    all_trials = SharedKeys.trials

    def trials_after_the_deadline(shared_keys):
        monkeypatch.setattr(Budget, "_share_of_time", lambda budget: 1.0)
        return all_trials(shared_keys)

    monkeypatch.setattr(SharedKeys, "trials", trials_after_the_deadline)
    result = search(op, **QUICK)
    assert (result.status, result.cases) == ("unchecked", QUICK["examples"])
    assert result.unchecked == ["the time budget cut the search for shared autotune keys short"]


def test_a_call_that_is_refused_leaves_no_config():
    op = doubling(["n"], rule=loops)

    def only_whole(x, whole):
        out = op.kernel(x, whole) if whole else None
        return out + 0

    rejects = [kg.rejects(TypeError, when=lambda whole: not whole)]
    assert not search(replace(op, kernel=only_whole, rejects=tuple(rejects)), **QUICK).failures


def test_a_config_that_only_a_workload_could_choose():
    params = {"n": kg.size(17, 64), "whole": [True]}
    op = doubling(
        [],
        rule=lambda WHOLE, **_: not WHOLE,
        params=params,
        workloads=[{"n": 4096, "whole": False}],
    )
    failure = search(op, **QUICK | {"workloads": True}).failures[0]
    assert "whole=False: BLOCK=16" in failure.circumstances[-1]


@pytest.mark.parametrize("rule", [None, lambda stride, **_: stride < 0, lambda n, **_: n < 20])
def test_nothing_is_run_if_the_key_settles_the_candidates(rule, monkeypatch):
    monkeypatch.setattr(SharedKeys, "_trial", None)
    assert search(doubling(["n"], rule=rule, **LOOPING), **QUICK).status == "passed"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_finding_shrinks_and_replays(device):
    broken, fixed = (load(f"{TWINS}::{name}") for name in ("broken", "fixed"))
    [failure] = search(broken, device=device, **QUICK).failures
    assert failure.case == "rows=1, cols=17, one_block=True"
    assert failure.circumstances[-1].startswith(
        "the autotune key of _row_sums leaves out ONE_BLOCK, so it reuses the config that was "
        "chosen for an earlier call with rows=1, cols=17, one_block=False: BLOCK=16"
    )
    platform = Platform(torch.device(device))
    bundle = read_bundle(Path(failure.bundle), platform.device)
    with platform.host(broken):
        assert rerun(broken, bundle, platform).findings[0].kind == "mismatch"
        assert not rerun(fixed, bundle, platform).findings
    assert search(broken, device=device, **QUICK).replay.fails_again

    script = to_script(broken, bundle)
    Path("broken.py").write_text(script)
    Path("fixed.py").write_text(script.replace("'broken'", "'fixed'"))
    both = "import runpy\nfor name in 'fixed.py', 'broken.py': runpy.run_path(name, {}, '__main__')"
    done = subprocess.run([sys.executable, "-c", both], capture_output=True, text=True)
    assert done.stdout.startswith("It passes")
    assert "elements are wrong" in done.stderr
