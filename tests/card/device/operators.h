// The one kernel that stands for each of torch's CUDA kernels.
#pragma once

#include <torch/library.h>

#include "generator.h"
#include "host_call.h"
#include "operator_facts.h"

namespace card {

struct Call {
  c10::OperatorHandle op;
  std::string family;
  Stack arguments;
  std::shared_ptr<RandomState> random;  // This is null if the operator draws nothing.
};

inline std::shared_ptr<RandomState> random_state_for(const c10::OperatorHandle& op,
                                                     const Stack& arguments) {
  for (const auto& argument : arguments) {
    if (argument.isGenerator()) {
      return random_state(argument.toGenerator());
    }
  }
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  return draws ? random_state(default_generator(current_device)) : nullptr;
}

// Returns the bytes of the distinct tensors among the arguments and the results.
inline double bytes_moved(const Stack& arguments, const Stack& results) {
  std::map<const void*, double> sizes;
  for (const Stack* values : {&arguments, &results}) {
    for (const auto& tensor : tensors_in(*values)) {
      sizes[tensor.unsafeGetTensorImpl()] = std::min(tensor.nbytes(), tensor.storage().nbytes());
    }
  }
  double total = 0;
  for (const auto& [tensor, bytes] : sizes) {
    total += bytes;
  }
  return total;
}

// A failed assert does not stop the host: the results get their shapes, and no values.
inline Stack compute(const Call& call, bool in_capture) {
  std::optional<SeededHost> seeded;
  if (call.random) {
    seeded.emplace(call.random->advance(in_capture));
  }
  try {
    auto mode = in_capture ? HostCall::Mode::kRehearse : HostCall::Mode::kRun;
    return HostCall(mode)(call.op, call.arguments);
  } catch (const c10::Error& error) {
    // The operands of a rehearsal may hold no values yet.
    bool is_harmless = in_capture && error.msg() == "ZeroDivisionError";
    if (!is_harmless && !is_device_assert(call.family, error)) {
      throw;
    }
    if (!in_capture) {
      std::fprintf(stderr, "%s: Assertion failed: %s\n", call.family.c_str(), error.msg().c_str());
      end_context(kAssert);
    }
  }
  try {
    return HostCall(HostCall::Mode::kMeta)(call.op, call.arguments);
  } catch (const std::exception&) {
    check_context();
    throw;
  }
}

inline Stack execute(const Call& call) {
  Stack results = compute(call, false);
  spend(current_device, bytes_moved(call.arguments, results));
  return results;
}

// A graph keeps the address of card memory and pinned memory, and the value of a host scalar.
inline at::Tensor as_captured(const at::Tensor& tensor) {
  if (tensor.is_cuda() || is_pinned(tensor)) {
    return with_storage(tensor, borrow(tensor.storage(), tensor.device()));
  }
  auto copy = with_storage(tensor, new_storage(tensor.storage().nbytes(), c10::kCPU));
  copy_bytes(copy.storage(), tensor.storage());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

inline Stack capture(Call call) {
  Stack results = compute(call, true);
  call.arguments = map_tensors(call.arguments, as_captured);
  auto targets = tensors_in(map_tensors(results, as_captured));
  add_node(current_device, [call, targets] {
    auto made = tensors_in(execute(call));
    for (size_t at = 0; at < targets.size(); at++) {
      copy_bytes(targets[at].storage(), made[at].storage());
    }
  });
  return results;
}

inline void require_pinned(const Stack& arguments) {
  for (const auto& tensor : tensors_in(arguments)) {
    TORCH_CHECK(tensor.is_cuda() || is_pinned(tensor),
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
                "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
                "pin_memory=True.");
  }
}

inline Stack dispatch(const c10::OperatorHandle& op, const Stack& arguments) {
  std::string family = family_of(op);
  int home = std::exchange(current_device, device_of(family, arguments));
  auto go_home = c10::make_scope_exit([home] { current_device = home; });
  if (family == "empty" || family == "empty_strided") {
    return HostCall(HostCall::Mode::kMeta)(op, arguments);
  }
  if (is_view(family)) {
    return HostCall(HostCall::Mode::kRun)(op, arguments);
  }
  check_context();
  bool in_capture = is_capturing(current_device);
  if (in_capture && family == "copy") {
    require_pinned(arguments);
  }
  if (waits_for_stream(op, family, arguments)) {
    synchronize(current_stream(current_device));
  }
  Call call{op, family, arguments, random_state_for(op, arguments)};
  return in_capture ? capture(call) : execute(call);
}

inline void card_kernel(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (auto& result : dispatch(op, arguments)) {
    stack->push_back(std::move(result));
  }
}

// A fallback would not do, since composite kernels such as that of `copy_` outrank it.
inline void register_operators() {
  // The composite kernels of these would look for a CUDA kernel outside the dispatcher.
  const std::set<std::string> composites = {"aten::copy_", "aten::convolution",
                                            "aten::convolution_backward"};
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (name.getNamespace() != "aten" || !op->hasSchema()) {
      continue;
    }
    std::string full_name = c10::toString(name);
    bool has_kernel =
        op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || composites.count(full_name);
    if (has_kernel && !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      library->impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<&card_kernel>());
    }
  }
}

}  // namespace card
