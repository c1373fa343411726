import linecache
import runpy

import pytest
import torch
import triton
from emulated import ttir_text

from kernelgauge import bridge
from kernelgauge.bridge.triton import aot, binding, lowering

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
    calls, real = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.fixture
def text_of(tmp_path):
    def text(n=2, factor=3, name="k.py", dtype="float32", scale=2, extra="1", **options):
        (tmp_path / name).write_text(KERNEL.format(dtype=dtype, scale=scale, extra=extra))
        kernel = runpy.run_path(str(tmp_path / name))["kernel"]
        return ttir_text(kernel, torch.zeros(1), n, factor, **options)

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


CONFIGURED = """
import dataclasses, enum, os, types, typing
import triton
import triton.language as tl

{definitions}

@triton.jit
def kernel(x_ptr, C: tl.constexpr):
    tl.store(x_ptr, tl.load(x_ptr) * {factor})
"""
FROZEN = "@dataclasses.dataclass(frozen=True)\nclass Config{}:\n    {}\nCONFIG = Config()"
SETTINGS = "settings = types.ModuleType('settings')\nsettings.scale = tl.constexpr(VALUE)\n"
# Each has the definitions, in which VALUE is edited, and the kernel's way to that value.
EDITS = {
    "property": (FROZEN.format("", "scale = property(lambda self: VALUE)"), "C.scale"),
    "class attribute": (FROZEN.format("", "scale = VALUE"), "C.scale"),
    "base class": ("class B:\n    scale = VALUE\n" + FROZEN.format("(B)", "pass"), "C.scale"),
    "field that the repr leaves out": (
        FROZEN.format("", "scale: int = dataclasses.field(default=VALUE, repr=False)"),
        "C.scale",
    ),
    "global that a property reads": (
        "K = VALUE\n" + FROZEN.format("", "scale = property(lambda self: K)"),
        "C.scale",
    ),
    "method": (
        FROZEN.format("", "@triton.constexpr_function\n    def scale(self):\n        return VALUE"),
        "C.scale()",
    ),
    "enum": (
        "class Mode(enum.Enum):\n    A = 0\n    scale = property(lambda self: VALUE)\n"
        "CONFIG = Mode.A",
        "C.scale",
    ),
    "named tuple's property": (
        "class Pair(typing.NamedTuple):\n    a: int\n    scale = property(lambda self: VALUE)\n"
        "@triton.constexpr_function\ndef scale():\n    return Pair(1).scale\nCONFIG = 0",
        "scale()",
    ),
    "class": ("class CONFIG:\n    scale = VALUE", "C.scale"),
    "module": (SETTINGS + "CONFIG = settings", "C.scale"),
    "global object": (
        FROZEN.format("", "scale = VALUE") + "\nG = tl.constexpr(CONFIG)\nCONFIG = 0\n"
        "@triton.constexpr_function\ndef scale_of(config):\n    return config.scale",
        "scale_of(G)",
    ),
    "inherited attribute of a global's class": (
        "class B:\n    scale = VALUE\nclass D(B):\n    pass\n"
        "@triton.constexpr_function\ndef scale():\n    return D.scale\nCONFIG = 0",
        "scale()",
    ),
    "plain function": (
        "class F:\n    __call__ = lambda self: VALUE\n    __repr__ = lambda self: 'F'\n"
        "@triton.constexpr_function\ndef call(f):\n    return f()\nCONFIG = F()",
        "call(C)",
    ),
    "variable of the environment": (
        "os.environ['SCALE'] = 'VALUE'\nCONFIG = 0\n@triton.constexpr_function\n"
        "def scale():\n    import os as system\n    return int(system.environ['SCALE'])",
        "scale()",
    ),
}


@pytest.fixture
def configured(lowered, tmp_path, monkeypatch):
    """Writes the kernel with one of the two values, and gives it with its arguments."""
    monkeypatch.setenv("SCALE", "")

    def load(way, value):
        definitions, factor = EDITS[way]
        text = CONFIGURED.format(definitions=definitions, factor=factor)
        (tmp_path / "k.py").write_text(text.replace("VALUE", str(value)))
        linecache.clearcache()
        names = runpy.run_path(str(tmp_path / "k.py"))
        return names["kernel"], torch.zeros(1), names["CONFIG"]

    return load


@pytest.mark.parametrize("way", EDITS)
def test_an_edit_that_no_repr_shows_is_compiled(configured, way):
    assert "2.000000e+01" in ttir_text(*configured(way, 20))
    assert "3.000000e+01" in ttir_text(*configured(way, 30))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["property", "inherited attribute of a global's class"])
def test_triton_serves_no_stale_binary_under_a_launch_mode(configured, way):
    gpu, hashes = bridge.find_gpu("h100"), []
    for value in (20, 30, 30):
        kernel, *arguments = configured(way, value)
        bound = aot.specialize(kernel, arguments, {}, gpu)
        with bridge.impersonate():
            compiled = triton.compile(bound.source, binding.target_of(gpu), vars(bound.options))
        assert f"{value / 10:.6f}e+01" in compiled.asm["ttir"]
        hashes.append(compiled.hash)
    assert hashes[1] == hashes[2]


def test_a_kernel_that_makes_a_bare_named_tuple_is_still_cached(configured, lowered, monkeypatch):
    record = "class Pair(typing.NamedTuple):\n    scale: int\nCONFIG = 0", "Pair(VALUE).scale"
    monkeypatch.setitem(EDITS, "record", record)
    for _ in range(2):
        ttir_text(*configured("record", 20))
    assert len(lowered) == 1


@pytest.mark.slow
def test_resources_are_those_of_the_edited_kernel(configured, monkeypatch):
    summed = "class CONFIG:\n    scale = VALUE", "tl.sum(tl.load(x_ptr + tl.arange(0, C.scale)))"
    monkeypatch.setitem(EDITS, "size", summed)
    registers = []
    for size in (16, 8192):
        kernel, *arguments = configured("size", size)
        build = aot.specialize(kernel, arguments, {}, bridge.find_gpu("h100")).build()
        registers.append(build.resources.registers)
    assert registers[0] < registers[1]
