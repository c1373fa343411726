// Divides each row by its largest magnitude, plus eps. row_scale.cu is the same op for CUDA.

#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

namespace {

at::Tensor row_scale(const at::Tensor& given, double eps) {
  TORCH_CHECK(given.dim() == 2, "x must be a matrix");
  const at::Tensor x = given.contiguous();
  at::Tensor out = at::empty_like(x);
  const int64_t rows = x.size(0), cols = x.size(1);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "row_scale", [&] {
    for (int64_t row = 0; row < rows; ++row) {
      const scalar_t* from = x.const_data_ptr<scalar_t>() + row * cols;
      scalar_t* to = out.mutable_data_ptr<scalar_t>() + row * cols;
      float largest = 0;
      for (int64_t col = 0; col < cols; ++col) {
        largest = std::max(largest, std::abs(static_cast<float>(from[col])));
      }
      for (int64_t col = 0; col < cols; ++col) {
        to[col] = static_cast<float>(from[col]) / (largest + static_cast<float>(eps));
      }
    }
  });
  return out;
}

}  // namespace

TORCH_LIBRARY(example, library) {
  library.def("row_scale(Tensor x, float eps) -> Tensor");
}

TORCH_LIBRARY_IMPL(example, CPU, library) {
  library.impl("row_scale", &row_scale);
}
