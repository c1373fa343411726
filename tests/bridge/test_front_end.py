"""A front end and an engine that know nothing of Triton work under the launch modes as they are."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from kernelgauge import bridge
from kernelgauge.bridge.front_end import CompiledLaunch, KernelCall, UncompiledLaunch
from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.modes.skipping import skipping_launches
from kernelgauge.engines.core import races
from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.bounds import Access, check_bounds
from kernelgauge.engines.core.engine import Engine
from kernelgauge.engines.core.footprint import footprint
from kernelgauge.engines.core.memory import Memory
from kernelgauge.engines.core.records import LaunchStats
from kernelgauge.engines.core.state import LaunchState
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Kind, SourceLine

LINE = SourceLine("scatter.toy", 3)


class Scatter:
    """The code of `out[program * stride] = program`, which is also its only instruction."""

    name, source, writes = "scatter", LINE, frozenset({0})
    lines = data_lines = frozenset({LINE})
    makes_pointers, outline = False, ()


@dataclass
class Programs:
    machine: LaunchState
    ids: np.ndarray


class ToyEngine(Engine):
    def run(self, code, grid, args, resolve, options):
        out, stride = args
        state = LaunchState(code.name, grid, Memory(resolve), options)
        region, ids = state.memory.add(out), np.arange(grid[0])
        region.storage.written = True
        address, values = Address(region.index, ids * stride, 4), ids[:, None].astype(np.float32)
        access = Access(code, Programs(state, ids), 4, footprint(state.memory, address, None))
        check_bounds(access, address, None, None)
        for runs in access.footprint.groups:
            races.track(races.Use.WRITE, access, runs, values)
            runs.scatter(region.storage.data, values)
        return LaunchStats(code.lines, bounds_checked=True, races_checked=True)


class ToyLaunch(CompiledLaunch, UncompiledLaunch):
    engine, code = ToyEngine(), Scatter()

    def __init__(self, call):
        self._call = call

    def grid(self):
        return self._call.grid

    def arguments(self, pointer):
        out, stride = self._call.args
        return [pointer("out", out), stride]

    def variant(self):
        return ""

    def require_fit(self):
        pass

    def allocate_scratch(self, grid):
        pass

    def result(self):
        return None


class ToyCall(KernelCall):
    name = "scatter"

    def bind(self, gpu):
        return ToyLaunch(self)

    compile = bind

    def do_host_work(self, gpu):
        pass

    def uncompiled_result(self):
        return None

    def run_on_gpu(self, listener, *, with_assertions):
        raise NotImplementedError


def scatter(out, programs=4, stride=1):
    current().launch(ToyCall(None, (programs, 1, 1), (out, stride), {}, warmup=False))


def test_a_launch_runs_and_claims_only_what_its_engine_brings():
    out = torch.zeros(4)
    with bridge.session("cpu") as session:
        scatter(out)
    [launch] = session.launches
    assert out.tolist() == [0, 1, 2, 3]
    assert launch.bounds_checked and launch.races_checked and launch.lines_reached == {LINE}
    assert not (launch.allows_exact_run or launch.allows_dry_run)


@pytest.mark.parametrize(("stride", "kind"), [(2, Kind.OUT_OF_BOUNDS), (0, Kind.RACE)])
def test_the_core_finds_its_faults(stride, kind):
    with bridge.session("cpu"), pytest.raises(KernelFault) as caught:
        scatter(torch.zeros(4), stride=stride)
    assert (caught.value.kind, caught.value.source) == (kind, LINE)


def test_a_graph_replays_it():
    with bridge.emulate():
        out, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            scatter(out)
        assert not out.any()
        graph.replay()
        assert out.tolist() == [0, 1, 2, 3]


def test_an_exact_run_that_the_engine_lacks_is_unsupported():
    hooks = bridge.ExactRunHooks(None, BitCasts())
    with (
        bridge.exact_session("h100", bridge.Tuning(), hooks),
        pytest.raises(Unsupported, match="scatter has no exact run"),
    ):
        scatter(torch.zeros(4))


def test_a_dry_run_records_it_and_has_no_survey():
    with bridge.dry_run() as dry:
        scatter(torch.empty(1 << 30, device="cuda"), programs=1 << 30)
    [launch] = dry.launches
    assert (launch.name, launch.args[0].buffer.nbytes) == ("scatter", 4 << 30)
    with pytest.raises(Unsupported, match="scatter has no dry run"):
        launch.engine.survey(launch.kernel, launch.grid, launch.args, launch.resolve)


def test_it_can_be_skipped():
    out = torch.zeros(4)
    with skipping_launches(out.device, "h100", bridge.Tuning(), 1) as mode:
        scatter(out)
    assert mode.holds_unwritten([out]) and not out.any()
