"""`pytest --kg-emulate`: run an unmodified suite of CUDA tests in the emulator."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import pytest

from kernelgauge.model.errors import UsageError
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import DEFAULT_GPU, GPUS
from kernelgauge.model.options import waivers

_LAUNCHES = "kernelgauge_launches"
_REMARK = "kernelgauge_remark"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelgauge")
    group.addoption(
        "--kg-emulate",
        action="store_true",
        help="run code written for CUDA on the CPU, and its kernels in the emulator",
    )
    group.addoption(
        "--kg-gpu",
        metavar="NAME",
        help=f"the GPU to emulate: {', '.join(GPUS)} (default: {DEFAULT_GPU})",
    )
    group.addoption(
        "--kg-waive",
        action="append",
        default=[],
        metavar="KIND=REASON",
        help="with --kg-emulate, list faults of this kind in the summary and do not raise them",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    if options.kg_emulate:
        _start(early_config, options.kg_gpu, options.kg_waive)


def pytest_configure(config: pytest.Config) -> None:
    """Start here if the plugin was loaded too late for the hook above, as from a conftest."""
    if config.getoption("kg_emulate") and not config.pluginmanager.has_plugin(_Emulation.NAME):
        _start(config, config.getoption("kg_gpu"), config.getoption("kg_waive"))


def _start(config: pytest.Config, asked: str | None, waive: list[str]) -> None:
    stack, gpu = contextlib.ExitStack(), asked or DEFAULT_GPU
    try:
        from kernelgauge import bridge

        waived = waivers(
            {kind: reason for kind, _, reason in (text.partition("=") for text in waive)}
        )
        stack.enter_context(
            bridge.emulate(gpu, waive={str(kind): why for kind, why in waived.items()})
        )
    except UsageError as error:
        raise pytest.UsageError(f"--kg-emulate: {error}") from None
    config.add_cleanup(stack.close)
    config.pluginmanager.register(_Emulation(gpu, waived), _Emulation.NAME)


class _Emulation:
    NAME = "kernelgauge-emulation"

    def __init__(self, gpu: str, waived: dict[Kind, str]) -> None:
        self.gpu, self.waived = gpu, waived
        self.launches = 0
        self.remarks: dict[str, list[str]] = {}  # the tests to which each applies
        self._observed: dict[str, object] = {}

    def pytest_report_header(self) -> str:
        return f"kernelgauge: impersonating {self.gpu}; kernels run in the emulator"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """Each test gets its own session, so that autotuners start cold in any order of tests."""
        from kernelgauge import bridge

        emulation = bridge.Emulation(host_apart=True, waived=self.waived)
        with bridge.session("cpu", self.gpu, bridge.Tuning(first_call=True), emulation) as session:
            try:
                yield
                if any(len(launch.configs) > 1 for launch in session.launches):
                    session.note("Autotuned kernels were tested with their first config only.")
                if session.problem is not None:
                    session.note(f"A test passed after catching this: {session.problem}")
            except BaseException as error:
                if session.problem not in (None, error, error.__cause__):
                    session.note(f"A test stopped after this was caught: {session.problem}")
                raise
            finally:
                self._observed = {
                    _LAUNCHES: len(session.launches),
                    _REMARK: session.remarks,
                }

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
        terminalreporter.line(f"Launches emulated as on {self.gpu}: {self.launches}")
        for remark, tests in self.remarks.items():
            others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
            terminalreporter.line(f"{remark} ({tests[0]}{others})")
