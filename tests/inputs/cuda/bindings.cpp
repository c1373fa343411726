#include <torch/extension.h>

#include "functions.h"

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Gives 3 * x * x.
struct Square : torch::autograd::Function<Square> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return scale(x * x, 3);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const Tensor x = context->get_saved_variables()[0];
    TORCH_CHECK(x.is_cuda() && gradients[0].is_cuda());
    TORCH_CHECK(x.numel() != 13, "thirteen");
    return {scale(x * gradients[0], 6)};
  }
};

Tensor square(const Tensor& x) {
  return Square::apply(x);
}

class Layer : public torch::CustomClassHolder {
 public:
  explicit Layer(Tensor weight) : weight_(std::move(weight)) {}

  Tensor forward(const Tensor& x) {
    TORCH_CHECK(weight_.device() == x.device());
    return scale(weight_, 2) + x;
  }

 private:
  Tensor weight_;
};

std::vector<std::string> describe_devices(const Tensor& x) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  torch::cuda::synchronize();
  TORCH_CHECK(torch::cuda::is_available());
  std::vector<std::string> devices;
  for (const Tensor& tensor : {x, x.cpu(), x.cpu().cuda(), x.slice(0, 1) + 1, torch::ones({2}),
                               torch::ones({2}, x.options()), torch::tensor({1, 2}, at::kCUDA)}) {
    devices.push_back(tensor.device().str());
  }
  return devices;
}

Tensor times_first(const Tensor& x, const std::string& how) {
  const Tensor first = x.flatten().slice(0, 0, 1);
  return scale(x, how == "item" ? first.item<float>() : *first.data_ptr<float>());
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("add_bias", add_bias);
  module.def("call_unknown", call_unknown);
  module.def("copy_bytes", copy_bytes);
  module.def("dequantise", dequantise);
  module.def("describe_card", describe_card);
  module.def("describe_devices", describe_devices);
  module.def("double_rows", double_rows);
  module.def("draw_philox", draw_philox);
  module.def("fill_bytes", fill_bytes);
  module.def("launch_with", launch_with);
  module.def("scale", scale);
  module.def("scale_all", scale_all);
  module.def("scale_by_symbol", scale_by_symbol);
  module.def("scale_into", scale_into);
  module.def("scale_on_stream", scale_on_stream);
  module.def("softmax", static_cast<Tensor (*)(const Tensor&, double, bool)>(::softmax));
  module.def("square", [](const Tensor& x) { return ::square(x.flip(0)).flip(0); });
  module.def("sum_rows", sum_rows);
  module.def("through_scratch", through_scratch);
  module.def("times_first", times_first);
  module.def("triple", triple);
  py::class_<Layer>(module, "Layer").def(py::init<Tensor>()).def("forward", &Layer::forward);
}

TORCH_LIBRARY(front_end, library) {
  library.def("scale(Tensor x, float factor) -> Tensor");
  library.def("composite_scale", scale);
  library.def("square(Tensor x) -> Tensor");
  library.class_<Layer>("Layer").def(torch::init<Tensor>()).def("forward", &Layer::forward);
}

TORCH_LIBRARY_IMPL(front_end, CUDA, library) {
  library.impl("scale", scale);
}

TORCH_LIBRARY_IMPL(front_end, CPU, library) {
  library.impl("scale", [](const Tensor& x, double factor) { return -x * factor; });  // It differs.
}

TORCH_LIBRARY_IMPL(front_end, Autograd, library) {
  library.impl("square", [](const Tensor& x) { return ::square(x); });
}
