"""`pytest --kg-emulate`: run an unmodified suite of CUDA tests in the emulator."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import pytest

from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import DEFAULT_GPU, EMULATED

_LAUNCHES = "kernelgauge_launches"
_REMARK = "kernelgauge_remark"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelgauge")
    group.addoption(
        "--kg-emulate",
        action="store_true",
        help="run code written for CUDA on the CPU, and its Triton kernels in the emulator",
    )
    group.addoption(
        "--kg-gpu",
        default=DEFAULT_GPU,
        metavar="NAME",
        help=f"the GPU that --kg-emulate fakes: {', '.join(EMULATED)} (default: {DEFAULT_GPU})",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    if options.kg_emulate:
        _start(early_config, options.kg_gpu)


def pytest_configure(config: pytest.Config) -> None:
    """For a plugin that was loaded too late for the hook above, as from a conftest."""
    if config.getoption("kg_emulate") and not config.pluginmanager.has_plugin(_Emulation.NAME):
        _start(config, config.getoption("kg_gpu"))


def _start(config: pytest.Config, gpu: str) -> None:
    stack = contextlib.ExitStack()
    try:
        from kernelgauge import bridge

        stack.enter_context(bridge.emulate(gpu))
    except UsageError as error:
        raise pytest.UsageError(f"--kg-emulate: {error}") from None
    config.add_cleanup(stack.close)
    config.pluginmanager.register(_Emulation(gpu), _Emulation.NAME)


class _Emulation:
    NAME = "kernelgauge-emulation"

    def __init__(self, gpu: str) -> None:
        self.gpu = gpu
        self.launches = 0
        self.remarks: dict[str, list[str]] = {}  # the tests to which each applies
        self._observed: dict[str, object] = {}

    def pytest_report_header(self) -> str:
        return f"kernelgauge: impersonating {self.gpu}; Triton kernels run in the emulator"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """A session for each test, so that autotuners start cold whatever the order of tests."""
        from kernelgauge import bridge

        with bridge.session("cpu", self.gpu, bridge.Tuning(first_call=True)) as session:
            try:
                yield
                if any(len(launch.configs) > 1 for launch in session.launches):
                    session.note("Autotuned kernels were tested with their first config only.")
                if session.problem is not None:
                    session.note(f"A test passed after catching this: {session.problem}")
            finally:
                self._observed = {_LAUNCHES: len(session.launches), _REMARK: session.notes}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Attributes of a report travel from an xdist worker to the controller."""
        report = yield
        vars(report).update(self._observed)
        self._observed = {}
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.launches += getattr(report, _LAUNCHES, 0)
        for remark in getattr(report, _REMARK, ()):
            self.remarks.setdefault(remark, []).append(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("kernelgauge")
        terminalreporter.line(f"Triton launches emulated as on {self.gpu}: {self.launches}")
        for remark, tests in self.remarks.items():
            others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
            terminalreporter.line(f"{remark} ({tests[0]}{others})")
