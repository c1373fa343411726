"""The ops that `capture.py` records, with their tests, in the groups in which they were added."""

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


FIRST = [
    conch("silu_and_mul", "activation.silu_and_mul", "silu_and_mul"),
    conch("rms_norm", "normalization.rms_norm", "rms_norm"),
    conch("fused_add_rms_norm", "normalization.rms_norm", "rms_norm"),
    conch("gemma_rms_norm", "normalization.gemma_rms_norm", "gemma_rms_norm"),
    conch("scaled_int8_quant", "quantization.int8", "int8_quant_kernels"),
    conch("scaled_gemm", "quantization.gemm", "scaled_gemm", "quantization.scaled_gemm"),
    conch("rotary_embedding", "embedding.rotary_embedding", "rotary_embedding"),
    conch("reshape_and_cache", "vllm.reshape_and_cache", "reshape_and_cache"),
    conch("copy_blocks", "vllm.copy_blocks", "copy_blocks"),
    conch("nms", "vision.nms", "nms"),
    liger("dyt", "DyT", "liger_dyt_functional"),
    liger("softmax", "Softmax", "liger_softmax"),
    liger("sparsemax", "Sparsemax", "liger_sparsemax_functional_correctness"),
    liger("relu_squared", "ReLUSquared", "liger_relu_squared_functional"),
    liger("poly_norm", "PolyNorm", "correctness_functional"),
    liger("layer_norm", "LayerNorm", "liger_layer_norm_functional"),
    liger("group_norm", "GroupNorm", "liger_group_norm"),
    liger("geglu", "GELUMul", "correctness_functional"),
    liger("rms_norm", "RMSNorm", "correctness_functional"),
    liger("swiglu", "SiLUMul", "correctness_functional"),
]
SECOND = [
    conch("scaled_fp8_quant", "quantization.fp8", "fp8_quant_kernels"),
    conch("gelu_tanh_and_mul", "activation.gelu_tanh_and_mul", "gelu_tanh_and_mul"),
    liger("fused_add_rms_norm", "FusedAddRMSNorm", "correctness_functional"),
    liger("modulated_rms_norm", "ModulatedRMSNorm", "correctness_functional"),
    liger("kl_div", "KLDivLoss", "correctness_not_last"),
    liger("tvd", "TVDLoss", "correctness_not_last"),
    liger("jsd", "JSD", "correctness_not_last"),
    liger("cross_entropy", "CrossEntropy", "correctness"),
    liger("fused_linear_cross_entropy", "FusedLinearCrossEntropy", "amp"),
    liger("fused_linear_jsd", "FusedLinearJSD", "correctness"),
    liger("fused_linear_kl_div", "FusedLinearKLDiv", "correctness"),
    liger("rope", "Rope", "functional_correctness"),
    liger("llama4_rope", "Llama4Rope", "functional_correctness"),
    liger("attn_res", "AttnRes", "correctness_backward"),
    liger("multi_token_attention", "MultiTokenAttention", "multi_token_attention_functional"),
    liger(
        "fused_neighborhood_attention",
        "FusedNeighborhoodAttention",
        "liger_fused_neighborhood_attention_functional_correctness",
    ),
    liger("mhc_pre", "MHCPre", "mhc_pre_and_post_res_match_reference", "mhc"),
    liger("mhc_post_res", "MHCPostRes", "mhc_pre_and_post_res_match_reference", "mhc"),
]
THIRD = [
    cce("indexed_dot:indexed_neg_dot_forward_kernel", "test_cce_indexed_dot.py"),
    cce("cce_lse_forward:cce_lse_forward_kernel", "test_cce_lse.py"),
    cce("cce:cce_linear_cross_entropy", "test_cce_loss_forward.py"),
    Subject(
        "liger_strided_rope",
        "liger*",
        "liger_kernel.ops.rope:LigerStridedRopeFunction.apply",
        "liger_references:strided_rope",
        "test/transformers/test_rope_strided.py::test_qkv_views_out_of_place",
    ),
]
GROUPS = {"first": FIRST, "second": SECOND, "third": THIRD}

LOSSES = ["kl_div", "tvd", "jsd", "cross_entropy"]
LOSSES += ["fused_linear_cross_entropy", "fused_linear_jsd", "fused_linear_kl_div"]
# The next larger shape of these tests takes minutes on a CPU.
FEWER_SHAPES = {"conch_scaled_gemm": 2} | {f"liger_{name}": 1 for name in LOSSES}
