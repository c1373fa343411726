// Operators over the launchers of DeepSpeed's inference kernels. DeepSpeed's own binding needs
// every kernel of the folder, and cuBLAS.
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "inference_cuda_layers.h"

namespace {

// Calls `launch` with a value of the CUDA type that the tensor holds.
template <typename Launch>
void with_type_of(const at::Tensor& tensor, Launch launch) {
  if (tensor.scalar_type() == at::kFloat) {
    launch(float{});
  } else if (tensor.scalar_type() == at::kHalf) {
    launch(__half{});
  } else {
    launch(__nv_bfloat16{});
  }
}

template <typename T>
T* data(const at::Tensor& tensor, T) {
  return static_cast<T*>(tensor.data_ptr());
}

cudaStream_t stream() {
  return c10::cuda::getCurrentCUDAStream();
}

void bias_gelu(at::Tensor x, at::Tensor bias) {
  with_type_of(x, [&](auto type) {
    launch_bias_gelu(data(x, type), data(bias, type), x.size(1), x.size(0), stream());
  });
}

at::Tensor layer_norm(at::Tensor x, at::Tensor weight, at::Tensor bias, double eps) {
  at::Tensor result = x.new_empty(x.sizes());
  with_type_of(x, [&](auto type) {
    launch_fused_ln(data(result, type), data(x, type), data(weight, type), data(bias, type), eps,
                    x.size(0), x.size(1), stream());
  });
  return result;
}

at::Tensor rms_norm(at::Tensor x, at::Tensor weight, double eps) {
  at::Tensor result = x.new_empty(x.sizes());
  with_type_of(x, [&](auto type) {
    launch_rms_norm<decltype(type)>(data(result, type), nullptr, data(x, type), nullptr,
                                    data(weight, type), eps, x.size(0), x.size(1), stream());
  });
  return result;
}

void softmax(at::Tensor scores, double scale, bool causal) {
  with_type_of(scores, [&](auto type) {
    launch_attn_softmax_v2<decltype(type)>(data(scores, type), nullptr, nullptr, scale, causal,
                                           false, false, 1, scores.size(0), scores.size(1),
                                           scores.size(2), scores.size(3), 0, 1, 1, stream());
  });
}

}  // namespace

TORCH_LIBRARY(deepspeed_inference, library) {
  library.def("bias_gelu(Tensor(a!) x, Tensor bias) -> ()");
  library.def("layer_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor");
  library.def("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor");
  library.def("softmax(Tensor(a!) scores, float scale, bool causal) -> ()");
}

TORCH_LIBRARY_IMPL(deepspeed_inference, CUDA, library) {
  library.impl("bias_gelu", bias_gelu);
  library.impl("layer_norm", layer_norm);
  library.impl("rms_norm", rms_norm);
  library.impl("softmax", softmax);
}
