"""The option `--watch` of `check`: its screen, its signals and its exit code."""

import contextlib
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final

from rich.text import Text

from kernelgauge.check.results import OpResult, exit_code
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.wording import shorten
from kernelgauge.cli import common, outputs
from kernelgauge.cli.common import console, typed_path
from kernelgauge.cli.machines import Machines
from kernelgauge.cli.options import Options, with_defaults
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import UsageError
from kernelgauge.model.status import Failure, Status
from kernelgauge.tools.watch.session import RoundPlan, WatchSession
from kernelgauge.workers.catalog import Catalog
from kernelgauge.workers.devices import visible_cards_restored
from kernelgauge.workers.pool import RunJobs
from kernelgauge.workers.scratch import scratch_folder

_REFUSED: Final = {
    "changed": "it finds out by itself which ops each save reaches",
    "shard": "a new op would move the others between the parts. Name the targets instead",
    "ray": "it keeps its workers on this machine",
}
_MOST_NAMED: Final = 6

Prepare = Callable[[Options, Machines], tuple[Catalog, CheckSettings]]
Write = Callable[[Sequence[OpResult], Options], None]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _say(word: str, style: str, text: str) -> None:
    console.print(Text(f"{word} ", f"bold {style}") + Text(text, "not bold default"))


class _WatchScreen:
    def __init__(
        self, given: Options, prepare: Prepare, show: Callable[[OpResult], None], write: Write
    ) -> None:
        self.options = given  # with the defaults that the last round has read
        self._given, self._prepare, self._show, self._write = given, prepare, show, write
        self._began = time.monotonic()
        self._of_round = contextlib.ExitStack()

    def plan(self, run_jobs: RunJobs) -> RoundPlan:
        self._of_round.close()
        self._of_round.enter_context(visible_cards_restored())
        options = with_defaults(self._given)
        if options.get("junit") != self.options.get("junit"):
            outputs.require_outputs((options.get("junit"), outputs.JUNIT))
        self.options = options
        catalog, settings = self._prepare(options, Machines(run_jobs=run_jobs))
        files = [options[name] for name in ("json", "junit") if name in options]
        places = [Path(target.partition("::")[0]) for target in options.get("targets", ())]
        folders = [place.expanduser().resolve() for place in places]
        return RoundPlan(catalog, settings, files, [place for place in folders if place.is_dir()])

    def began(self, saved: Sequence[Path]) -> None:
        self._began = time.monotonic()
        if saved:
            names = _some([typed_path(path) for path in saved])
            console.print(f"\n[{time.strftime('%H:%M:%S')}] changed: {names}", style="bold")

    def replayed(self, label: str, *, is_fixed: bool) -> None:
        if is_fixed:
            _say("FIXED", "cyan", f"{label}: the last failure is fixed. The full search follows")
        else:
            console.print(f"{label}: the last failure cannot be tried alone. The search follows")

    def failing(self, label: str, failure: Failure) -> None:
        finding = failure.finding
        message = shorten(finding.message).partition("\n")[0]
        _say("FAILING", "red", f"{label} in {failure.dtype}: {finding.kind}: {message}")

    def checked(self, result: OpResult) -> None:
        self._show(result)

    def progress(self, parts: int) -> contextlib.AbstractContextManager[common.Bar]:
        return common.progress_bar("checking", parts)

    def ended(self, session: WatchSession) -> None:
        if session.error:
            _say("ERROR", "red", shorten(session.error))
        state = self.publish(session)
        console.print(f"\n{state}")
        took = time.monotonic() - self._began
        console.print(f"Done in {took:.1f} s. Watching for saves; Ctrl-C ends.", style="dim")

    def publish(self, session: WatchSession) -> str:
        """Write the files of results, and return the state of all ops as text."""
        results = session.results
        if session.error:  # An empty list of ops would read as a pass.
            results = [OpResult("targets", "targets", "", import_error=session.error)]
        self._write(results, self.options)
        labels = defaultdict(list)
        for result in results:
            labels[result.status].append(result.label)
        groups = [(status, labels[status]) for status in Status if status in labels]
        texts = [f"{len(names)} {status} ({_some(names)})" for status, names in groups]
        return ", ".join(texts) or "no op was checked"


@contextlib.contextmanager
def _stopped_by_signals(session: WatchSession) -> Iterator[None]:
    """Ctrl-C is the usual way to end a watch, so it raises nothing and does not mean exit 130."""
    before = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            before[number] = signal.signal(number, lambda *_: session.stop())
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def keep_checking(
    given: Options, prepare: Prepare, show: Callable[[OpResult], None], write: Write
) -> ExitCode:
    """Check until Ctrl-C. `prepare`, `show` and `write` are those of a single check."""
    for name, reason in _REFUSED.items():
        if name in given:
            raise UsageError(f"--watch cannot be used with --{name}: {reason}")
    screen = _WatchScreen(given, prepare, show, write)
    with scratch_folder() as scratch:
        session = WatchSession(screen.plan, screen, scratch)
        with _stopped_by_signals(session):
            session.run()
            state = screen.publish(session)
            when = "" if session.is_finished else " before the last save was checked"
            # Ctrl-C may have ended the reader of a pipe, and Rich then exits with 1.
            with contextlib.suppress(OSError, SystemExit):
                console.print(f"\nStopped{when}: {state}")
    allowed = screen.options.get("allow_unchecked", False)
    codes = [exit_code(session.results, allow_unchecked=allowed)]
    if session.error:
        codes.append(ExitCode.ERROR)
    if not session.is_finished:
        codes.append(ExitCode.UNCHECKED)
    return ExitCode.worst(codes)
