// Operators that only CUDA has, or that take on a card what their CPU kernels refuse.
#pragma once

#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

namespace card {

// These go through the `out` overloads, which have the card's ordinary kernel.
template <auto softmax_out>
at::Tensor softmax(const at::Tensor& input, int64_t dim, bool half_to_float) {
  auto source = half_to_float ? input.to(c10::kFloat) : input;
  auto result = source.new_empty(source.sizes());
  return softmax_out(result, source, dim, false);
}

template <auto backward_out>
at::Tensor softmax_backward(const at::Tensor& upstream, const at::Tensor& output, int64_t dim,
                            c10::ScalarType input_dtype) {
  auto result = upstream.new_empty(upstream.sizes());
  return backward_out(result, upstream, output, dim, upstream.scalar_type()).to(input_dtype);
}

inline at::Tensor mm_to_dtype(const at::Tensor& left, const at::Tensor& right,
                              c10::ScalarType dtype) {
  return left.to(dtype).mm(right.to(dtype));
}

inline at::Tensor bmm_to_dtype(const at::Tensor& left, const at::Tensor& right,
                               c10::ScalarType dtype) {
  return left.to(dtype).bmm(right.to(dtype));
}

inline at::Tensor addmm_to_dtype(const at::Tensor& bias, const at::Tensor& left,
                                 const at::Tensor& right, c10::ScalarType dtype,
                                 const at::Scalar& beta, const at::Scalar& alpha) {
  return bias.to(dtype).addmm(left.to(dtype), right.to(dtype), beta, alpha);
}

// Autograd's tensor of zeros with no memory becomes an ordinary one.
inline at::Tensor zero_tensor(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                              std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                              std::optional<bool> pin_memory) {
  return at::zeros(sizes, dtype, layout, device, pin_memory);
}

// Memory is reused in program order here, so no block needs to be held back for a stream.
inline void record_stream(at::Tensor&, c10::Stream) {}

inline void register_cuda_variants() {
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl("_softmax", &softmax<at::_softmax_out>);
  library->impl("_log_softmax", &softmax<at::_log_softmax_out>);
  library->impl("_softmax_backward_data", &softmax_backward<at::_softmax_backward_data_out>);
  library->impl("_log_softmax_backward_data",
                &softmax_backward<at::_log_softmax_backward_data_out>);
  library->impl("mm.dtype", &mm_to_dtype);
  library->impl("bmm.dtype", &bmm_to_dtype);
  library->impl("addmm.dtype", &addmm_to_dtype);
  library->impl("_efficientzerotensor", &zero_tensor);
  library->impl("record_stream", &record_stream);
}

}  // namespace card
