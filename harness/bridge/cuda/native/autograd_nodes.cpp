// Mends the nodes that a C++ autograd Function makes from tensors that are labelled as CUDA's.
// This is a library of its own: its header is slow to compile, and few extensions need it.

#include <torch/csrc/autograd/node.h>

namespace {

using torch::autograd::InputMetadata;
using torch::autograd::Node;

// How the Python object of a node that is written in C++ begins.
struct NodeObject {
  int64_t references;
  void* type;
  Node* node;
};

// Autograd would otherwise look for the thread of a GPU, and expect gradients on one.
void expect_on(c10::Device device, InputMetadata& input) {
  if (input.options().device().is_cuda()) {
    const_cast<at::TensorOptions&>(input.options_) = input.options().device(device);
    input.stream_ = c10::Stream(c10::Stream::DEFAULT, device);
  }
}

}  // namespace

extern "C" void kernelgauge_mend_node(const NodeObject* object, bool is_meta) {
  const c10::Device device(is_meta ? c10::kMeta : c10::kCPU);
  Node& node = *object->node;
  for (uint32_t at = 0; at < node.num_inputs(); ++at) {
    expect_on(device, node.mutable_input_metadata(at));
  }
  for (const torch::autograd::Edge& edge : node.next_edges()) {
    if (edge.is_valid()) {
      InputMetadata& input = edge.function->mutable_input_metadata(edge.input_nr);
      expect_on(device, input);
      // Autograd checks a gradient's device before any hook can take its label off, unless this
      // is set.
      input.is_tensor_subclass_ = true;
    }
  }
}
