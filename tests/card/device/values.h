// Helpers for the tensors among an operator's arguments and results.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

namespace card {

using torch::jit::Stack;
using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

inline c10::IValue map_tensors(const c10::IValue& value, const TensorMap& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    return function(value.toTensor());
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const auto& item : value.toListRef()) {
      mapped.push_back(map_tensors(item, function));
    }
    return mapped;
  }
  return value;
}

inline Stack map_tensors(const Stack& values, const TensorMap& function) {
  Stack mapped;
  for (const auto& value : values) {
    mapped.push_back(map_tensors(value, function));
  }
  return mapped;
}

inline std::vector<at::Tensor> tensors_in(const Stack& values) {
  std::vector<at::Tensor> tensors;
  map_tensors(values, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// Returns a tensor with the same dtype and layout, on another storage and its device.
inline at::Tensor with_storage(const at::Tensor& tensor, c10::Storage storage) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device()));
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  auto* impl = result.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  impl->_set_conj(tensor.is_conj());
  impl->_set_neg(tensor.is_neg());
  return result;
}

// Returns the same bytes as a storage on `device`, which does not keep them alive.
inline c10::Storage borrow(const c10::Storage& storage, c10::Device device) {
  c10::DataPtr data(const_cast<void*>(storage.data()), device);
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                      c10::GetAllocator(device.type()), storage.resizable());
}

inline void copy_bytes(const c10::Storage& target, const c10::Storage& source) {
  size_t bytes = std::min(target.nbytes(), source.nbytes());
  if (bytes > 0 && target.data() != source.data()) {
    std::memcpy(target.mutable_data(), source.data(), bytes);
  }
}

inline c10::Storage new_storage(size_t bytes, c10::DeviceType type) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(type), true);
}

// The new bytes are on the current device.
inline void resize(const c10::Storage& storage, size_t bytes) {
  auto resized = new_storage(bytes, c10::kCUDA);
  copy_bytes(resized, storage);
  storage.set_data_ptr_noswap(std::move(resized.mutable_data_ptr()));
  storage.set_nbytes(bytes);
}

}  // namespace card
