r"""Ten quantisers and dequantisers, chosen to try the judge on kernels that it was not tuned on.

Install the libraries into a folder of their own, with no dependencies, which would bring another
torch. This folder goes on the path too, so that vLLM finds `vllm_platform`.

    pip install --no-deps --target LIBS \
        torchao==0.18.0 bitsandbytes==0.51.0 gemlite==0.6.0.post2 vllm==0.36.0 \
        transformers==5.27.1 tokenizers==0.23.3 huggingface_hub==2.8.0 httpx2 httpcore2 anyio \
        truststore h11 blake3 cachetools cbor2 cloudpickle einops psutil pybase64 pyzmq regex tqdm
    PYTHONPATH=LIBS:benchmarks/outside kernelgauge check benchmarks/outside/quantisers.py
"""

import quantiser_references as plain
import torch

import kernelgauge as kg

# Torchao defines its MXFP8 kernels only if it is imported on a Blackwell card.
with kg.emulate("b200"):
    from torchao.prototype.mx_formats.kernels import triton_to_mxfp8_dim0

from bitsandbytes import functional as bnb_tables
from bitsandbytes.backends.triton import ops as bnb
from gemlite import quant_utils as gemlite
from torchao.kernel.blockwise_quantization import fp8_blockwise_weight_quant
from torchao.prototype.blockwise_fp8_training.kernels import triton_fp8_blockwise_act_quant_lhs
from vllm.model_executor.layers.quantization.utils import fp8_utils, nvfp4_emulation_utils

ROWS = kg.size(1, 40)
HALVES = ["float16", "bfloat16"]
NF4 = bnb_tables.get_4bit_type("nf4", device="cpu")
DYNAMIC = bnb_tables.create_dynamic_map()


def matrix(make, rows, cols, **options):
    return {"x": make.tensor(rows, cols, contiguous=True), **options}


def multiples(step, most=512):
    return kg.size(step, most, multiple_of=step)


kg.op(
    name="torchao_fp8_blockwise_weight_quant",
    kernel=lambda x, block: fp8_blockwise_weight_quant(x, block),
    reference=plain.fp8_tiles,
    params={"rows": multiples(128, 256), "cols": multiples(128, 384), "block": [128, 64]},
)(matrix)

kg.op(
    name="torchao_fp8_blockwise_act_quant",
    kernel=lambda x: triton_fp8_blockwise_act_quant_lhs(x),
    reference=plain.fp8_groups,
    params={"rows": ROWS, "cols": multiples(128)},
    dtypes=["float32", "bfloat16"],
)(matrix)

# Its default mode, "rceil", needs a PTX conversion to ue8m0x2 that is not emulated.
kg.op(
    name="torchao_mxfp8",
    kernel=lambda x: triton_to_mxfp8_dim0(x, 32, "floor"),
    reference=plain.mxfp8,
    params={"rows": ROWS, "cols": multiples(32)},
    dtypes=["bfloat16"],
    gpus=["b200"],
)(matrix)


@kg.op(
    kernel=lambda x, table, block: bnb.quantize_blockwise(x, table, block),
    reference=plain.table_codes,
    params={"rows": kg.size(1, 12), "cols": kg.size(1, 300), "block": [256, 64]},
)
def bnb_quantize_blockwise(make, rows, cols, block):
    return matrix(make, rows, cols, table=DYNAMIC.to(make.device), block=block)


@kg.op(
    kernel=lambda x, table, block: bnb.quantize_4bit(x, block, "nf4", torch.uint8),
    reference=plain.nf4,
    params={"rows": ROWS, "cols": multiples(2, 300), "block": [64, 128]},
)
def bnb_quantize_nf4(make, rows, cols, block):
    return matrix(make, rows, cols, table=NF4.to(make.device), block=block)


@kg.op(
    kernel=lambda pairs, amax, table, block, shape, dtype: bnb.dequantize_4bit(
        pairs, amax, block, "nf4", shape, dtype
    ),
    reference=plain.from_nf4,
    params={"rows": ROWS, "cols": multiples(2, 300), "block": [64, 128]},
)
def bnb_dequantize_nf4(make, rows, cols, block):
    return {
        "pairs": make.integers(rows * cols // 2, 1, low=0, high=256, dtype=torch.uint8),
        "amax": make.tensor(-(rows * cols // -block), low=0, dtype=torch.float32, contiguous=True),
        "table": NF4.to(make.device),
        "block": block,
        "shape": (rows, cols),
        "dtype": make.dtype,
    }


kg.op(
    name="gemlite_int8_per_token",
    kernel=lambda x: gemlite.scale_activations_per_token(x, torch.int8),
    reference=plain.int8_rows,
    params={"rows": ROWS, "cols": kg.size(1, 600)},
)(matrix)

kg.op(
    name="gemlite_mxfp4",
    kernel=lambda x: gemlite.scale_activations_mxfp4(x),
    reference=plain.mxfp4,
    params={"rows": ROWS, "cols": multiples(32)},
    dtypes=HALVES,
    # The kernel pads its scales to a multiple of 32 rows.
    select=lambda result, inputs: (result[0], result[1][: len(inputs["x"])]),
)(matrix)

kg.op(
    name="vllm_silu_mul_fp8",
    kernel=lambda x, power_of_two: fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(
        x, use_ue8m0=power_of_two
    ),
    reference=plain.silu_mul_fp8,
    params={"rows": multiples(128, 256), "cols": multiples(256), "power_of_two": [False, True]},
    dtypes=HALVES,
)(matrix)


@kg.op(
    kernel=lambda pairs, scales, global_scale, dtype: nvfp4_emulation_utils.dequantize_to_dtype(
        pairs, scales, global_scale, dtype, swizzle=False
    ),
    reference=plain.from_nvfp4,
    params={"rows": ROWS, "cols": multiples(16)},
)
def vllm_dequantize_nvfp4(make, rows, cols):
    return {
        "pairs": make.integers(rows, cols // 2, low=0, high=256, dtype=torch.uint8),
        "scales": make.tensor(rows, cols // 16, low=0, dtype=plain.E4M3, contiguous=True),
        "global_scale": make.tensor(low=1e-5, high=1, dtype=torch.float32, contiguous=True),
        "dtype": make.dtype,
    }
