"""`capture` replaces no work of the user's, and loses no recording."""

import os
import sys

import pytest
from projects import kernelgauge, write

from kernelgauge.model.errors import UsageError
from kernelgauge.tools.capture.destination import Destination
from kernelgauge.tools.capture.sources import named_in

PROJECT = {
    "mylib/__init__.py": "from mylib.inner import run\n",
    "mylib/inner.py": "def run(x):\n    return x + x\n",
    "plain/refs.py": "def run(x):\n    return x * 2\n",
    "drive.py": "import torch, mylib\nmylib.run(torch.randn(5, device='cuda'))\n",
}


def capture(folder, out, *command):
    write(folder, PROJECT)
    options = ["--kernel", "mylib:run", "--reference", "plain.refs:run", "--force", "--out", out]
    return kernelgauge(folder, "capture", *options, "--", sys.executable, *command)


@pytest.mark.slow
def test_a_file_that_is_saved_meanwhile_stays_and_the_declaration_goes_beside_it(tmp_path):
    write(tmp_path, {"ops.py": "# old\n", "ops_2.py": "# taken\n"})
    code, output = capture(
        tmp_path, "ops.py", "-c", "import drive; open('ops'+'.py','w').write('#')"
    )
    texts = [(tmp_path / name).read_text() for name in ("ops.py", "ops_2.py")]
    assert (code, texts) == (0, ["#", "# taken\n"]), output
    assert "goes to ops_3.py" in output and "@kg.op" in (tmp_path / "ops_3.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("out", ["mylib/inner.py", "plain/refs.py", "drive.py"])
def test_force_replaces_no_source(tmp_path, out):
    code, output = capture(tmp_path, out, "drive.py")
    assert (code, "is a source" in output, (tmp_path / out).read_text()) == (2, True, PROJECT[out])


@pytest.mark.slow
def test_a_source_that_shows_only_when_the_command_runs_stays_too(tmp_path):
    code, output = capture(tmp_path, "drive.py", "-m", "drive")
    assert (code, (tmp_path / "drive.py").read_text()) == (0, PROJECT["drive.py"]), output
    assert "@kg.op" in (tmp_path / "drive_2.py").read_text()


def test_a_source_is_known_through_a_link_and_inside_a_shells_command(in_tmp):
    write(in_tmp, {"test_a.py": "#"})
    (link := in_tmp / "link.py").symlink_to("test_a.py")
    words = ["sh", "-c", "cd . && pytest 'test_a.py::test_b'", "x" * 5000 + ".py"]
    with pytest.raises(UsageError, match="is a source"):
        Destination(link, force=True).refuse_if_among(named_in(words))


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.write_text("#")])
def test_whatever_appears_at_the_path_is_an_obstacle(tmp_path, make):
    destination = Destination(tmp_path / "ops.py", force=False)
    assert destination.obstacle([]) is None
    make(destination.path)
    assert destination.obstacle([]) == "was saved while capture ran"


def test_force_covers_the_file_that_was_there(tmp_path):
    write(tmp_path, {"ops.py": "# old\n"})
    assert Destination(tmp_path / "ops.py", force=True).obstacle([__file__]) is None
