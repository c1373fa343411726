// CUTLASS's GEMM for the tensor cores of sm80, with a pipeline of three stages: x @ weight.T.
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <cutlass/gemm/device/gemm.h>
#include <torch/library.h>

namespace {

using Half = cutlass::half_t;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Gemm =
    cutlass::gemm::device::Gemm<Half, RowMajor, Half, ColumnMajor, Half, RowMajor, float,
                                cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
                                GemmShape<64, 64, 32>, GemmShape<32, 32, 32>, GemmShape<16, 8, 16>>;

cutlass::TensorRef<Half, RowMajor> rows_of(const at::Tensor& matrix) {
  return {static_cast<Half*>(matrix.data_ptr()), matrix.size(1)};
}

at::Tensor linear(at::Tensor x, at::Tensor weight) {
  at::Tensor result = x.new_empty({x.size(0), weight.size(0)});
  cutlass::gemm::GemmCoord sizes(x.size(0), weight.size(0), x.size(1));
  cutlass::TensorRef<Half, ColumnMajor> columns(rows_of(weight).data(), weight.size(1));
  Gemm::Arguments arguments(sizes, rows_of(x), columns, rows_of(result), rows_of(result));
  cutlass::Status status = Gemm::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) {
    status = Gemm()(arguments, nullptr, c10::cuda::getCurrentCUDAStream());
  }
  TORCH_CHECK(status == cutlass::Status::kSuccess, cutlassGetStatusString(status));
  return result;
}

}  // namespace

TORCH_LIBRARY(cutlass_sm80, library) {
  library.def("linear(Tensor x, Tensor weight) -> Tensor");
}

TORCH_LIBRARY_IMPL(cutlass_sm80, CUDA, library) {
  library.impl("linear", linear);
}
