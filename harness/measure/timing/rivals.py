"""A rival that fails while it is timed must not cost the kernel its time."""

from collections.abc import Callable, Mapping

from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.measure import Measured


def _recording_name(name: str, trial: TimedCall, running: list[str]) -> TimedCall:
    """Wrap the trial so that it puts its name in `running` before each run, untimed."""

    def prepare() -> None:
        running[:] = [name]
        trial.prepare()

    return TimedCall(trial.run, prepare)


def measure_without_failing_rivals(
    trials: Mapping[str, TimedCall],
    kernel: str,
    measure: Callable[[Mapping[str, TimedCall]], dict[str, Measured]],
) -> tuple[dict[str, Measured], dict[str, BaseException]]:
    """The times, and what each rival that was left out had raised."""
    running: list[str] = []
    left = {name: _recording_name(name, trial, running) for name, trial in trials.items()}
    failed: dict[str, BaseException] = {}
    while left:
        try:
            return measure(left), failed
        except Exception as error:
            rivals = [name for name in left if name != kernel]
            if not rivals:
                raise
            # A rival's memory may be why the kernel failed, so the kernel gets a try alone.
            culprits = [name for name in running if name in rivals]
            for name in culprits or rivals:
                failed[name] = error.with_traceback(None)
                del left[name]
    return {}, failed
