import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

from locations import ROOT

import kernelgauge as kg


def test_every_source_file_is_installed():
    """Under tox this is the built wheel."""
    import kernelgauge.kernels
    import kernelgauge.reference
    import kernelgauge.reports
    import kernelgauge.suites

    packages = {name: getattr(kg, name) for name in ("kernels", "reference", "reports", "suites")}
    for folder, package in {"harness": kernelgauge, **packages}.items():
        files = [f for f in (ROOT / folder).rglob("*") if f.is_file() and f.suffix != ".pyc"]
        installed = Path(package.__file__).parent
        assert files
        assert [f for f in files if not (installed / f.relative_to(ROOT / folder)).exists()] == []


def test_the_package_its_metadata_and_the_changelog_have_one_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    newest = re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0]
    assert kg.__version__ == project["version"] == newest


def test_no_two_classes_share_a_name():
    files = [file for folder in ("harness", "reports") for file in (ROOT / folder).rglob("*.py")]
    names = Counter(n for f in files for n in re.findall(r"^class (\w+)", f.read_text(), re.M))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_public_names_resolve():
    assert sorted(kg.__all__) == [
        *("KernelFault", "Make", "UPSTREAM", "Unsupported", "assert_matches"),
        *("assert_modules_match", "baseline"),
        *("batch_invariant", "emulate", "kernelbench", "known", "op", "rejects", "size", "tol"),
    ]
    assert all(getattr(kg, name) for name in kg.__all__)


def test_the_help_and_the_plugin_import_nothing_slow():
    code = (
        "import sys, importlib, kernelgauge.cli, kernelgauge.plugin as plugin\n"
        "for name in plugin.pytest_plugins: importlib.import_module(name)\n"
        "print(sorted({'torch', 'triton', 'numpy', 'pandas', 'hypothesis'} & set(sys.modules)))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert output.stdout.strip() == "[]", output.stderr
