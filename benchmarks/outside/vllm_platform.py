"""A platform plugin that lets vLLM's source run its Triton kernels with no compiled extension.

vLLM's own CUDA platform needs that extension and NVML. The `.dist-info` folder registers this one.
"""

import sys
import types

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


def register():
    return "vllm_platform.TritonOnly"


class TritonOnly(Platform):
    _enum = PlatformEnum.CUDA
    device_name = device_type = "cuda"
    dispatch_key = "CUDA"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*torch.cuda.get_device_capability(device_id))

    @classmethod
    def get_device_name(cls, device_id=0):
        return torch.cuda.get_device_name(device_id)

    @classmethod
    def num_compute_units(cls, device_id=0):
        return torch.cuda.get_device_properties(device_id).multi_processor_count

    @classmethod
    def manual_seed_all(cls, seed):
        torch.cuda.manual_seed_all(seed)

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def import_kernels(cls):
        sys.modules["vllm.vllm_flash_attn._vllm_fa2_C"] = types.ModuleType("_vllm_fa2_C")
        for kind in ("fp8", "block_fp8"):
            setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda _: False)
        torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = lambda at: (
            torch.cuda.get_device_properties(at).shared_memory_per_block_optin
        )
