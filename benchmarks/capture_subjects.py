"""The ops that `capture.py` records: RWKV-OPS's, and those of other libraries that have a fault."""

from typing import NamedTuple


class Subject(NamedTuple):
    name: str
    folder: str  # a pattern that matches the library's unpacked source
    kernel: str
    reference: str
    tests: str
    pytest_options: tuple[str, ...] = ()
    shapes: int = 3  # how many of each test's smallest shapes are run


def rwkv(kernel: str, tests: str) -> Subject:
    name = kernel.partition(":")[2]
    return Subject(
        f"rwkv_{name}",
        "rwkv_ops*",
        f"rwkv_ops.{kernel}",
        f"rwkv_references:{name}",
        f"tests/torch/test_torch_{tests}",
        pytest_options=("--import-mode=importlib",),  # Otherwise Keras takes `tests/jax` for JAX.
    )


def vllm(kernel: str, reference: str, tests: str) -> Subject:
    return Subject(
        f"vllm_{kernel.partition(':')[2]}",
        "vllm*",
        f"vllm.{kernel}",
        reference,
        f"tests/kernels/{tests}",
        pytest_options=("--noconftest",),  # It sets up models and servers, which no kernel needs.
    )


CHUNK_TEST = "gdn_chunk_triton.py::test_chunk_triton_fwd_vs_native"
SUBJECTS = [
    Subject(
        "conch_scaled_gemm",
        "conch*",
        "conch.ops.quantization.gemm:scaled_gemm",
        "conch.reference.quantization.scaled_gemm:scaled_gemm",
        "tests/scaled_gemm_test.py",
        shapes=2,  # The third takes minutes on a CPU.
    ),
    Subject(
        "conch_reshape_and_cache",
        "conch*",
        "conch.ops.vllm.reshape_and_cache:reshape_and_cache",
        "conch.reference.vllm.reshape_and_cache:reshape_and_cache",
        "tests/reshape_and_cache_test.py",
    ),
    Subject(
        "liger_group_norm",
        "liger*",
        "liger_kernel.ops.group_norm:LigerGroupNormFunction.apply",
        "liger_references:group_norm",
        "test/transformers/test_group_norm.py::test_liger_group_norm",
    ),
    Subject(
        "lik_maxsim_from_hidden",
        "late_inter*",
        "late_interaction_kernels.fused_head:maxsim_from_hidden",
        "late_interaction_kernels.reference:maxsim_from_hidden_reference",
        "tests/test_fused_head.py::test_fused_head_parity",
    ),
    vllm(
        "model_executor.layers.lightning_attn:linear_decode_forward_triton",
        "vllm_references:linear_decode_forward_triton",
        "attention/test_lightning_attn.py::test_linear_decode_forward_triton",
    ),
    vllm(
        "v1.attention.ops.triton_prefill_attention:context_attention_fwd",
        "vllm_references:context_attention_fwd",
        "attention/test_triton_prefill_attention.py::test_context_attention_non_contiguous_heads",
    ),
    vllm(
        "third_party.flash_linear_attention.ops.fused_gdn_prefill_post_conv:fused_post_conv_prep",
        "tests.kernels.fla.test_fused_gdn_post_conv:reference_post_conv",
        "fla/test_fused_gdn_post_conv.py::test_fused_post_conv_correctness",
    ),
    rwkv(
        "mhc_kernel.torch_triton_op.mhc_pre_op:mhc_pre_op_fused",
        "mhc_pre_op.py::test_mhc_pre_op_backward",
    ),
    rwkv(
        "mhc_kernel.torch_triton_op.mhc_post_op:mhc_post_op",
        "mhc_post_op.py::test_mhc_post_op_backward",
    ),
    rwkv(
        "gdn_recurrent.torch_triton_kernel:gated_delta_net_recurrent",
        "gdn_recurrent_triton.py::test_gdn_triton_recurrent_backward",
    ),
    rwkv(
        "gdn_recurrent.torch_triton_kernel:gated_delta_net_recurrent_inference",
        "gdn_recurrent_triton.py::test_gdn_triton_inference_matches_native",
    ),
    rwkv(
        "gdn_recurrent.torch_triton_kernel:gated_delta_net_recurrent_single_step",
        "gdn_recurrent_triton.py::test_gdn_triton_single_step_matches_native",
    ),
    rwkv(
        "rwkv7_kernel.torch_triton_kernel:generalized_delta_rule",
        "rwkv7_triton.py::test_rwkv7_triton_forward_state",
    ),
    rwkv(
        "rwkv7_sane_kernel.torch_triton_kernel:generalized_delta_rule_sane",
        "rwkv7_sane_triton.py::test_rwkv7_sane_triton_forward_state",
    ),
    rwkv("gdn_chunk.torch_triton_kernel:gated_delta_net_chunk", CHUNK_TEST),
    rwkv("gdn_chunk.triton:gdn_chunk_l2norm_fwd", CHUNK_TEST),
    rwkv("gdn_chunk.triton:chunk_local_cumsum", CHUNK_TEST),
    rwkv("gdn_chunk.triton:gdn_chunk_fwd_intra", CHUNK_TEST),
    rwkv("gdn_chunk.triton:gdn_chunk_recompute_w_u", CHUNK_TEST),
]
