"""Collect `kg.op` declarations as tests: one for each op and dtype."""

from __future__ import annotations

import fnmatch
import os
import sys
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from kernelgauge.check.scheduler import CheckRun
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.wording import report
from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.declare import DECLARED, parse_dtypes
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import DEFAULT_GPU, find_gpu, has_another_maker
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.model.project import project_defaults
from kernelgauge.model.status import Status
from kernelgauge.workers import modules, targets
from kernelgauge.workers.catalog import OpSummary
from kernelgauge.workers.command import HOOKED
from kernelgauge.workers.devices import arch_of, fallback_warning, resolve_device
from kernelgauge.workers.pool import Start


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelgauge")
    group.addoption("--kg-device", choices=["auto", "cpu", "cuda"], help="where declared ops run")
    group.addoption("--kg-examples", type=int, metavar="N", help="cases for each op and dtype")
    group.addoption("--kg-seed", type=int, metavar="N", help="seed of the search (default: 0)")
    group.addoption(
        "--kg-sanitize",
        action="store_true",
        default=None,
        help="also run a few cases under compute-sanitizer",
    )
    group.addoption(
        "--kg-strict", action="store_true", default=None, help="make each warning a finding"
    )
    group.addoption(
        "--kg-allow-unchecked",
        action="store_true",
        default=None,
        help="skip an op that could not be checked, where the default is to fail it",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kernelgauge: the check of a kg.op declaration")


@cache
def _fallback_warning(device: str | None) -> str:
    return fallback_warning(device)


def _named_like_a_test(path: Path, config: pytest.Config) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in config.getini("python_files"))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Files that declare ops are collected whatever their name."""
    if file_path.suffix != ".py" or file_path.name in ("__init__.py", "conftest.py"):
        return None
    if parent.session.isinitpath(file_path) or _named_like_a_test(file_path, parent.config):
        return None  # pytest collects these itself
    if HOOKED in os.environ or not targets.may_declare_ops(file_path):
        return None
    return pytest.Module.from_parent(parent, path=file_path)


def _gpu_of(config: pytest.Config) -> str:
    name = config.getoption("kg_gpu") or project_defaults(config.rootpath).get("gpu", DEFAULT_GPU)
    find_gpu(name)
    return str(name).lower()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Import declarations with a GPU faked, as the CLI does. Test files see the real machine."""
    path = collector.path
    if not isinstance(collector, pytest.Module) or _named_like_a_test(path, collector.config):
        return (yield)
    if not targets.may_declare_ops(path):
        return (yield)
    if (here := str(collector.config.invocation_params.dir)) not in sys.path:
        sys.path.append(here)
    try:
        modules.import_as_on(_gpu_of(collector.config))
    except UsageError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    with modules.as_on_a_gpu():
        return (yield)


def _settings(request: pytest.FixtureRequest) -> tuple[CheckSettings, bool]:
    """The settings of `kernelgauge check` for one test, and whether its op may go unchecked."""
    config = request.config
    names = ("device", "gpu", "examples", "seed", "sanitize", "strict", "allow_unchecked")
    given = {name: config.getoption(f"kg_{name}") for name in names}
    options = project_defaults(config.rootpath)
    options |= {name: value for name, value in given.items() if value is not None}
    if "gpu" in options:
        options["gpu"] = _gpu_of(config)
    if "time_budget" in options:
        options["time_budget"] /= sum(isinstance(item, _OpTest) for item in request.session.items)
    if warning := _fallback_warning(options.get("device")):
        request.node.warn(pytest.PytestWarning(warning))
    dtypes = parse_dtypes(options.get("dtype"))
    settings = CheckSettings.from_options(
        options,
        device=resolve_device(options.get("device")),
        dtypes=dtypes and tuple(map(dtype_name, dtypes)),
    )
    return settings, options.get("allow_unchecked", False)


def _test(op: OpSummary, collector: pytest.Module, is_first: bool) -> Callable[..., None]:
    """The test of an op in its one dtype. The test of its first dtype also probes guarantees."""

    def test(request: pytest.FixtureRequest) -> None:
        try:
            settings, allow_unchecked = _settings(request)
        except UsageError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        if settings.dtypes and op.dtypes[0] not in settings.dtypes:
            pytest.skip(f"`dtype` in pyproject.toml leaves out {op.dtypes[0]}")
        modules.adopt(collector.obj, collector.path)
        debugging = any(request.config.getoption(name, False) for name in ("usepdb", "trace"))
        engines = 2 if settings.device == "cuda" else 1  # The GPU and the emulator run at once.
        settings = replace(
            settings, is_first_search=is_first, arch=arch_of(settings.device), jobs=engines
        )
        check = CheckRun([op], settings)
        start = Start.like_this_process()
        is_test_file = _named_like_a_test(collector.path, request.config)
        imported_as_on = DEFAULT_GPU if is_test_file else _gpu_of(request.config)
        if has_another_maker(op.gpus or [settings.gpu], than=imported_as_on):
            start = Start.SERVER  # Its workers import the file anew.
        check.run(start=Start.HERE if debugging else start)
        [result] = check.results
        text = f"{result.status.upper()} {report(result)}"
        if ExitCode.worst([result.status.exit_code], allow_unchecked=allow_unchecked):
            pytest.fail(text, pytrace=False)
        if result.status is Status.KNOWN:
            pytest.xfail(result.known[0].known)
        if result.status is not Status.PASSED:
            pytest.skip(text)
        print(text)

    return test


class _OpTest(pytest.Function):
    op: Op

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.op.file, self.op.line - 1, self.name


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Generator[None, Any, Any]:
    """This is a wrapper, so that the benchmarks' hook sees the same declarations."""
    others = yield
    if name != DECLARED or not isinstance(collector, pytest.Module):
        return others
    items = []
    for op in modules.ops_of(collector.obj):
        summary = OpSummary.of(OpRef(op.name, str(collector.path)), op)
        for dtype in summary.dtypes:
            test = _test(replace(summary, dtypes=(dtype,)), collector, dtype == summary.dtypes[0])
            item = _OpTest.from_parent(collector, name=f"{op.name}[{dtype}]", callobj=test)
            item.op = op
            item.add_marker("kernelgauge")
            items.append(item)
    return [*items, *(others or ())]
