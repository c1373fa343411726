"""Builds through the hooks, against a runtime that only records."""

import ctypes
import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension
from torch.utils.cpp_extension import load, load_inline  # before the hooks are on

from kernelgauge.bridge.cuda.build import libdevice, toolkit
from kernelgauge.bridge.cuda.build.hooks import BuildHooks
from kernelgauge.bridge.cuda.build.tools import CompileFailure
from kernelgauge.bridge.libdevice import KEPT_AS_CALLS
from kernelgauge.engines.core.native import build_library
from kernelgauge.model.errors import Unsupported

RUNTIME = """
static const char* refused;
extern "C" void kernelgauge_refuse(const char* name) { refused = name; }
extern "C" const char* last_refused() { return refused; }
"""
MODULE = """
#include <Python.h>
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "any", nullptr, -1};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", VALUE);
  return module;
}
"""
KERNEL = """
#include "terms.cuh"
static __global__ void kernel(float* x) {
  x[0] = expf(x[1]) + DEVICE_TERM;
}
extern "C" int launch() { kernel<<<1, 1>>>(nullptr); return HOST_TERM; }
"""
SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
NAME = "built_package"
setup(
    name=NAME,
    packages=[NAME],
    ext_modules=[CUDAExtension(f"{NAME}._C", ["module.cpp"], include_dirs=["include"])],
    cmdclass={"build_ext": BuildExtension},
)
"""


class RecordingRuntime:
    def __init__(self, folder):
        self.source = folder / "runtime.cpp"
        self.source.write_text(RUNTIME)

    def libraries(self):
        return [build_library("recording", [self.source])]

    def load(self, library, load):
        return load()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("the cache")


@pytest.fixture
def project(tmp_path, monkeypatch, cache, nvcc):
    folder = tmp_path / "a project"
    (folder / "include").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "real"))
    hooks = BuildHooks(RecordingRuntime(tmp_path))
    hooks.switch(True)
    yield folder
    hooks.switch(False)
    for name in [name for name in sys.modules if name.startswith("built_package")]:
        del sys.modules[name]


def ptx_in(library):
    return re.search(rb"\.version \d[^\0]*", Path(library).read_bytes())[0].decode()


def inline(cpp="", cuda="", **options):
    options = {"with_cuda": True, "no_implicit_headers": True, "is_python_module": False} | options
    return load_inline("inline", cpp, cuda, **options)


def test_an_edit_is_never_missed_and_one_to_a_kernel_keeps_the_host_code(project, cache, capfd):
    def build(folder=project):
        before = set(cache.glob("*/cuda/objects/*.o"))
        flags = ["-G", "-gencode arch=compute_90,code=sm_90", "--threads", "4", "-rdc=true"]
        library = load(
            "edited",
            [str(folder / "kernel.cu")],
            extra_cuda_cflags=flags,
            extra_ldflags=["-lcuda", "-lcublas"],
            extra_include_paths=[str(folder / "include")],
            is_python_module=False,
        )
        return library, len(set(cache.glob("*/cuda/objects/*.o")) - before)

    (project / "kernel.cu").write_text(KERNEL)
    (project / "include/terms.cuh").write_text("#define DEVICE_TERM 1\n#define HOST_TERM 5\n")
    library, objects = build()
    assert (ctypes.CDLL(library).launch(), objects) == (5, 2)
    for expected in (".target sm_80", "__nv_expf", "0f3F800000", f'"{project}/kernel.cu"'):
        assert expected in ptx_in(library)
    assert "compiling kernel.cu of edited" in capfd.readouterr().err
    assert build() == (library, 0)
    assert not capfd.readouterr().err

    (project / "kernel.cu").write_text(KERNEL.replace("DEVICE_TERM;", "2;\n  x[2] = 0;"))
    library, objects = build()
    assert ("0f40000000" in ptx_in(library), objects) == (True, 1)

    # This header is new, and is found before the old one.
    (project / "terms.cuh").write_text("#define HOST_TERM 6\n")
    assert ctypes.CDLL(build()[0]).launch() == 6

    copy = shutil.copytree(project, project.with_name("a copy"))
    library, objects = build(copy)
    assert (f'"{copy}/kernel.cu"' in ptx_in(library), objects) == (True, 1)


def test_every_transcendental_stays_a_call(project, nvcc):
    calls = []
    for name in KEPT_AS_CALLS:
        function = name.removeprefix("__nv_").replace("fast_", "__").replace("frsqrt", "__frsqrt")
        x = "(float*)p" if name.endswith("f") and not name.endswith(("erf", "cdf")) else "p"
        if "sincos" in name:
            calls.append(f"{function}(*{x}, {x}, {x} + 1);")
        elif "powi" not in name:
            arguments = f"*{x}, ({x})[1]" if re.search("pow|atan2", name) else f"*{x}"
            calls.append(f"*{x} = {function}({arguments});")
    (project / "all.cu").write_text(f"__global__ void all(double* p) {{ {' '.join(calls)} }}")
    subprocess.run([nvcc, "-arch=sm_80", "--ptx", "all.cu", *libdevice.call_flags()], check=True)
    called = set(re.findall(r"\.extern \.func.*?(__nv_\w+)", (project / "all.ptx").read_text()))
    assert called == set(KEPT_AS_CALLS) - {"__nv_powi", "__nv_powif"}


def test_two_extensions_of_one_name_do_not_clash_and_the_real_build_is_untouched(project):
    real = project.with_name("real") / "inline"
    real.mkdir(parents=True)
    (real / "main.cpp").write_text("the user's own")
    modules = [inline(MODULE.replace("VALUE", value), is_python_module=True) for value in "121"]
    assert [module.value for module in modules] == [1, 2, 1]
    assert {file.name: file.read_text() for file in real.iterdir()} == {
        "main.cpp": "the user's own"
    }


def test_a_call_that_the_runtime_lacks_is_refused_by_name(project):
    source = '#include <cublas_v2.h>\nextern "C" void multiply() { cublasGemmEx(nullptr); }'
    if any((folder / "cublas_api.h").exists() for folder in toolkit.include_folders()):
        source = 'extern "C" { void cublasGemmEx(); void multiply() { cublasGemmEx(); } }'
    library = ctypes.CDLL(inline(source))
    library.multiply()
    library.last_refused.restype = ctypes.c_char_p
    assert library.last_refused() == b"cublasGemmEx"


def test_torchs_allocator_of_pinned_memory_is_refused(project):
    source = """
    namespace c10 { enum class DeviceType : char { CPU, CUDA }; }
    namespace at { void* getHostAllocator(c10::DeviceType); }
    extern "C" void pin() { at::getHostAllocator(c10::DeviceType::CUDA); }
    """
    library = ctypes.CDLL(inline(source))
    library.pin()
    library.last_refused.restype = ctypes.c_char_p
    assert library.last_refused() == b"at::getHostAllocator"


def test_a_compile_error_has_the_compilers_words_and_is_found_only_once(project, capfd):
    for _ in range(2):
        with pytest.raises(CompileFailure, match=r'cuda\.cu\(2\): error: identifier "typo"'):
            inline(cuda="\n__global__ void kernel() { typo; }")
    assert capfd.readouterr().err.count("compiling cuda.cu") == 1


def test_a_missing_header_is_looked_for_again(project):
    options = {"extra_include_paths": [str(project / "include")]}
    with pytest.raises(CompileFailure, match=r"late\.h"):
        inline('#include "late.h"', **options)
    (project / "include/late.h").write_text('extern "C" int late() { return 3; }')
    assert ctypes.CDLL(inline('#include "late.h"', **options)).late() == 3


def test_a_missing_header_of_a_cuda_library_is_no_fault_of_the_code(project):
    with pytest.raises(Unsupported, match="needs the headers of cudnn"):
        inline("#include <cudnn_of_the_future.h>")


def test_code_that_needs_a_newer_card_is_refused_by_name(project):
    kernel = "__global__ void kernel() { cooperative_groups::this_cluster().sync(); }"
    with pytest.raises(Unsupported, match=r"needs a newer card than sm80.*this_cluster"):
        inline(cuda=f"#include <cooperative_groups.h>\n{kernel}")


def test_code_that_tells_cards_apart_is_built_for_the_only_one_that_it_names(project):
    source = "__global__ void kernel(int* x) {\n#if __CUDA_ARCH__ >= 900\n*x = 77;\n#endif\n}"
    ptx = ptx_in(inline(cuda=source, extra_cuda_cflags=["-arch=sm_90"]))
    assert ".target sm_90" in ptx and ", 77;" in ptx


def test_a_device_variable_of_another_file_is_refused(project):
    source = "extern __device__ int count;\n__global__ void kernel() { count = 1; }"
    with pytest.raises(Unsupported, match=r"count.* is shared between source files"):
        inline(cuda=source, extra_cuda_cflags=["-rdc=true"])


@pytest.fixture
def package(project):
    (project / "setup.py").write_text(SETUP)
    (project / "module.cpp").write_text('#include "value.h"' + MODULE)
    (project / "include/value.h").write_text("#define VALUE 7\n")
    (project / "built_package").mkdir()
    (project / "built_package/__init__.py").write_text("from . import _C\n")
    return project


def test_an_import_builds_the_extension_of_a_setup_script_in_place_of_the_real_one(package):
    (package / "built_package/_C.so").write_text("the user's own")
    before = set(package.rglob("*"))
    assert importlib.import_module("built_package")._C.value == 7
    assert {
        path for path in set(package.rglob("*")) - before if "pycache" not in str(path)
    } == set()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("built_package.other")


def test_a_setup_script_that_is_run_builds_for_the_emulator_alone(package, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["setup.py", "-q", "build_ext", "--inplace"])
    runpy.run_path("setup.py", run_name="__main__")
    (package / "setup.py").unlink()
    assert importlib.import_module("built_package")._C.value == 7
    assert list(package.rglob("*.so")) == []


def test_a_broken_setup_script_leaves_its_functions_unchecked(package):
    (package / "setup.py").write_text("import no_such_tool\n" + SETUP)
    with pytest.raises(Unsupported, match=r"setup\.py could not be read.*no_such_tool"):
        importlib.import_module("built_package")._C.forward()


def test_with_no_nvcc_the_import_goes_on_and_a_call_says_what_to_install(project, monkeypatch):
    monkeypatch.setattr(toolkit, "_candidates", list)
    module = inline(MODULE, is_python_module=True)
    with pytest.raises(Unsupported, match="`cuda` extra"):
        module.forward()


def test_an_extension_with_no_cuda_is_left_to_torch(project, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if not cpp_extension.is_ninja_available():
        pytest.skip("needs ninja")
    library = inline('extern "C" int plain() { return 4; }', with_cuda=None)
    assert ctypes.CDLL(library).plain() == 4
    assert Path(library).parent == project.with_name("real") / "inline"


@pytest.mark.long
def test_torchs_headers_serve_pybind_and_operators_in_one_source(project):
    (project / "whole.cu").write_text("""
    #include <torch/extension.h>
    #include <ATen/cuda/CUDAContext.h>
    #include <c10/cuda/CUDAGuard.h>
    template <class T> __global__ void kernel(T* x) { x[0] = x[0] * x[1]; }
    torch::Tensor host(torch::Tensor x) {
      AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "host", [&] {
        kernel<<<1, 1>>>(x.data_ptr<scalar_t>());
      });
      return at::cumsum(x.flip({0}), 0) * 2 + torch::ones({1}).index({0});
    }
    TORCH_LIBRARY(built_whole, m) { m.def("host", host); }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("host", host); }
    """)
    module = load("whole", ["whole.cu"])
    for host in (module.host, torch.ops.built_whole.host):
        assert host(torch.tensor([1.0, 2.0])).tolist() == [5.0, 7.0]
    assert ptx_in(module.__file__).count(".entry") == 3
