// Makes a tensor in host memory, or on `meta`, say that it is on a GPU. Its storage keeps the true
// device, so a label can be taken off any tensor, even off a copy that Python has never seen.
#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/cuda/impl/CUDAGuardImpl.h>

namespace kernelgauge {

struct Label {
  c10::TensorImpl* tensor;
  int64_t device_index;
  void* made_up_address;  // of a storage on `meta`, which has no address of its own
};

// An operator reaches Python by this key. It comes before autograd, autocast and dispatch modes.
constexpr c10::DispatchKey kInterceptingKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Torch cannot call a fallback in Python while a dispatch mode is active, so they are set aside.
inline thread_local c10::impl::TorchDispatchModeTLS dispatch_modes;

inline const c10::cuda::impl::CUDAGuardImpl stand_in_guard;
inline const c10::impl::DeviceGuardImplInterface* earlier_guard = nullptr;

inline auto& cuda_guard() {
  return c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)];
}

inline void relabel(c10::TensorImpl* tensor, c10::Device device) {
  tensor->_change_backend_component_keys(device);
  tensor->device_opt_ = device;
}

}  // namespace kernelgauge

extern "C" {

void kernelgauge_put_labels(const kernelgauge::Label* labels, int64_t count) {
  for (const auto& [tensor, device_index, made_up_address] : c10::ArrayRef(labels, count)) {
    kernelgauge::relabel(tensor, c10::Device(c10::kCUDA, device_index));
    if (made_up_address != nullptr) {
      c10::StorageImpl* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
      storage->set_data_ptr_noswap(c10::DataPtr(made_up_address, c10::Device(c10::kMeta)));
    }
  }
}

void kernelgauge_remove_labels(const kernelgauge::Label* labels, int64_t count) {
  for (const kernelgauge::Label& label : c10::ArrayRef(labels, count)) {
    kernelgauge::relabel(label.tensor, label.tensor->unsafe_storage().device());
  }
}

// From here on this thread's operators are intercepted, and device guards are the stand-in's.
void kernelgauge_start_intercepting() {
  using namespace c10::impl;
  using namespace kernelgauge;
  if (cuda_guard() != &stand_in_guard) {
    earlier_guard = cuda_guard().exchange(&stand_in_guard);
  }
  dispatch_modes = TorchDispatchModeTLS::get_state();
  TorchDispatchModeTLS::set_state({});
  tls_set_dispatch_key_included(kInterceptingKey, true);
  // Torch excludes the key inside a dispatch mode, where an operator's body may run.
  tls_set_dispatch_key_excluded(kInterceptingKey, false);
}

void kernelgauge_stop_intercepting() {
  using namespace c10::impl;
  using namespace kernelgauge;
  tls_set_dispatch_key_included(kInterceptingKey, false);
  TorchDispatchModeTLS::set_state(std::exchange(dispatch_modes, {}));
  if (cuda_guard() == &stand_in_guard) {
    cuda_guard() = earlier_guard;
  }
}

}  // extern "C"
