"""A clock and a device whose times are whatever a test says."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from kernelgauge.measure.timing.clock import TimedCall


@dataclass
class FakeClock:
    """A trial's `run` returns the seconds that it took."""

    name: str = "device"
    elapsed: float = 0.0

    def time(self, trials):
        seconds = []
        for trial in trials:
            trial.prepare()
            seconds.append(self.seconds_of(trial))
        self.elapsed += sum(seconds)
        return seconds

    def seconds_of(self, trial):
        return trial.run()

    def now(self):
        return self.elapsed


@dataclass
class FakeDevice(FakeClock):
    launch_s: float = 20e-6
    escaped_s: float = 0.0
    syncs: bool = False
    graph_s: float | None = None  # None if capture fails
    state: dict = field(default_factory=dict)
    captures: int = 0
    forgot: bool = False

    def hide_launch(self, trial):
        return self.launch_s

    def waits_for_device(self, trial):
        return self.syncs

    def capture(self, trial):
        self.captures += 1
        return None if self.graph_s is None else TimedCall(lambda: self.graph_s)

    def escaped(self, trial):
        return self.escaped_s

    def peak_memory(self, trial):
        return 4096

    def reading_state(self):
        return nullcontext(self.state)

    def forget(self):
        self.forgot = True
