"""The ops that `capture.py` records, with their tests, in the groups in which they were added."""

from capture_libraries import (
    Subject,
    axolotl,
    cce,
    colossal,
    conch,
    gym,
    liger,
    maxsim,
    rwkv,
    vllm,
    vortex,
    xformers,
)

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
LIBS, LAYERS = "integrations.kernels.libs", "model_executor.layers"
DSV4_TESTS = "integrations/kernels/dsv4/test_dsv4_attention_ops.py"
FOURTH = [
    axolotl("kernels.swiglu:swiglu_forward", "e2e/kernels/test_swiglu.py"),
    axolotl("kernels.swiglu:swiglu_backward", "e2e/kernels/test_swiglu.py"),
    axolotl(
        "core.trainers.ebft.kernels:fused_log_softmax_gather",
        "test_ebft_kernels.py::TestFusedLogSoftmaxGather",
    ),
    axolotl(
        "core.trainers.ebft.kernels:fused_cosine_similarity",
        "test_ebft_kernels.py::TestFusedCosineSimilarity",
    ),
    axolotl(
        "kernels.rms_norm_gated:FusedRMSNormGatedFunction.apply",
        "kernels/test_rms_norm_gated.py",
        "rms_norm_gated",
    ),
    axolotl("kernels.gemma4_fused_rope:fused_rms_norm_rope", "kernels/test_gemma4_fused_rope.py"),
    axolotl(
        "kernels.glm4_moe_lite:fused_mla_prepare",
        "kernels/test_glm4_moe_lite.py::test_forward_backward",
        "tests.kernels.test_glm4_moe_lite:_reference",
    ),
    axolotl(
        f"{LIBS}.dsv4.attention:sliding_attn", f"{DSV4_TESTS}::test_sliding_attn_matches_eager"
    ),
    axolotl(
        f"{LIBS}.glm_dsa.attention_topk:sparse_attn",
        "integrations/kernels/glm_dsa/test_sparse_topk_attn.py",
        "tests.integrations.kernels.glm_dsa.test_sparse_topk_attn:_ref_sparse_attn",
    ),
    vllm(
        f"{LAYERS}.fused_moe.moe_fused_mul_sum:moe_fused_mul_sum",
        "moe/test_moe_fused_mul_sum.py::test_weighted_sum_matches_reference",
    ),
    vllm(
        f"{LAYERS}.fused_moe.utils:count_expert_num_tokens",
        "moe/test_count_expert_num_tokens.py::test_compute_expert_num_tokens",
    ),
    vllm(
        f"{LAYERS}.lightning_attn:linear_decode_forward_triton",
        "attention/test_lightning_attn.py::test_linear_decode_forward_triton",
    ),
    vllm(
        "v1.attention.ops.triton_merge_attn_states:merge_attn_states",
        "attention/test_merge_attn_states.py",
    ),
    vllm(
        "v1.attention.ops.triton_prefill_attention:context_attention_fwd",
        "attention/test_triton_prefill_attention.py::test_context_attention_non_contiguous_heads",
    ),
    vllm(
        "models.common.ops.fused_qk_rmsnorm:fused_q_kv_rmsnorm",
        "core/test_fused_q_kv_rmsnorm.py::test_fused_q_kv_rmsnorm_correctness",
    ),
    vllm(
        f"{LAYERS}.quantization.awq_triton:awq_dequantize_triton",
        "quantization/test_awq_triton.py::test_dequantize",
    ),
    vllm(
        f"{LAYERS}.quantization.compressed_tensors.triton_scaled_mm:triton_scaled_mm",
        "quantization/test_triton_scaled_mm.py::test_scaled_mm",
        "tests.kernels.quantization.test_triton_scaled_mm:torch_scaled_mm",
    ),
    vllm(
        f"{LAYERS}.mamba.ops.causal_conv1d:causal_conv1d_update",
        "mamba/test_causal_conv1d.py::test_causal_conv1d_update",
    ),
    vllm(
        "third_party.flash_linear_attention.ops.layernorm_guard:layer_norm_fwd",
        "fla/test_fla_layernorm_guard.py::test_layer_norm_fwd_with_gate",
    ),
    vllm(
        f"{LAYERS}.quantization.utils.int8_utils:per_token_quant_int8",
        "quantization/test_int8_kernel.py::test_per_token_quant_int8",
    ),
]
FIFTH = [
    axolotl("kernels.geglu:geglu_forward", "e2e/kernels/test_geglu.py"),
    axolotl("kernels.geglu:geglu_backward", "e2e/kernels/test_geglu.py"),
    axolotl(
        "core.trainers.ebft.kernels:fused_reinforce_loss",
        "test_ebft_kernels.py::TestFusedReinforceLoss",
    ),
    axolotl(
        "core.trainers.ebft.kernels:fused_diversity_penalty",
        "test_ebft_kernels.py::TestFusedDiversityPenalty",
    ),
    axolotl(
        "kernels.gemma4_fused_rope:fused_rms_norm_noscale",
        "kernels/test_gemma4_fused_rope.py::TestFusedRMSNormNoScale",
    ),
    axolotl(f"{LIBS}.dsv4.attention_csa:csa_attn", f"{DSV4_TESTS}::test_csa_attn_matches_eager"),
    axolotl(
        f"{LIBS}.dsv4.attention_gather:csa_attn_topk",
        f"{DSV4_TESTS}::test_csa_attn_topk_matches_eager",
    ),
    axolotl(
        f"{LIBS}.glm_dsa.attention_mla_absorb:mla_absorb_attn",
        "integrations/kernels/glm_dsa/test_mla_absorb_gather.py::test_gather_leading_masked_block_is_finite_and_matches_dense",
    ),
    vllm(
        "kernels.triton.fused_sigmoid_gate_mul:fused_sigmoid_gate_mul",
        "core/test_fused_sigmoid_gate_mul.py::test_fused_sigmoid_gate_mul_correctness",
    ),
    vllm(
        "kernels.triton.fused_pre_fc_norms:fused_pre_fc_norms",
        "core/test_fused_pre_fc_norms.py::test_fused_pre_fc_norms_correctness",
    ),
    vllm(
        "v1.attention.ops.common:pack_seq_triton",
        "attention/test_pack_unpack_triton.py::test_pack_seq_basic_fp8",
    ),
    vllm(
        "v1.attention.ops.common:unpack_seq_triton",
        "attention/test_pack_unpack_triton.py::test_pack_unpack_roundtrip_fp8",
    ),
    vllm(
        f"{LAYERS}.mamba.ops.gather_initial_states:gather_initial_states",
        "mamba/test_gather_scatter_states.py::test_gather_correctness",
    ),
    vllm(
        f"{LAYERS}.mamba.ops.scatter_states:scatter_states",
        "mamba/test_gather_scatter_states.py::test_scatter_correctness",
    ),
    vllm(
        f"{LAYERS}.quantization.awq_triton:awq_gemm_triton",
        "quantization/test_awq_triton.py::test_gemm",
    ),
    vllm(
        f"{LAYERS}.quantization.compressed_tensors.compressed_tensors_embedding:_dequant_gather_triton",
        "quantization/test_quantized_embedding.py",
        "tests.kernels.quantization.test_quantized_embedding:_dequant_gather_torch",
    ),
    vllm(
        f"{LAYERS}.mamba.ops.mamba_ssm:selective_state_update",
        "mamba/test_mamba_ssm.py::test_selective_state_update",
    ),
    vllm(
        "third_party.flash_linear_attention.ops.fused_gdn_prefill_post_conv:fused_post_conv_prep",
        "fla/test_fused_gdn_post_conv.py::test_fused_post_conv_correctness",
        "tests.kernels.fla.test_fused_gdn_post_conv:reference_post_conv",
    ),
    vllm(
        "kernels.triton.qkv_padded_fp8_quant:quantize_fp8_pad_head_dim_triton",
        "core/test_vit_fp8_quant.py::test_quantize_contiguous",
    ),
    vllm(
        "v1.attention.ops.triton_decode_attention:decode_attention_fwd",
        "attention/test_triton_decode_attention.py::test_decode_attention",
    ),
]
SIXTH = [
    xformers("rmsnorm:rms_norm", "test_rmsnorm.py::test_forward"),
    xformers("rmsnorm:rms_norm_add", "test_rmsnorm.py::test_increment"),
    xformers("indexing:scaled_index_add", "test_indexing.py::test_scaled_index_add"),
    xformers("indexing:index_select_cat", "test_indexing.py::test_index_select_cat"),
    xformers(
        "fmha:merge_attentions", "test_fmha_merge_attentions.py::test_merge_attentions_against_ref"
    ),
    xformers("tiled_matmul:tiled_matmul", "test_tiled_matmul.py"),
    vllm(
        "model_executor.kernels.mhc.triton:hc_collapse_triton",
        "mhc/test_mhc_kernels.py::test_hc_collapse_preserves_weighted_residual_sum",
    ),
    vllm(
        "models.deepseek_v41.nvidia.ops.mhc:hc_expand",
        "mhc/test_mhc_kernels.py::test_hc_expand_preserves_bits_in_eager_and_graph",
    ),
    vllm(
        f"{LAYERS}.mamba.ops.causal_conv1d:causal_conv1d_fn",
        "mamba/test_causal_conv1d.py::test_causal_conv1d_varlen",
    ),
    vllm(
        "kernels.triton.fused_pre_fc_norms:fused_pre_fc_norms_split",
        "core/test_fused_pre_fc_norms.py::test_fused_pre_fc_norms_split_correctness",
    ),
    vllm(
        "models.hy_v4_flash.common.engram_ops:lookup_norm",
        "test_hy_v4_flash_kernels.py::test_engram_fused_update",
    ),
    vllm(
        "models.hy_v4_flash.common.engram_ops:gated_update",
        "test_hy_v4_flash_kernels.py::test_engram_fused_update",
    ),
    vllm(
        f"{LAYERS}.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm",
        "quantization/test_block_fp8.py::test_w8a8_block_fp8_matmul",
    ),
    vllm(
        f"{LAYERS}.fused_moe.router.dsv4_topk:dsv4_topk",
        "moe/test_topk_softplus_sqrt.py::test_dsv4_fast_topk",
    ),
    vllm(
        "models.muse_spark.common.ops.fused_routing:fused_muse_spark_routing",
        "moe/test_muse_spark_router.py::test_fused_routing_matches_reference",
    ),
    vllm(
        f"{LAYERS}.fused_moe.utils:masked_amax_scale",
        "moe/test_moe.py::test_masked_amax_scale_ignores_unrouted_rows",
    ),
    vllm(
        f"{LAYERS}.fused_moe.prepare_finalize.deepep_v2:_globalize_recv_topk_idx",
        "moe/test_fused_globalize_align_block_size.py::test_fused_matches_reference",
    ),
    vllm(
        f"{LAYERS}.fused_moe.post_expert_norm:fused_post_expert_finalize",
        "moe/test_muse_spark_moe_finalize.py::test_triton_finalize_masks_remote_experts",
    ),
    vllm(
        "third_party.flash_linear_attention.ops.fused_gdn_prefill_post_conv:fused_post_conv_gating",
        "fla/test_fused_gdn_post_conv.py::test_fused_post_conv_gating_matches_prep_bitwise",
    ),
    vllm(
        "v1.attention.ops.triton_unified_attention:unified_attention",
        "attention/test_triton_unified_attention.py::test_triton_unified_attn",
    ),
]
MOE, MOE_TESTS = f"{LIBS}.scattermoe_lora.kernels", "e2e/kernels/test_scattermoe_lora_kernels.py"
SEVENTH = [
    axolotl(
        "kernels.relu2:apply_relu2",
        "monkeypatch/test_lora_kernels_nemotron_h.py::test_relu2_variable_lengths_share_compiled_kernels",
    ),
    axolotl(
        "kernels.dora:triton_dora_scale",
        "e2e/kernels/test_lora_features.py::TestTritonDoRA::test_triton_dora_scale_small",
    ),
    axolotl(
        "monkeypatch.attention.flash_attn_d512:flash_d512",
        "kernels/test_op_registry.py::TestDispatchVisibility::test_flash_d512_visible_to_dispatch_mode",
    ),
    axolotl(f"{MOE}.ops:group", f"{MOE_TESTS}::TestLoRAGradients"),
    axolotl(f"{MOE}.ops:scatter2scatter", f"{MOE_TESTS}::TestBaseEquivalence"),
    axolotl(f"{MOE}.lora_ops:scatter2scatter_lora", f"{MOE_TESTS}::TestForwardPass"),
    axolotl(f"{MOE}.lora_ops:group_bwd_lora", f"{MOE_TESTS}::TestLoRAGradients"),
    vllm(f"{LAYERS}.fused_embed_norm:fused_embed_norm", "core/test_fused_embed_norm.py"),
    vllm(f"{LAYERS}.fused_embed_norm:fused_embed_eh_norm", "core/test_fused_embed_norm.py"),
    vllm(
        "models.deepseek_v32.common.kernels:fused_eh_norm",
        "test_fused_deepseek_v32_norm_rope.py::test_fused_eh_norm",
    ),
    vllm(
        f"{LAYERS}.fused_moe.utils:remap_topk_to_local",
        "moe/test_cutlass_moe.py::test_remap_topk_ids_to_local",
    ),
    vllm(
        "model_executor.models.gemma4:gemma4_fused_routing_kernel_triton",
        "moe/test_gemma4router.py::test_gemma4_routing_kernel_triton",
    ),
    vllm(
        f"{LAYERS}.quantization.utils.nvfp4_emulation_utils:_triton_nvfp4_quant_dequant",
        "quantization/test_nvfp4_emulation.py::test_triton_nvfp4_quant_dequant",
    ),
]
EIGHTH = [
    maxsim(
        "autograd:maxsim",
        "test_forward.py::test_forward_parity_with_masks",
        "reference:maxsim_reference",
    ),
    maxsim("autograd:maxsim_pairs", "test_kd_pairs_fast.py::test_pairs_forward_matches_einsum"),
    maxsim("fp8:maxsim_inference_fp8", "test_fp8.py::test_maxsim_fp8_parity"),
    maxsim(
        "varlen:maxsim_varlen",
        "test_varlen.py::test_varlen_parity",
        "reference:maxsim_reference_varlen",
    ),
    maxsim(
        "score_pairs:score_pairs_packed",
        "test_scatter.py::test_scatter_matches_reference",
        "reference:maxsim_reference_scatter",
    ),
    maxsim(
        "plaid:plaid_approx_score",
        "test_plaid.py::test_plaid_approx_score_parity",
        "reference:plaid_approx_score_reference",
    ),
    maxsim(
        "plaid:maxsim_residual",
        "test_plaid.py::test_residual_normalize_matches_reference",
        "reference:maxsim_residual_reference",
    ),
    maxsim(
        "fused_head:maxsim_from_hidden",
        "test_fused_head.py::test_fused_head_parity",
        "reference:maxsim_from_hidden_reference",
    ),
    maxsim(
        "padded:maxsim_padded",
        "test_padded.py::test_maxsim_padded_matches_reference_cuda",
        "reference:maxsim_padded_reference",
    ),
    maxsim(
        "backward.unified:maxsim_backward_unified",
        "test_backward_unified.py::test_unified_kernel_matches_reference",
        "backward.unified:maxsim_backward_unified_reference",
    ),
    gym(
        "linear.kda.fwd.triton.l2norm_fwd:l2norm",
        "test_kda_kernels.py::test_l2norm_autograd_wrapper",
    ),
    gym(
        "linear._delta_rule.gate:gate_transform",
        "test_gate_transform.py::test_fused_softplus_matches_reference",
    ),
    gym(
        "linear.kda.api:recurrent_kda", "test_kda_recurrent.py::test_recurrent_matches_naive_dense"
    ),
    gym(
        "linear.gdn.api:recurrent_gdn",
        "linear/test_gdn_fused.py::test_fused_recurrent_matches_packed_reference",
    ),
    gym(
        "linear.kda.api:recurrent_kda_decode",
        "test_kda_recurrent_decode.py::test_recurrent_decode_matches_reference",
    ),
    gym(
        "linear.gdn.api:recurrent_gdn_decode",
        "linear/test_gdn_decode.py::test_decode_matches_reference",
    ),
    gym(
        "linear.kda.fwd.triton.chunk_gla_fwd_o:chunk_gla_fwd_o_gk",
        "test_kda_kernels.py::test_chunk_gla_fwd_o_gk_tma",
    ),
    gym(
        "linear.kda.masking:mask_inactive_tokens",
        "test_kda_masking.py::test_reusable_active_token_mask_sanitizes_values_and_derivatives",
    ),
    gym(
        "linear.kda.bwd.triton.chunk_kda_bwd_daqk:chunk_kda_bwd_daqk",
        "test_kda_kernels.py::test_chunk_kda_bwd_daqk",
    ),
    gym(
        "sparse.selected_attention.api:selected_attention",
        "test_selected_attention_triton.py::test_triton_forward_half_precision",
    ),
]
CHUNK_TEST = "gdn_chunk_triton.py::test_chunk_triton_fwd_vs_native"
NINTH = [
    vortex(
        "hcl_interface:_hcl_compute_filter",
        "test_hcl_kernel.py::test_hcl_compute_filter_masks_ragged_tile",
    ),
    vortex(
        "hcl_interface:_hcl_bias_residual_gate",
        "test_hcl_kernel.py::test_hcl_bias_residual_gate_masks_ragged_tile",
    ),
    vortex("hcl_interface:hcl_fft_conv", "test_hcl_adapter.py"),
    vortex(
        "hcm_interface:_hcm_complex_mul",
        "test_hcm_kernel.py::test_hcm_complex_mul_masks_ragged_tail",
    ),
    vortex(
        "hcm_interface:_hcm_bias_residual",
        "test_hcm_kernel.py::test_hcm_bias_residual_masks_ragged_tile",
    ),
    vortex(
        "hcm_interface:hcm_fft_conv", "test_hcm_adapter.py::test_hcm_fft_conv_matches_fftconv_func"
    ),
    vortex("hcs_interface:hcs_depthwise_conv", "test_hcs_kernel.py"),
    vortex("hcs_interface:hcs_conv", "test_hcs_adapter.py"),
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
PAGED = [
    colossal("copy_k_to_blocked_cache", "kvcache_copy"),
    colossal("copy_kv_to_blocked_cache", "kvcache_copy"),
    colossal("decoding_fused_rotary_embedding", "rotary_embdding_unpad"),
    colossal("context_attention_unpadded", "context_attn_unpad"),
    colossal("flash_decoding_attention", "decoding_attn"),
    colossal("get_xine_cache", "xine_copy"),
    colossal("rms_layernorm", "rmsnorm_triton"),
]
GROUPS = {
    "first": FIRST,
    "second": SECOND,
    "third": THIRD,
    "fourth": FOURTH,
    "fifth": FIFTH,
    "sixth": SIXTH,
    "seventh": SEVENTH,
    "eighth": EIGHTH,
    "ninth": NINTH,
    "paged": PAGED,
}
