"""No output replaces a source or a data file."""

import os
from pathlib import Path

import pytest
from projects import kernelgauge, write
from typer.testing import CliRunner

from kernelgauge.cli import app, outputs
from kernelgauge.model.errors import UsageError

OPS = """
import kernelgauge as kg
kg.op(name="t", kernel=lambda x: x * 3, reference=lambda x: x * 2, dtypes=["float32"],
      params={"n": kg.size(4, 8)}, workloads=[{"n": 8}])(lambda make, n: {"x": make.tensor(n)})
"""
RUN = str(Path(__file__).parents[1] / "reports/samples/run-v1.json")
SOURCES = {
    "ops.py": OPS,
    "__init__.py": "",
    "kernel.cu": "__global__ void f() {}",
    "table.json": '{"block": 64}',
    "Makefile": "all:",
}
COMMANDS = [
    "check --json",
    "check --junit",
    "run --json",
    "run --junit",
    "bench --out",
    "mutate --json",
    "export history --out",
    "repro case.kgb --export",
]


def refused(*arguments):
    error = CliRunner().invoke(app, list(arguments)).exception
    return isinstance(error, UsageError) and "would overwrite" in str(error)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", SOURCES)
def test_a_source_file_is_refused_through_a_link_too(in_tmp, command, name):
    write(in_tmp, SOURCES)
    Path("link.json").symlink_to(name)
    assert refused(*command.split(), name)
    assert refused(*command.split(), "link.json")
    assert Path(name).read_text() == SOURCES[name]


@pytest.mark.parametrize("command", [["run"], ["report", RUN], ["compare", RUN, RUN]])
@pytest.mark.parametrize("name", ["index.html", "report.md", "report.json"])
def test_a_report_replaces_no_page_of_the_users(in_tmp, command, name):
    write(in_tmp, {f"site/{name}": "mine"})
    assert refused(*command, "--out=site")
    assert [file.read_text() for file in Path("site").iterdir()] == ["mine"]


@pytest.mark.parametrize("content", ["old", "{}", '{"ops": [{"name'])
def test_a_stub_or_a_damaged_output_is_replaced(in_tmp, content):
    write(in_tmp, {"out.json": content, "out.xml": content})
    outputs.require_outputs((Path("out.json"), outputs.RESULTS), (Path("out.xml"), outputs.JUNIT))
    assert refused("check", "--junit", "out.json")


def test_an_input_is_not_replaced(in_tmp):
    Path("report.json").write_text(Path(RUN).read_text())
    assert refused("export", ".", "--out=report.json")
    assert refused("compare", "report.json", RUN, "--out=.")


def test_two_outputs_share_a_pipe_but_not_a_file(in_tmp):
    os.mkfifo("pipe")
    outputs.require_outputs((Path("pipe"), outputs.RESULTS), (Path("pipe"), outputs.JUNIT))
    with pytest.raises(UsageError, match="two outputs"):
        outputs.require_outputs((Path("a"), outputs.RESULTS), (in_tmp / "a", outputs.JUNIT))


def test_the_refusal_exits_2_before_any_check(tmp_path):
    write(tmp_path, {"ops.py": OPS, "pyproject.toml": '[tool.kernelgauge]\ntargets = ["ops.py"]'})
    code, output = kernelgauge(tmp_path, "check", "--json", "ops.py")
    assert (code, "FAILED" in output, (tmp_path / "ops.py").read_text()) == (2, False, OPS)


@pytest.mark.long
def test_every_earlier_output_may_be_replaced(tmp_path):
    write(tmp_path, {"ops.py": OPS, "results": ""})
    options = ["--examples=2", "--arch=none", "--processes=1", "--history=history", "--out=out"]
    kernelgauge(tmp_path, "run", "ops.py", "--json=results", "--junit=junit", *options)
    kernelgauge(tmp_path, "export", "history", "--out=table")
    bundle = next((tmp_path / "out/bundles").iterdir())
    kernelgauge(tmp_path, "repro", bundle, "--export=case.py", "--map=map.png")
    for suffix in ("svg", "pdf"):
        kernelgauge(tmp_path, "repro", bundle, "--show", f"--map=map.{suffix}")
    earlier = [
        (tmp_path / "results", outputs.RESULTS),
        (next((tmp_path / "history").glob("*.json")), outputs.RESULTS),
        (tmp_path / "junit", outputs.JUNIT),
        (tmp_path / "table", outputs.CSV),
        (tmp_path / "case.py", outputs.SCRIPT),
        *((tmp_path / f"map.{suffix}", outputs.PICTURE) for suffix in ("png", "svg", "pdf")),
        *outputs.of_report(tmp_path / "out"),
    ]
    assert all(file.stat().st_size for file, _ in earlier)
    outputs.require_outputs(*earlier)
