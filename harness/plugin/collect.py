"""Collect `kg.op` declarations as tests: one for each op and dtype."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kernelgauge.model.declare import DECLARED
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.runner.process import targets

if TYPE_CHECKING:
    from kernelgauge.runner.check.settings import CheckSettings


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelgauge")
    group.addoption("--kg-device", choices=["auto", "cpu", "cuda"], help="where declared ops run")
    group.addoption("--kg-examples", type=int, metavar="N", help="cases for each op and dtype")
    group.addoption("--kg-seed", type=int, metavar="N", help="seed of the search (default: 0)")
    group.addoption(
        "--kg-allow-unchecked",
        action="store_true",
        default=None,
        help="skip an op that could not be checked, where the default is to fail it",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kernelgauge: the check of a kg.op declaration")


def _named_like_a_test(path: Path, config: pytest.Config) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in config.getini("python_files"))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Files that declare ops are collected whatever their name."""
    if file_path.suffix != ".py" or file_path.name in ("__init__.py", "conftest.py"):
        return None
    if parent.session.isinitpath(file_path) or _named_like_a_test(file_path, parent.config):
        return None  # pytest collects these itself
    if not targets.may_declare_ops(file_path):
        return None
    return pytest.Module.from_parent(parent, path=file_path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Import a file of declarations as the CLI does. A test file may skip by what it sees."""
    path = collector.path
    if not isinstance(collector, pytest.Module) or _named_like_a_test(path, collector.config):
        return (yield)
    if not targets.may_declare_ops(path):
        return (yield)
    with targets.as_on_a_gpu():
        return (yield)


def _options(config: pytest.Config) -> tuple[CheckSettings, bool]:
    from kernelgauge.runner.check.settings import CheckSettings, project_defaults, resolve_device

    names = ("device", "examples", "seed", "allow_unchecked")
    given = {name: config.getoption(f"kg_{name}") for name in names}
    options = project_defaults(config.rootpath) | {k: v for k, v in given.items() if v is not None}
    plain = {k: options[k] for k in ("gpu", "examples", "seed", "bundles") if k in options}
    device = resolve_device(options.get("device"))
    return CheckSettings(device=device, **plain), options.get("allow_unchecked", False)


def _test(op: Op, dtype: Any, config: pytest.Config) -> Callable[[], None]:
    def test() -> None:
        from kernelgauge.runner.check.results import Status
        from kernelgauge.runner.check.scheduler import plan
        from kernelgauge.runner.check.search import Search
        from kernelgauge.runner.check.wording import report

        try:
            settings, allow_unchecked = _options(config)
        except UsageError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        result, _ = plan(op, settings)
        if not result.skipped:
            result.parts.append(Search(op, dtype, settings).run())
        text = f"{result.status.upper()} {report(result)}"
        if result.status is Status.PASSED:
            print(text)
        elif result.status is Status.KNOWN:
            pytest.xfail(result.known[0].known)
        elif result.skipped or (result.status is Status.UNCHECKED and allow_unchecked):
            pytest.skip(text)
        else:
            pytest.fail(text, pytrace=False)

    return test


class _OpTest(pytest.Function):
    op: Op

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.op.file, self.op.line - 1, self.name


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Generator[None, Any, Any]:
    """A wrapper, so that the benchmarks' hook can make items of the same declarations."""
    others = yield
    if name != DECLARED or not isinstance(collector, pytest.Module):
        return others
    items = []
    for op in targets.ops_of(collector.obj):
        for dtype in op.dtypes:
            test = _test(op, dtype, collector.config)
            item = _OpTest.from_parent(
                collector, name=f"{op.name}[{dtype_name(dtype)}]", callobj=test
            )
            item.op = op
            item.add_marker("kernelgauge")
            items.append(item)
    return [*items, *(others or ())]
