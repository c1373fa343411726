import ast
import contextlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

import kernelgauge
from kernelgauge.call import Call
from kernelgauge.model import places
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.places import Owner, is_users_file, owner_of, users_line

HARNESS, TORCH = Path(kernelgauge.__file__).parent, Path(torch.__file__).parent


@pytest.mark.parametrize(
    "file",
    [
        "/project/mylib/triton/act.py",
        "/project/tests/torch/test_act.py",
        "/project/hypothesis/importlib/act.py",
        f"{TORCH}vision/ops.py",
        f"{TORCH.parent}/mylib/triton/language/act.py",
        f"{HARNESS}_ops/act.py",
        f"{HARNESS}/kernels/_swiglu.py",
        "<string>",
    ],
)
def test_a_name_in_the_path_does_not_make_a_file_a_librarys(file):
    assert is_users_file(file)


def test_python_torch_triton_and_the_harness_are_not_the_users():
    files = [module.__file__ for module in (contextlib, torch.nn, triton.language, kernelgauge)]
    assert not any(map(is_users_file, [*files, "<frozen importlib._bootstrap>"]))


def test_asking_imports_neither_torch_nor_triton():
    code = (
        "import sys; from kernelgauge.model.places import is_users_file;"
        f"assert not is_users_file({torch.__file__!r});"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


@pytest.mark.parametrize(
    ("module", "owner"),
    [
        ("kernelgauge.call", Owner.CALLER_OF_OPS),
        ("kernelgauge.trial", Owner.CALLER_OF_OPS),
        ("kernelgauge.bridge", Owner.HARNESS),
        ("kernelgauge.judge", Owner.HARNESS),
        ("kernelgauge.reference", Owner.USER),
        ("torch", Owner.LIBRARY),
    ],
)
def test_the_owner_of_a_file_is_the_same_with_its_links_followed(module, owner):
    file = Path(importlib.util.find_spec(module).origin)
    assert owner_of(str(file)) is owner_of(str(file.resolve())) is owner


def test_the_users_line_is_the_innermost_one_inside_the_call_that_the_harness_made():
    def kernel():
        return users_line(), sys._getframe().f_lineno

    call = Call(SimpleNamespace(mutates=()), {})
    found, line = call.forward(kernel)
    assert found == SourceLine(__file__, line)
    assert call.forward(users_line) is None  # This test's own line lies outside the call.


def test_generated_code_can_be_skipped():
    assert eval("users_line()").file == "<string>"
    assert eval("users_line(skips_generated=True)").file == __file__


def test_the_parts_of_the_package_that_places_lists_exist():
    for name in (*places.CALLERS_OF_OPS, *places.BUNDLED_PACKAGES):
        assert importlib.util.find_spec(f"kernelgauge.{name}"), name


def _module_names_in_strings():
    for entry in HARNESS.iterdir():
        for file in entry.rglob("*.py") if entry.is_dir() else [entry]:
            if file.suffix != ".py" or file.name == "markers.py":  # Those are attributes of IR.
                continue
            for node in ast.walk(ast.parse(file.read_text())):
                text = node.value if isinstance(node, ast.Constant) else None
                if isinstance(text, str) and re.fullmatch(r"kernelgauge(\.\w+)+\.?", text):
                    yield text.rstrip(".")


def test_each_module_that_a_string_names_exists():
    names = set(_module_names_in_strings()) - {"kernelgauge.json"}
    assert "kernelgauge.workers.preload" in names
    for name in names:
        path = HARNESS.joinpath(*name.split(".")[1:])
        assert (path / "__init__.py").exists() or path.with_suffix(".py").exists(), name
