// The allocators of card memory and of pinned memory.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "ledger.h"
#include "streams.h"

namespace card {

// The segments of these pools outlast `empty_cache`, since a graph may still replay into them.
inline std::multiset<Pool> pools_in_use;

class DeviceMemory {
 public:
  // The heap spans more than the card holds, since released segments leave holes.
  explicit DeviceMemory(int device)
      : ledger(visible_cards().at(device)),
        heap(4 * ledger.capacity(), MAP_SHARED),
        device_(device) {}

  char* allocate(size_t bytes, Pool pool) {
    size_t size = block_size(bytes);
    char* address = heap.take(size, pool);
    if (address == nullptr) {
      reserve(segment_size(size));
      heap.grow(size, pool);
      address = heap.take(size, pool);
    }
    allocated.increase(size);
    return address;
  }

  void release(char* address) {
    allocated.decrease(heap.put_back(address));
  }

  void empty_cache() {
    if (size_t released = heap.shrink(pools_in_use)) {
      ledger.give_back(released);
      reserved.decrease(released);
    }
  }

  size_t allowed_bytes() const {
    return fraction * ledger.capacity();
  }

  [[noreturn]] void fail_to_allocate(size_t bytes) {
    auto format = c10::CachingAllocator::format_size;
    C10_THROW_ERROR(
        OutOfMemoryError,
        c10::str("CUDA out of memory. Tried to allocate ", format(bytes), ". GPU ", device_,
                 " has a total capacity of ", format(ledger.capacity()), " of which ",
                 format(ledger.free_bytes()), " is free. ",
                 fraction < 1 ? format(allowed_bytes()) + " allowed; " : "",
                 "Of the allocated memory ", format(allocated.current),
                 " is allocated by PyTorch, and ", format(reserved.current - allocated.current),
                 " is reserved by PyTorch but unallocated."));
  }

  Ledger ledger;
  Heap heap;
  double fraction = 1;
  c10::CachingAllocator::Stat allocated;
  c10::CachingAllocator::Stat reserved;

 private:
  bool try_to_reserve(size_t bytes) {
    return reserved.current + bytes <= allowed_bytes() && ledger.take(bytes);
  }

  void reserve(size_t bytes) {
    if (!try_to_reserve(bytes)) {
      empty_cache();
      if (!try_to_reserve(bytes)) {
        fail_to_allocate(bytes);
      }
    }
    reserved.increase(bytes);
  }

  int device_;
};

// Tensors can outlive static objects, so this memory is never destroyed.
inline std::map<int, DeviceMemory>& memories = *new std::map<int, DeviceMemory>;

inline DeviceMemory& memory_of(int index) {
  Lock lock(state_mutex);
  int device = checked_device(index);
  return memories.try_emplace(device, device).first->second;
}

struct CardAllocator : c10::DeviceAllocator {
  static void release(void* address) {
    Lock lock(state_mutex);
    for (auto& [device, memory] : memories) {
      if (memory.heap.contains(address)) {
        memory.release(static_cast<char*>(address));
      }
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    Lock lock(state_mutex);
    if (in_bad_fork()) {
      fail(kInitialization);
    }
    const auto& capture = state_of(current_stream(current_device)).capture;
    Pool pool = capture ? capture->pool : 0;
    char* address = bytes == 0 ? nullptr : memory_of(current_device).allocate(bytes, pool);
    return {address, address, &release, c10::Device(c10::kCUDA, current_device)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  bool initialized() override {
    return initialized_by != 0;
  }

  void emptyCache(c10::MempoolId_t) override {
    Lock lock(state_mutex);
    check_context();
    for (auto& [device, memory] : memories) {
      memory.empty_cache();
    }
  }

  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = memory_of(device).allocated;
    stats.active_bytes[0] = memory_of(device).allocated;
    stats.reserved_bytes[0] = memory_of(device).reserved;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    memory_of(device).allocated.reset_accumulated();
    memory_of(device).reserved.reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    memory_of(device).allocated.reset_peak();
    memory_of(device).reserved.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    check_context();
    Ledger& ledger = memory_of(device).ledger;
    return {ledger.free_bytes(), ledger.capacity()};
  }
};

inline CardAllocator& card_allocator = *new CardAllocator;

inline Heap& pinned_heap() {
  static Heap& heap = *new Heap(size_t{16} << 30, MAP_PRIVATE);
  return heap;
}

struct PinnedAllocator : c10::Allocator {
  static void release(void* address) {
    Lock lock(state_mutex);
    pinned_heap().put_back(static_cast<char*>(address));
  }

  c10::DataPtr allocate(size_t bytes) override {
    Lock lock(state_mutex);
    size_t size = block_size(std::max<size_t>(bytes, 1));
    char* address = pinned_heap().take(size, 0);
    if (address == nullptr) {
      pinned_heap().grow(size, 0);
      address = pinned_heap().take(size, 0);
    }
    return {address, address, &release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace card
