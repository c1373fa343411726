#include <torch/extension.h>

#include "launches.h"

namespace {

using at::Tensor;

float* floats(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_cuda() && tensor.is_contiguous());
  return tensor.data_ptr<float>();
}

Tensor add(const Tensor& x, const Tensor& y, int index_bits) {
  const Tensor out = at::empty(x.sizes(), x.options());
  launch_add(floats(x.contiguous()), floats(y.contiguous()), floats(out), x.numel(), index_bits);
  return out;
}

Tensor scale_rows(const Tensor& x, bool rows_along_y) {
  const Tensor out = at::empty(x.sizes(), x.options());
  launch_scale_rows(floats(x.contiguous()), floats(out), x.size(0), x.size(1), rows_along_y);
  return out;
}

Tensor rms_norm(const Tensor& x, const Tensor& weight) {
  const Tensor out = at::empty(x.sizes(), x.options());
  launch_norm(floats(x.contiguous()), floats(weight.contiguous()), floats(out), x.size(0),
              x.size(1));
  return out;
}

Tensor negate(const Tensor& x, bool is_wrong_when_large) {
  const Tensor out = at::empty(x.sizes(), x.options());
  launch_negate(floats(x.contiguous()), floats(out), x.numel(), is_wrong_when_large);
  return out;
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("add", add);
  module.def("scale_rows", scale_rows);
  module.def("rms_norm", rms_norm);
  module.def("negate", negate);
}
