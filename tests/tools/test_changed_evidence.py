"""Changes that reach an op through code or files which it never names."""

import pytest
from projects import TRITON, commit, edit, elementwise, git, kernelgauge, write

from kernelgauge.model.op import OpRef
from kernelgauge.tools.changed import evidence
from kernelgauge.tools.changed.selection import select
from kernelgauge.workers.git import Repository

pytestmark = pytest.mark.long

DECLARATION = """
import kernelgauge as kg
{imports}
kg.op(name="{name}", kernel={kernel}, reference=lambda x: 2 * x, dtypes=["float32", "float16"],
      params={{"n": kg.size(1, 200)}})(lambda make, n: {{"x": make.tensor(n, grad=True)}})
"""
# Another library's table stands between the op and the code, so no name leads there.
REGISTER = "import copyreg\ncopyreg.dispatch_table['kernel'] = {}\n"
LOOK_UP = "import copyreg\ndef run(x):\n    return vars(copyreg)['dispatch_table']['kernel'](x)\n"
BACKENDS = """
class Backend:
    factor = 2
    def run(self, x):
        return x * self.factor

def run(x):
    if {}:
        return Backend.__subclasses__()[-1]().run(x)
    return x + x
"""
FAST = "import lib\nclass Fast(lib.Backend):\n    factor = 2.0\n"
BACKWARD = """
import torch
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad + grad)
"""
# No part of the folder's name is in the code.
TABLES = """
import functools, json, os, pathlib
FOLDER = lambda: pathlib.Path(__file__).parent / "".join(reversed("selbat"))
{}
def run(x):
    return x * factor(len(x))
"""
BY_SIZE = """
def factor(n):
    own = FOLDER() / f"{n}.json"
    return json.loads(own.read_text()) if own.exists() else 2
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Makes one in which the op `target` runs `lib.run`, and `bystander` uses nothing."""

    def make(files, imports="import lib, extra"):
        target = DECLARATION.format(name="target", kernel="lib.run", imports=imports)
        bystander = DECLARATION.format(name="bystander", kernel="lambda x: x + x", imports="")
        write(root, {"extra.py": "", "target.py": target, "bystander.py": bystander, **files})
        commit(root, "first")
        return root

    (root := tmp_path / "project").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return make


def reached(root, names=("target", "bystander")):
    refs = [OpRef(name, str(root / f"{name}.py")) for name in names]
    selection = select(refs, Repository(root), git(root, "rev-parse", "HEAD"))
    print(*selection.remarks)
    return set(names) - selection.unreached


CODE = {
    "a function in another library's table": (
        {"lib.py": LOOK_UP, "extra.py": "def f(x): return x + x\n" + REGISTER.format("f")},
        ("x + x", "x * 2"),
    ),
    "a constant that such a function reads for large inputs": (
        {
            "lib.py": LOOK_UP,
            "extra.py": "K = 2\ndef f(x): return x * (K if len(x) == 77 else 2)\n"
            + REGISTER.format("f"),
        },
        ("K = 2", "K = 3"),
    ),
    "a value that such a function closes over": (
        {
            "lib.py": LOOK_UP,
            "extra.py": "def make(k): return lambda x: x * (k if len(x) == 77 else 2)\n"
            + "f = make(2)\n"
            + REGISTER.format("f"),
        },
        ("make(2)", "make(3)"),
    ),
    "a backward pass": (
        {"lib.py": LOOK_UP, "extra.py": BACKWARD + REGISTER.format("Double.apply")},
        ("grad + grad", "grad * 2"),
    ),
    "a Triton kernel that no Python names": (
        {
            "lib.py": f"""{TRITON}import copyreg
def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    vars(copyreg)['dispatch_table']['kernel'][(4,)](x, y, x.numel(), 64)
    return y
""",
            "extra.py": elementwise("f", "x + x") + REGISTER.format("_f"),
        },
        ("x + x", "x * 2"),
    ),
    "a function that is patched onto a class": (
        {
            "lib.py": "import torch\ndef run(x): return torch.nn.Identity()(x)\n",
            "extra.py": "from torch.nn import Identity\ndef f(self, x): return x + x\n"
            "setattr(Identity, 'forward', f)\n",
        },
        ("x + x", "x * 2"),
    ),
    "a subclass": ({"lib.py": BACKENDS.format("True"), "extra.py": FAST}, ("2.0", "3.0")),
    "a subclass for a size that is not tried": (
        {"lib.py": BACKENDS.format("len(x) == 77"), "extra.py": FAST},
        ("2.0", "3.0"),
    ),
    "a subclass that is deleted": (
        {"lib.py": BACKENDS.format("True"), "extra.py": FAST.replace("Fast", "Slow") + FAST},
        ("class Fast(lib.Backend)", "class Fast"),
    ),
}


@pytest.mark.parametrize("way", CODE)
def test_code_that_an_op_finds_without_naming_it(project, way):
    files, change = CODE[way]
    root = project(files)
    assert reached(root) == set()
    edit(root / "extra.py", *change)
    assert reached(root) == {"target"}


def test_a_machine_with_a_gpu_observes_without_forking(project, monkeypatch):
    monkeypatch.setattr(evidence, "count_gpus", lambda: 1)
    files, change = CODE["a backward pass"]
    root = project(files)
    edit(root / "extra.py", *change)
    assert reached(root) == {"target"}


def test_an_op_that_assigns_to_an_imported_class_is_reached(project):
    patch = "from torch.nn import Identity\ndef f(self, x): return x + x\nIdentity.forward = f\n"
    lib = "import torch\ndef run(x): return torch.nn.Identity()(x)\n"
    root = project({"lib.py": lib, "extra.py": patch})
    edit(root / "extra.py", "x + x", "x * 3")
    code, output = kernelgauge(root, "check", "target.py", "--examples=2", "--changed=HEAD")
    assert (code, "FAILED target" in output) == (1, True), output


def test_a_dropped_import_counts_though_another_file_still_makes_it(project):
    lib = "import copyreg\ndef run(x): return x * copyreg.dispatch_table.get('kernel', 3)\n"
    other = DECLARATION.format(name="other", kernel="lambda x: x + x", imports="import lib, extra")
    root = project({"lib.py": lib, "extra.py": REGISTER.format(2), "other.py": other})
    edit(root / "target.py", "import lib, extra", "import lib")
    assert reached(root, ["other", "target"]) == {"target"}


@pytest.mark.parametrize(
    "factor",
    [
        BY_SIZE,
        "def factor(n): return 2 + os.path.isfile(FOLDER() / f'{n}.json')",
        "def factor(n): return 1 + len(os.listdir(FOLDER()))",
        "FOUND = len(list(FOLDER().glob('*'))) > 5\ndef factor(n): return 2 + FOUND",
    ],
    ids=["opened", "tested for", "listed", "listed at import"],
)
def test_a_new_table_with_a_computed_name(project, factor):
    root = project({"lib.py": TABLES.format(factor), "tables/default.json": "2"})
    write(root, {"results/run.json": "{}"})
    assert reached(root) == set()
    write(root, {"tables/77.json": "3"})
    assert reached(root) == {"target"}


def test_a_cached_table_counts_for_every_op_that_uses_it(project):
    cached = "@functools.cache\ndef table(): return os.listdir(FOLDER())\n"
    lib = TABLES.format(cached + "def factor(n): return 2 + (f'{n}.json' in table())")
    other = DECLARATION.format(name="other", kernel="lib.run", imports="import lib")
    root = project({"lib.py": lib, "other.py": other, "tables/default.json": "2"})
    write(root, {"tables/77.json": "3"})
    assert reached(root, ["target", "other", "bystander"]) == {"target", "other"}


@pytest.mark.parametrize(
    ("read", "file"),
    [("torch.load(f'tables/{len(x)}')", "tables/77"), ("int(open(f'N{len(x)}').read())", "N77")],
)
def test_a_table_for_a_size_that_is_not_tried(project, read, file):
    lib = f"import torch\ndef run(x): return x * ({read} if len(x) == 77 else 2)\n"
    root = project({"lib.py": lib})
    assert reached(root) == set()
    write(root, {file: "3"})
    assert reached(root) == {"target"}


def test_a_file_that_only_the_base_read(project):
    factor = "def factor(n): return 2 + (FOLDER() / ('a' + chr(46) + 'md')).exists()"
    root = project({"lib.py": TABLES.format(factor), "tables/a.md": "", "tables/b.md": ""})
    (root / "tables/a.md").unlink()
    assert reached(root) == {"target"}


def test_data_and_code_that_git_ignores_are_in_doubt(project, monkeypatch):
    factor = "def factor(n): return int(pathlib.Path(os.environ['TABLE']).read_text())"
    root = project({"lib.py": TABLES.format(factor)})
    write(root, {".git/info/exclude": "local*", "local.txt": "2", "local/made.py": "f = lambda: 2"})
    monkeypatch.setenv("TABLE", str(root / "local.txt"))
    assert reached(root) == {"target"}
    write(root, {"lib.py": "import made\ndef run(x): return x * made.f()\n"})
    commit(root, "second")
    monkeypatch.syspath_prepend(root / "local")
    assert reached(root) == {"target"}


@pytest.mark.parametrize("body", ["os._exit(1)", "os.system('true')"])
def test_an_op_that_cannot_be_observed_runs(project, body):
    root = project({"lib.py": f"import os\ndef run(x):\n    {body}\n    return x + x\n"})
    assert reached(root) == {"target"}


def add_submodule(root, origin, name):
    git(root, "-c", "protocol.file.allow=always", "submodule", "add", "-q", origin, name)
    git(root, "config", "-f", ".gitmodules", f"submodule.{name}.ignore", "all")
    commit(root, "Add a submodule")


@pytest.mark.parametrize("folder", ["outer", "outer/inner"])
def test_an_edit_in_a_submodule_that_git_is_told_to_ignore(project, tmp_path, monkeypatch, folder):
    for name in ("inner", "outer"):
        write(tmp_path / name, {"lib.py": "def run(x): return x + x\n"})
        commit(tmp_path / name, "first")
    add_submodule(tmp_path / "outer", tmp_path / "inner", "inner")
    root = project({})
    add_submodule(root, tmp_path / "outer", "outer")
    git(root, "-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive")
    monkeypatch.syspath_prepend(root / folder)
    assert reached(root) == set()
    edit(root / folder / "lib.py", "x + x", "x * 3")
    assert "target" in reached(root)
