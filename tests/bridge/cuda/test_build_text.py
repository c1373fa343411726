"""The parts of a build that only read flags and text."""

from pathlib import Path

import pytest

from kernelgauge.bridge.cuda.build import flags
from kernelgauge.bridge.cuda.build.preprocessed import definitions_in, joined, sections_of
from kernelgauge.bridge.cuda.build.trimming import for_the_device, trimmed


def test_flags_that_decide_the_meaning_of_code_stay():
    given = (
        "-O3 -G -g -lineinfo --use_fast_math -gencode arch=compute_90,code=sm_90 -arch=sm_70 "
        "--threads 4 -t2 -rdc=true -Xptxas -v --ptxas-options=-v -lcublas -Werror all-warnings "
        "-DX=1 -U__CUDA_NO_HALF_OPERATORS__ -Xcompiler -O3,-fopenmp --fmad=false -std=c++17"
    )
    assert flags.for_nvcc(given.split()) == [
        *("--use_fast_math", "-DX=1", "-U__CUDA_NO_HALF_OPERATORS__", "-Xcompiler=-fopenmp"),
        *("--fmad=false", "-std=c++17"),
    ]


def test_cudas_libraries_leave_the_link_and_the_users_stay():
    given = ["-lcuda", "-l", "cublas", "/cuda/libcurand.so.10", "-L", "lib", "-lcurl", "-fopenmp"]
    assert flags.for_the_linker(given, Path("/a b")) == ["-L/a b/lib", "-lcurl", "-fopenmp"]


def test_folders_of_headers_are_made_absolute():
    given = ["-Ia", "-I", "/b=c", "-I/d=e", "-isystem=f", "-DI"]
    folders = list(map(Path, ["/base/a", "/b=c", "/d=e", "/base/f"]))
    assert flags.split_include_folders(given, Path("/base")) == (folders, ["-DI"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-O3", None),
        ("-arch=native", None),
        ("-gencode arch=compute_90,code=sm_90 -gencode=arch=compute_80,code=sm_80", None),
        ("-arch sm_89", "89"),
        (
            "-gencode=arch=compute_100,code=sm_100 --generate-code arch=compute_90a,code=sm_90a",
            "90a",
        ),
    ],
)
def test_a_build_is_for_newer_cards_only_if_it_names_no_older_one(given, expected):
    assert flags.newer_architecture(given.split()) == expected


def test_functions_are_told_from_all_else_in_braces():
    text = """
    namespace a __attribute__((visibility("hidden"))) {
    struct B : C<int> { int plain() const { return '}'; } B() : x{1}, y(2) { constructor; } };
    auto lambda = [](int) { lambda; };
    int table[] = {1'000, 2};
    template <class T = int> struct D { void member() { R"x(}")x"; } };
    enum class E : int { e };
    void last(int x = f({1})) noexcept { "{"; }
    }"""
    found = [(text[at.start : at.end].strip(), at.in_template) for at in definitions_in(text)]
    assert found == [("return '}';", False), ('R"x(}")x";', True), ('"{";', False)]


TORCH = """
# 1 "/torch/ATen/ops/relu_ops.h" 1 3
struct API relu {
};
# 1 "/torch/ATen/ops/relu.h" 1 3
inline Tensor relu(const Tensor& self) {
    return at::_ops::relu::call(self);
}
# 1 "/torch/torch/csrc/api/include/torch/nn/module.h" 1 3
struct Module {};
# 1 "/torch/c10/Half.h" 1 3
inline int on_host() {
  return host_body;
}
inline __attribute__((host)) __attribute__((device)) int on_both() { return shared_body; }
constexpr int constant() { return constant_body; }
template <class F> void call(F f) { template_body; }
"""


@pytest.mark.parametrize(
    ("users_text", "kept"),
    [("", set()), ("relu(x)", {"relu_ops.h", "relu.h"}), ("torch::nn::Linear", {"module.h"})],
)
def test_a_header_of_torchs_stays_if_the_code_names_it(users_text, kept):
    sections = trimmed(sections_of(TORCH), "/torch/", users_text)
    assert {Path(section.file).name for section in sections} == {"Half.h", *kept}


def test_the_device_pass_loses_only_the_bodies_of_plain_host_functions():
    sections = sections_of(TORCH)
    text = for_the_device(sections, "/torch/")
    assert [word for word in text.split() if "_body" in word] == [
        *("shared_body;", "constant_body;", "template_body;")
    ]
    assert text.count("\n") == joined(sections).count("\n")
