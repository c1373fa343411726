// Three of vLLM's operators, on torch's stable ABI. vLLM's own binding needs all of its kernels.
#include "ops.h"

STABLE_TORCH_LIBRARY(vllm_sample, library) {
  library.def("add_rms_norm(Tensor! x, Tensor! residual, Tensor? weight, float eps) -> ()");
  library.def(
      "rope(Tensor positions, Tensor! q, Tensor!? k, int head, Tensor table, bool halves, "
      "int offset, bool inverse) -> ()");
  library.def("to_int8(Tensor! codes, Tensor x, Tensor! scales, Tensor!? zeros) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(vllm_sample, CUDA, library) {
  library.impl("add_rms_norm", TORCH_BOX(&fused_add_rms_norm));
  library.impl("rope", TORCH_BOX(&rotary_embedding));
  library.impl("to_int8", TORCH_BOX(&dynamic_scaled_int8_quant));
}
