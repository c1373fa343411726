"""For each library that `capture.py` records: where its ops, references and tests are."""

from typing import NamedTuple


class Subject(NamedTuple):
    name: str
    folder: str
    kernel: str
    reference: str
    tests: str


def conch(name: str, module: str, tests: str, reference_module: str = "") -> Subject:
    kernel = f"conch.ops.{module}:{name}"
    reference = f"conch.reference.{reference_module or module}:{name}"
    return Subject(f"conch_{name}", "conch*", kernel, reference, f"tests/{tests}_test.py")


def cce(kernel: str, tests: str) -> Subject:
    name = kernel.partition(":")[2]
    return Subject(
        name,
        "cut_cross*",
        f"cut_cross_entropy.{kernel}",
        f"cce_references:{name}",
        f"tests/{tests}",
    )


def liger(name: str, function: str, test: str, module: str = "") -> Subject:
    module = module or name
    kernel = f"liger_kernel.ops.{module}:Liger{function}Function.apply"
    tests = f"test/transformers/test_{module}.py::test_{test}"
    return Subject(f"liger_{name}", "liger*", kernel, f"liger_references:{name}", tests)


def axolotl(kernel: str, tests: str, reference: str = "") -> Subject:
    name = reference if reference.isidentifier() else kernel.partition(":")[2]
    if ":" not in reference:
        reference = f"axolotl_references:{name}"
    return Subject(f"axolotl_{name}", "axolotl*", f"axolotl.{kernel}", reference, f"tests/{tests}")


def vllm(kernel: str, tests: str, reference: str = "") -> Subject:
    name = kernel.partition(":")[2]
    reference = reference or f"vllm_references:{name}"
    return Subject(f"vllm_{name}", "vllm*", f"vllm.{kernel}", reference, f"tests/kernels/{tests}")


def xformers(kernel: str, tests: str) -> Subject:
    name = kernel.partition(":")[2]
    kernel, reference = f"xformers.ops.{kernel}", f"xformers_references:{name}"
    return Subject(f"xformers_{name}", "xformers*", kernel, reference, f"tests/{tests}")


def colossal(name: str, tests: str) -> Subject:
    kernel, reference = f"colossalai.kernel.triton:{name}", f"colossal_references:{name}"
    tests = f"tests/test_infer/test_kernels/triton/test_{tests}.py"
    return Subject(f"colossal_{name}", "colossalai*", kernel, reference, tests)


def maxsim(kernel: str, tests: str, reference: str = "") -> Subject:
    """`reference` is the library's own, if it has one."""
    name, package = kernel.partition(":")[2], "late_interaction_kernels"
    reference = f"{package}.{reference}" if reference else f"maxsim_references:{name}"
    return Subject(f"lik_{name}", "late_inter*", f"{package}.{kernel}", reference, f"tests/{tests}")


def gym(kernel: str, tests: str) -> Subject:
    name = kernel.partition(":")[2]
    kernel, reference = f"attn_gym.{kernel}", f"gym_references:{name}"
    return Subject(f"gym_{name}", "attn_gym*", kernel, reference, f"test/{tests}")


def vortex(kernel: str, tests: str) -> Subject:
    name = kernel.partition(":")[2]
    kernel, reference = f"vortex.ops.{kernel}", f"vortex_references:{name}"
    return Subject(f"vortex_{name.lstrip('_')}", "vtx*", kernel, reference, f"test/{tests}")


def rwkv(kernel: str, tests: str) -> Subject:
    name = kernel.partition(":")[2]
    kernel, reference = f"rwkv_ops.{kernel}", f"rwkv_references:{name}"
    return Subject(
        f"rwkv_{name}", "rwkv_ops*", kernel, reference, f"tests/torch/test_torch_{tests}"
    )


LOSSES = ["kl_div", "tvd", "jsd", "cross_entropy"]
LOSSES += ["fused_linear_cross_entropy", "fused_linear_jsd", "fused_linear_kl_div"]
VORTEX_AT_FULL_WIDTH = ["hcl_fft_conv", "hcm_fft_conv", "hcs_depthwise_conv", "hcs_conv"]
# The next larger shape of these tests takes minutes on a CPU.
FEWER_SHAPES = {"conch_scaled_gemm": 2} | {f"liger_{name}": 1 for name in LOSSES}
FEWER_SHAPES |= {f"vortex_{name}": 1 for name in VORTEX_AT_FULL_WIDTH}
# Options of pytest. These `conftest.py` set up models and servers, which no kernel's test needs.
OPTIONS = {"axolotl*": ["--noconftest"], "vllm*": ["--noconftest"]}
OPTIONS["colossalai*"] = ["--noconftest"]
OPTIONS["xformers*"] = ["--import-mode=importlib", "-p", "xformers_test_utils"]
OPTIONS["rwkv_ops*"] = ["--import-mode=importlib"]  # or Keras takes its `tests/jax` for JAX
