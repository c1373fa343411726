// The two interfaces through which torch's core reaches CUDA.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "allocator.h"
#include "generator.h"

namespace card {

struct CardGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return c10::kCUDA;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return device_count();
  }

  c10::Device getDevice() const override {
    return c10::Device(c10::kCUDA, current_device);
  }

  void setDevice(c10::Device device) const override {
    current_device = checked_device(device.index());
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(checked_device(device.index()));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_with_id(checked_device(device.index()), 0);
  }

  c10::Stream getNewStream(c10::Device device, int) const override {
    return new_stream(checked_device(device.index()));
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream before = current_stream(stream.device_index());
    current_stream_ids[stream.device_index()] = stream.id();
    return before;
  }

  bool isStreamCapturing(const c10::Stream& stream) const override {
    return state_of(stream).capture != nullptr;
  }

  bool queryStream(const c10::Stream&) const override {
    check_context();
    return true;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(stream);
  }

  void synchronizeDevice(const c10::DeviceIndex device) const override {
    synchronize_device(checked_device(device));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex,
              const c10::EventFlag) const override {
    if (*event == nullptr) {
      *event = new Event;
    }
    card::record(*static_cast<Event*>(*event), stream);
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) {
      wait(stream, *static_cast<Event*>(event));
    }
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      synchronize(*static_cast<Event*>(event));
    }
  }

  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    return milliseconds_between(*static_cast<Event*>(start), *static_cast<Event*>(end));
  }

  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, CardGuard)

}  // namespace card

namespace at {

// With no card visible, each answer is that of a CPU build.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {
    if (card::device_count() == 0) {
      CUDAHooksInterface::init();
    }
  }

  bool isBuilt() const override {
    return card::any_card_visible();
  }

  bool isAvailable() const override {
    return hasCUDA();
  }

  bool hasCUDA() const override {
    return card::device_count() > 0;
  }

  DeviceIndex deviceCount() const override {
    return card::device_count();
  }

  int getNumGPUs() const override {
    return card::device_count();
  }

  bool hasPrimaryContext(DeviceIndex device) const override {
    card::Lock lock(card::state_mutex);
    return card::memories.count(device) > 0;
  }

  DeviceIndex getCurrentDevice() const override {
    return hasCUDA() ? card::current_device : -1;
  }

  DeviceIndex current_device() const override {
    return getCurrentDevice();
  }

  void deviceSynchronize(DeviceIndex device) const override {
    card::synchronize_device(card::checked_device(device));
  }

  Allocator* getCUDADeviceAllocator() const override {
    return &card::card_allocator;
  }

  Allocator* getPinnedMemoryAllocator() const override {
    return hasCUDA() ? &card::pinned_allocator : CUDAHooksInterface::getPinnedMemoryAllocator();
  }

  bool isPinnedPtr(const void* address) const override {
    return card::pinned_heap().contains(address);
  }

  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return hasCUDA() ? card::default_generator(device) : CUDAHooksInterface::getDefaultGenerator();
  }

  Generator getNewGenerator(DeviceIndex device) const override {
    return hasCUDA() ? card::new_generator(device) : CUDAHooksInterface::getNewGenerator();
  }

  std::string showConfig() const override {
    return "  - A stand-in card\n";
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
