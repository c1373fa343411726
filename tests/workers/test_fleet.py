"""`--ray`, on real clusters that listen on loopback alone."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
from checking import cli
from locations import FAULTS

from kernelgauge.workers.fleet.cluster import on_loopback
from kernelgauge.workers.fleet.dispatch import Fleet
from kernelgauge.workers.fleet.survey import FleetNode

pytest.importorskip("ray")

HELPER = """
import os, signal
from pathlib import Path

def lose_a_worker():
    \"\"\"Kills the Ray worker that started this process, once.\"\"\"
    marker = Path(os.environ.get("KERNELGAUGE_TEST_MARKER", "/"))
    if "KERNELGAUGE_MIRROR" in os.environ and marker.is_file():
        marker.unlink()
        import multiprocessing
        os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)

def double(x):
    assert ("/fleet/" in __file__) == ("KERNELGAUGE_MIRROR" in os.environ)
    if len(x) > 20:
        lose_a_worker()
    return x + x
"""
OPS = """
import kernelgauge as kg
from helpers.doubling import double

def vector(make, n):
    return {"x": make.tensor(n)}

SPEC = dict(reference=lambda x: x * 2, params={"n": kg.size(1, 40)}, dtypes=["float32"])
kg.op(kernel=double, name="right", workloads=[{"n": 10}], **SPEC)(vector)
kg.op(kernel=lambda x: double(x) if len(x) < 9 else x[1000], name="raises", **SPEC)(vector)
"""
FAULT = FAULTS / "store_tail_unmasked.py"


@pytest.fixture
def project(tmp_path):
    """The helper lies outside the working directory, as an installed library's code does."""
    for name, text in {"lib/helpers/doubling.py": HELPER, "project/ops.py": OPS}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    shutil.copy(FAULT, tmp_path / "project")
    return tmp_path / "project"


def run(project, *arguments):
    path = os.pathsep.join(filter(None, [f"{project.parent}/lib", os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "KERNELGAUGE_TEST_MARKER": f"{project.parent}/marker"}
    done = subprocess.run(
        [sys.executable, "-m", "kernelgauge", *arguments],
        cwd=project,
        env=os.environ | settings | {"XDG_CACHE_HOME": f"{project.parent}/cache"},
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def checked(project, *options):
    """The output, the results and the bundles."""
    targets = ["ops.py", f"{FAULT.name}::broken", "--dtype=float32"]
    code, output = run(project, "check", *targets, "--examples=20", "--json=out.json", *options)
    assert code == 1, output
    ops = [op | {"seconds": 0} for op in json.loads((project / "out.json").read_text())["ops"]]
    bundles = {file.name: file.stat().st_size for file in project.glob(".kernelgauge/bundles/*")}
    shutil.rmtree(project / ".kernelgauge")
    return output, ops, bundles


@pytest.mark.long
def test_results_equal_the_local_runs_though_a_worker_is_killed(project):
    _, ops, bundles = checked(project)
    assert [op["status"] for op in ops] == ["passed", "failed", "failed"] and len(bundles) == 2
    (project.parent / "marker").touch()
    output, *on_the_fleet = checked(project, "--ray=local")
    assert "was lost, so its job runs again" in output
    assert on_the_fleet == [ops, bundles]


@pytest.mark.long
def test_unlike_nodes_get_no_jobs(project, monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("XDG_CACHE_HOME", f"{project.parent}/cache")
    with on_loopback():
        cluster = Cluster()
        try:
            for cores, kind in ((1, "A100"), (2, "H100")):
                resources = {f"accelerator_type:{kind}": 1}
                cluster.add_node(num_cpus=cores, resources=resources, object_store_memory=1 << 27)
            assert cluster.address.startswith("127.0.0.1:")
            options = ["--processes=1", "--out=run.json", f"--ray={cluster.address}"]
            code, output = run(project, "bench", "ops.py::right", *options)
        finally:
            cluster.shutdown()
    assert code == 0 and "A100" in output and "are unlike the rest" in output, output
    timings = json.loads((project / "run.json").read_text())["timings"]
    assert [timing["subject"] for timing in timings] == ["kernel", "reference"]


def test_a_timing_job_has_its_card_or_its_node_to_itself():
    fleet = Fleet.__new__(Fleet)
    fleet.nodes = [FleetNode(None, {}, "", workers_per_card=3, cores=16, cards=2)]
    assert fleet._resources(True, True) == {"num_cpus": 1, "num_gpus": 1}
    assert fleet._resources(True, False) == {"num_cpus": 1, "num_gpus": 0.3333}
    assert fleet._resources(False, True) == {"num_cpus": 16}


@pytest.mark.parametrize(
    ("address", "said"),
    [("ray://127.0.0.1:1", "HOST:PORT"), ("127.0.0.1:{}", "no cluster answers")],
)
def test_a_wrong_address_is_refused_at_once(address, said):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, output = cli("check", f"--ray={address.format(closed.getsockname()[1])}")
    assert code == 2 and said in output
