// How torch's CUDA operators differ from their CPU kernels.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <regex>

#include "allocator.h"
#include "values.h"

namespace card {

// Returns the name with no namespace, and with no underscore at its end.
inline std::string family_of(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  size_t start = name.find("::") + 2;
  return name.substr(start, name.find_last_not_of('_') + 1 - start);
}

inline bool is_indexing(const std::string& family) {
  return family == "index" || family == "_index_put_impl";
}

// These change only sizes and strides, and launch nothing.
inline bool is_view(const std::string& family) {
  static const std::set<std::string> families = {
      "_reshape_alias", "as_strided", "is_set_to",       "resize",       "set",
      "unfold",         "view",       "view_as_complex", "view_as_real",
  };
  return families.count(family) > 0;
}

// On a CPU these raise for a bad value. On a card they assert in the kernel.
inline bool is_device_assert(const std::string& family, const c10::Error& error) {
  static const std::regex asserting(
      "binary_cross_entropy|multinomial|bernoulli|nll_loss.*|multi_margin_loss|_?embedding.*|"
      "_?index.*|gather|scatter.*|take|put|masked_scatter|max_unpool.*|repeat_interleave");
  static const std::regex about_values(
      "out of (bounds|range|DATA bounds)|between 0 and 1|probability tensor|p_in >= 0|"
      "invalid multinomial|Number of elements of source|invalid max index|not be negative|"
      "Invalid output_size");
  static const std::regex about_shapes("Dimension out of range");
  std::string message = error.what_without_backtrace();
  if (family == "_assert_async") {
    return message.find("ambiguous") == std::string::npos;
  }
  return std::regex_match(family, asserting) && std::regex_search(message, about_values) &&
         !std::regex_search(message, about_shapes);
}

inline bool is_pinned(const at::Tensor& tensor) {
  return pinned_heap().contains(tensor.storage().data());
}

// The host waits for the stream if it needs a value, or a size that depends on values.
inline bool waits_for_stream(const c10::OperatorHandle& op, const std::string& family,
                             const Stack& arguments) {
  if (family == "copy") {
    const auto& target = arguments[0].toTensor();
    const auto& source = arguments[1].toTensor();
    return target.is_cuda() != source.is_cuda() && target.numel() > 0 && !arguments[2].toBool();
  }
  if (is_indexing(family)) {
    // One value from the host under one mask becomes a masked_fill.
    bool fills = family != "index" && arguments[2].toTensor().is_cpu();
    for (const auto& index : tensors_in({arguments[1]})) {
      if (index.is_cpu() || (index.scalar_type() == c10::kBool && !fills)) {
        return true;
      }
    }
    return false;
  }
  if (family == "repeat_interleave") {
    return arguments[1].isNone();
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// Returns the device that the operator runs on. Raises if its tensors are on several.
inline int device_of(const std::string& family, const Stack& arguments) {
  std::vector<c10::Device> devices;
  for (size_t at = 0; at < arguments.size(); at++) {
    const auto& argument = arguments[at];
    if (argument.isStorage()) {
      devices.push_back(argument.toStorage().device());
    }
    if (argument.isDevice()) {
      devices.emplace_back(c10::kCUDA, checked_device(argument.toDevice().index()));
    }
    bool may_be_on_host = family == "copy" || (is_indexing(family) && at == 1);
    for (const auto& tensor : tensors_in({argument})) {
      if (!tensor.is_cpu() || (tensor.dim() > 0 && !may_be_on_host)) {
        devices.push_back(tensor.device());
      }
    }
  }
  for (const auto& device : devices) {
    TORCH_CHECK(device == devices[0] || family == "copy",
                "Expected all tensors to be on the same device, but found at least two devices, ",
                devices[0], " and ", device, "!");
  }
  return devices.empty() ? current_device : devices[0].index();
}

}  // namespace card
