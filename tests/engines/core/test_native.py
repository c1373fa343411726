import ctypes
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kernelgauge.engines.core import native
from kernelgauge.model import pauses
from kernelgauge.model.errors import Unsupported


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "kernelgauge"


def build(folder):
    sources = sorted(folder.glob("*.cpp"))
    return native.build_library("sum", sources, [f"-I{folder}"], headers=[folder / "term.h"])


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "a package"
    folder.mkdir()
    (folder / "term.h").write_text("constexpr int kTerm = 1;")
    (folder / "first.cpp").write_text('#include "term.h"\nint first() { return kTerm; }')
    (folder / "sum.cpp").write_text('int first();\nextern "C" int sum() { return first() + 10; }')
    return folder


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_library_is_kept_by_content_and_an_edit_rebuilds_what_includes_it(package, cache):
    library = build(package)
    assert ctypes.CDLL(library).sum() == 11
    assert build(shutil.copytree(package, package.with_name("elsewhere"))) == library

    (package / "term.h").write_text("constexpr int kTerm = 2;")
    assert ctypes.CDLL(build(package)).sum() == 12
    objects = sorted(path.name.partition("-")[0] for path in cache.glob("native/*.o"))
    assert objects == ["first", "first", "sum"]

    (package / "term.h").write_text("nonsense")
    with pytest.raises(Unsupported, match=r"(?s)could not build.*nonsense"):
        build(package)


def test_with_no_compiler_it_says_what_to_install(package, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(Unsupported, match=r"install g\+\+"):
        build(package)


def test_one_makes_a_file_and_the_others_wait(tmp_path):
    drafts = []

    def make(draft):
        drafts.append(draft)
        draft.write_text("half")
        time.sleep(0.05)
        draft.write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda _: native.made_once(tmp_path / "x", make).read_text(), range(4))
    assert (list(texts), len(drafts)) == (["whole"] * 4, 1)


def test_a_killed_build_leaves_neither_a_lock_nor_half_a_file(tmp_path):
    script = (
        "import os, pathlib, sys; from kernelgauge.engines.core.native import made_once\n"
        "made_once(pathlib.Path(sys.argv[1]), lambda to: (to.touch(), os.kill(os.getpid(), 9)))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "x"]).returncode == -9
    assert not (tmp_path / "x").exists()
    made = native.made_once(tmp_path / "x", lambda draft: draft.write_text("whole"))
    assert (made.read_text(), list(tmp_path.glob(".*draft*"))) == ("whole", [])


def test_a_build_stops_the_clock_once_and_lifts_the_cap_on_memory(tmp_path, monkeypatch):
    events = []

    @contextmanager
    def pause(seconds):
        events.append("stopped")
        yield
        events.append("started")

    def make(draft):
        native.made_once(tmp_path / "part", lambda part: part.touch())
        events.append(resource.getrlimit(resource.RLIMIT_DATA)[0])
        draft.touch()

    monkeypatch.setattr(pauses, "_pause", pause)
    before, most = resource.getrlimit(resource.RLIMIT_DATA)
    cap = 2**50 if most == resource.RLIM_INFINITY else most - 1
    resource.setrlimit(resource.RLIMIT_DATA, (cap, most))
    try:
        native.made_once(tmp_path / "whole", make)
        assert resource.getrlimit(resource.RLIMIT_DATA)[0] == cap
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (before, most))
    assert events == ["stopped", most, "started"]


def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_one(tmp_path, monkeypatch):
    (tmp_path / "a cache").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert native.cache_folder("x").parent.name.startswith("kernelgauge-cache-")
