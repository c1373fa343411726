// One call of an operator's CPU kernel on card tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include "allocator.h"
#include "values.h"

namespace card {

inline thread_local bool in_host_call = false;

// A CPU kernel makes its results on the host. One that the card could never hold fails here,
// before it fills the host's memory.
struct WatchedHostAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (in_host_call && bytes > memory_of(current_device).allowed_bytes()) {
      memory_of(current_device).fail_to_allocate(bytes);
    }
    return host->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return host->raw_deleter();
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  c10::Allocator* host = c10::GetCPUAllocator();
};

class HostCall {
 public:
  enum class Mode {
    kRun,       // The kernel works on the card's own bytes.
    kRehearse,  // The kernel works on copies, so the call only shapes its results.
    kMeta,      // The operator's meta kernel shapes the results.
  };

  explicit HostCall(Mode mode) : mode_(mode) {}

  // The results are on the current device.
  Stack operator()(const c10::OperatorHandle& op, const Stack& arguments) {
    Stack stack;
    for (const auto& argument : arguments) {
      stack.push_back(to_host(argument));
    }
    {
      c10::impl::ExcludeDispatchKeyGuard below_modes(kUpperKeys);
      in_host_call = true;
      auto leave = c10::make_scope_exit([] { in_host_call = false; });
      auto key = mode_ == Mode::kMeta ? c10::DispatchKey::Meta : c10::DispatchKey::CPU;
      op.redispatchBoxed(c10::DispatchKeySet(key), &stack);
    }
    adopt_changes();
    return map_tensors(stack, [this](const at::Tensor& tensor) { return to_card(tensor); });
  }

 private:
  // What a CPU kernel calls in its turn is hidden from dispatch modes, autograd and autocast.
  static constexpr c10::DispatchKeySet kUpperKeys =
      c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
      c10::autocast_dispatch_keyset;

  struct StoragePair {
    c10::Storage given;
    c10::Storage host;
  };

  struct TensorPair {
    at::Tensor given;
    at::Tensor host;
  };

  c10::DeviceType host_type() const {
    return mode_ == Mode::kMeta ? c10::kMeta : c10::kCPU;
  }

  c10::IValue to_host(const c10::IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      return c10::Device(host_type());
    }
    if (value.isStorage()) {
      return to_host(value.toStorage());
    }
    if (value.isGenerator()) {
      return {};
    }
    return map_tensors(value, [this](const at::Tensor& tensor) { return to_host(tensor); });
  }

  at::Tensor to_host(const at::Tensor& tensor) {
    for (const auto& pair : tensors_) {
      if (pair.given.is_same(tensor)) {
        return pair.host;
      }
    }
    bool is_passed_on = !tensor.is_cuda() && (mode_ == Mode::kRun || tensor.dim() == 0);
    at::Tensor host = is_passed_on ? tensor : with_storage(tensor, to_host(tensor.storage()));
    tensors_.push_back({tensor, host});
    return host;
  }

  c10::Storage to_host(const c10::Storage& storage) {
    for (const auto& pair : storages_) {
      if (pair.given.is_alias_of(storage)) {
        return pair.host;
      }
    }
    auto host = mode_ == Mode::kRun ? borrow(storage, c10::kCPU)
                                    : new_storage(storage.nbytes(), host_type());
    if (mode_ == Mode::kRehearse) {
      copy_bytes(host, storage);
    }
    storages_.push_back({storage, host});
    return host;
  }

  at::Tensor to_card(const at::Tensor& tensor) {
    for (const auto& pair : tensors_) {
      if (pair.host.is_same(tensor)) {
        return pair.given;
      }
    }
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided && !tensor.is_quantized(),
                                "the stand-in card has only plain strided tensors");
    return with_storage(tensor, to_card(tensor.storage()));
  }

  c10::Storage to_card(const c10::Storage& host) {
    for (const auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) {
        return pair.given;
      }
    }
    auto storage = new_storage(host.nbytes(), c10::kCUDA);
    if (mode_ == Mode::kRun) {
      copy_bytes(storage, host);
    }
    storages_.push_back({storage, host});
    return storage;
  }

  // The kernel may have resized an argument, or given it another storage.
  void adopt_changes() {
    for (auto& [given, host] : storages_) {
      if (given.nbytes() != host.nbytes()) {
        resize(given, host.nbytes());
        if (mode_ == Mode::kRun) {
          copy_bytes(given, host);
        }
      }
    }
    for (auto& [given, host] : tensors_) {
      if (given.is_same(host)) {
        continue;
      }
      auto* impl = given.unsafeGetTensorImpl();
      if (auto storage = to_card(host.storage()); !storage.is_alias_of(given.storage())) {
        impl->set_storage_keep_dtype(storage);
      }
      if (given.sizes() != host.sizes() || given.strides() != host.strides() ||
          given.storage_offset() != host.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  Mode mode_;
  std::vector<StoragePair> storages_;
  std::vector<TensorPair> tensors_;
};

}  // namespace card
