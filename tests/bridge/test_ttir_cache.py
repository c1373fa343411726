import runpy

import pytest
import torch

from kernelgauge import bridge
from kernelgauge.bridge.triton import frontend

KERNEL = """
import types
import triton
import triton.language as tl

WIDE = tl.{dtype}
settings = types.ModuleType("settings")
settings.SCALE = tl.constexpr({scale})

@triton.jit
def kernel(x_ptr, n, FACTOR: tl.constexpr):
    tl.store(x_ptr, tl.load(x_ptr + n).to(WIDE) * settings.SCALE * FACTOR * {extra})
"""


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """The kernels that went through the front end, with a cache that starts empty."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    calls, real = [], frontend.lower
    monkeypatch.setattr(frontend, "lower", lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.fixture
def text_of(tmp_path):
    def text(n=2, factor=3, name="k.py", dtype="float32", scale=2, extra="1", **options):
        (tmp_path / name).write_text(KERNEL.format(dtype=dtype, scale=scale, extra=extra))
        kernel = runpy.run_path(str(tmp_path / name))["kernel"]
        return bridge.ttir_text(kernel, torch.zeros(1), n, factor, **options)

    return text


def test_the_text_is_in_generic_form_with_locations(text_of, tmp_path):
    text = text_of()
    assert '"tt.store"(' in text
    assert f'loc("{tmp_path / "k.py"}":12:' in text


def test_hints_and_scheduling_share_one_entry(lowered, text_of):
    assert text_of(n=2) == text_of(n=16) == text_of(num_warps=8, num_stages=1)
    assert len(lowered) == 1


def test_a_kernel_that_reads_num_warps_gets_an_entry_for_each(lowered, text_of):
    extra = "tl.extra.cuda.num_warps()"
    assert text_of(extra=extra) != text_of(extra=extra, num_warps=8)
    text_of(extra=extra, num_warps=8)
    assert len(lowered) == 2


@pytest.mark.parametrize(
    "change", [{"n": 1}, {"factor": 5}, {"name": "other.py"}, {"dtype": "float16"}, {"scale": 7}]
)
def test_no_stale_entry_is_served(lowered, text_of, change):
    assert text_of() != text_of(**change)


def test_a_damaged_entry_is_made_again(lowered, text_of, tmp_path):
    text = text_of()
    (entry,) = (tmp_path / "cache").rglob("*.json")
    entry.write_text(entry.read_text()[:50])
    assert text_of() == text
    assert len(lowered) == 2


def test_an_unusable_cache_folder_costs_only_time(monkeypatch, text_of, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    assert '"tt.store"(' in text_of()
