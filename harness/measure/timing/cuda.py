"""Device time on a CUDA card, from events around each run."""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from statistics import median

import torch

from kernelgauge import bridge
from kernelgauge.collector import no_collection
from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.roofline import Roofline
from kernelgauge.measure.timing.telemetry import reading_state

# As much as `triton.testing.do_bench` writes, so that both find the cache in one state.
_LEAST_FLUSH_BYTES = 256 << 20
# The device must stay busy while the host queues a run, whose time varies from call to call.
_LEAD_OVER_LAUNCH = 1.5
# Well under the thousand launches that a stream's queue holds.
_MOST_FLUSHES = 256
_PROBES = 5

_COPY_BYTES = 1 << 30
_MATMUL_SIDE = 8192


class CudaClock:
    """Times the current device's current stream, with a cold L2 cache."""

    name = "device"

    def __init__(self) -> None:
        self._card = torch.cuda.get_device_properties(torch.cuda.current_device())
        flush_bytes = max(_LEAST_FLUSH_BYTES, 4 * self._card.L2_cache_size)
        self._flush = torch.empty(flush_bytes // 4, dtype=torch.int32, device="cuda")
        self._flushes: dict[int, tuple[TimedCall, int]] = {}
        self._flush_s = self._typical(TimedCall(self._flush.zero_))

    @property
    def card(self) -> str:
        return str(self._card.name)

    def now(self) -> float:
        return time.perf_counter()

    def time(self, trials: Sequence[TimedCall]) -> list[float]:
        events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in trials
        ]
        with no_collection():
            for trial, (start, end) in zip(trials, events, strict=True):
                trial.prepare()
                for _ in range(self._flushes.get(id(trial), (trial, 1))[1]):
                    self._flush.zero_()
                start.record()
                result = trial.run()
                end.record()
                del result
            torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]

    def hide_launch(self, trial: TimedCall) -> float:
        """Lengthen this trial's cache flush, to keep the device busy while the host queues a run.

        Returns the seconds that the host takes to queue one run.
        """
        launches = []
        for _ in range(_PROBES):
            trial.prepare()
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = trial.run()
            launches.append(time.perf_counter() - start)
            del result
        torch.cuda.synchronize()
        launch_s = median(launches)
        flushes = math.ceil(_LEAD_OVER_LAUNCH * launch_s / self._flush_s)
        self._flushes[id(trial)] = trial, min(flushes, _MOST_FLUSHES)
        return launch_s

    def forget(self) -> None:
        """Let go of the trials seen so far, and of the memory that they held."""
        self._flushes.clear()
        torch.cuda.empty_cache()

    def waits_for_device(self, trial: TimedCall) -> bool:
        """Whether the trial synchronises with the host, which a CUDA graph cannot capture."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trial.prepare()
                trial.run()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return any("called a synchronizing" in str(warning.message) for warning in caught)

    def capture(self, trial: TimedCall) -> TimedCall | None:
        """The trial as CUDA graphs, whose run returns the one captured result; None if it fails.

        `prepare` is captured too, on the same stream and pool: autograd runs a backward pass on
        the stream of its forward pass, and reads the tensors that this saved.
        """
        stream = torch.cuda.Stream()
        before, timed = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        try:
            with warnings.catch_warnings(record=True) as caught, no_collection():
                warnings.simplefilter("always")
                with torch.cuda.stream(stream):  # libraries set up workspaces per stream
                    trial.prepare()
                    trial.run()
                with bridge.capturing(before, pool, stream):
                    self._flush[:1].zero_()  # so that only the timed graph can be empty
                    trial.prepare()
                with bridge.capturing(timed, pool, stream):
                    result = trial.run()
        except Exception:  # libraries refuse a capture in many ways
            return None
        finally:
            torch.cuda.synchronize()
        if any("Graph is empty" in str(warning.message) for warning in caught):
            return None  # the trial launched on another stream, so nothing was captured

        def replay() -> object:
            timed.replay()
            return result

        return TimedCall(replay, before.replay)

    def escaped(self, trial: TimedCall) -> float:
        """The seconds that the device stays busy after the timed stream has finished a run."""

        def tail(of: TimedCall) -> float:
            of.prepare()
            torch.cuda.synchronize()
            result = of.run()
            torch.cuda.current_stream().synchronize()
            start = time.perf_counter()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            del result
            return seconds

        idle = min(tail(TimedCall(self._flush[:1].zero_)) for _ in range(_PROBES))
        return min(tail(trial) for _ in range(_PROBES)) - idle

    def peak_memory(self, trial: TimedCall) -> int:
        """The most bytes that a run holds beyond those allocated before it."""
        trial.prepare()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trial.run()
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() - before

    def reading_state(self) -> AbstractContextManager[dict[str, str]]:
        return reading_state(f"GPU-{str(self._card.uuid).removeprefix('GPU-')}")

    def roofline(self) -> Roofline:
        """Measure the ceilings on random data: a card runs faster on zeros."""
        source = torch.rand(min(_COPY_BYTES, self._card.total_memory // 16) // 4, device="cuda")
        copy = torch.empty_like(source)
        bytes_per_s = 2 * source.nbytes / self._typical(TimedCall(lambda: copy.copy_(source)))
        rates = {name: self._matmul_rate(name) for name in ("float32", "float16", "bfloat16")}
        return Roofline(bytes_per_s, rates, self._card.L2_cache_size)

    def _matmul_rate(self, dtype: str) -> float:
        shape = (2, _MATMUL_SIDE, _MATMUL_SIDE)
        left, right = torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")  # TF32, the default of a float32 `tl.dot`
        try:
            return 2 * _MATMUL_SIDE**3 / self._typical(TimedCall(lambda: left @ right))
        finally:
            torch.set_float32_matmul_precision(precision)

    def _typical(self, trial: TimedCall) -> float:
        self.time([trial] * 4 * _PROBES)
        return median(self.time([trial] * 2 * _PROBES))
