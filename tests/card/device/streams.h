// Streams and events. Work runs at once, in program order, and only a virtual clock sees a queue.
#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <memory>

#include "devices.h"
#include "heap.h"

namespace card {

// These figures are made up. They only make more work take longer.
constexpr double kSecondsPerLaunch = 2e-6;
constexpr double kSecondsPerByte = 1e-9;

struct Capture {
  Pool pool;
  bool is_valid = true;
  std::vector<std::function<void()>> nodes;
};

struct StreamState {
  double busy_until = 0;
  std::shared_ptr<Capture> capture;
  std::set<size_t> follows;  // These nodes of the capture come before the stream's next work.
};

struct Event {
  double time = 0;
  std::weak_ptr<Capture> capture;
  std::set<size_t> follows;
};

inline std::map<std::pair<int, c10::StreamId>, StreamState> streams;
inline std::shared_ptr<Capture> running_capture;
inline double host_time = 0;
inline int sync_debug_mode = 0;
inline thread_local std::map<int, c10::StreamId> current_stream_ids;

inline c10::Stream stream_with_id(int device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), id);
}

inline c10::Stream current_stream(int device) {
  return stream_with_id(device, current_stream_ids[device]);
}

inline c10::Stream new_stream(int device) {
  static std::atomic<c10::StreamId> last_id = 0;
  return stream_with_id(device, ++last_id);
}

inline StreamState& state_of(c10::Stream stream) {
  Lock lock(state_mutex);
  return streams[{stream.device_index(), stream.id()}];
}

inline bool is_capturing(int device) {
  return state_of(current_stream(device)).capture != nullptr;
}

[[noreturn]] inline void fail_capture(int code) {
  running_capture->is_valid = false;
  fail(code);
}

inline void add_node(int device, std::function<void()> node) {
  Lock lock(state_mutex);
  StreamState& stream = state_of(current_stream(device));
  if (!stream.capture->is_valid) {
    fail(kCaptureInvalidated);
  }
  stream.follows.insert(stream.capture->nodes.size());
  stream.capture->nodes.push_back(std::move(node));
}

inline void spend(int device, double bytes) {
  Lock lock(state_mutex);
  double& busy_until = state_of(current_stream(device)).busy_until;
  busy_until = std::max(busy_until, host_time) + kSecondsPerLaunch + bytes * kSecondsPerByte;
}

inline void record(Event& event, c10::Stream stream) {
  Lock lock(state_mutex);
  check_context();
  const StreamState& state = state_of(stream);
  event = {std::max(state.busy_until, host_time), state.capture, state.follows};
}

inline double milliseconds_between(const Event& start, const Event& end) {
  check_context();
  return 1e3 * (end.time - start.time);
}

// A stream that waits for a captured event joins the capture.
inline void wait(c10::Stream stream, const Event& event) {
  Lock lock(state_mutex);
  check_context();
  StreamState& state = state_of(stream);
  state.busy_until = std::max(state.busy_until, event.time);
  if (auto capture = event.capture.lock()) {
    if (stream.id() == 0) {
      fail_capture(kCaptureImplicit);
    }
    state.capture = capture;
    state.follows.insert(event.follows.begin(), event.follows.end());
  }
}

inline void synchronize(const Event& event) {
  Lock lock(state_mutex);
  check_context();
  if (!event.capture.expired()) {
    fail_capture(kCapturedEvent);
  }
  host_time = std::max(host_time, event.time);
}

inline void synchronize(c10::Stream stream) {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) {
    TORCH_WARN("called a synchronizing CUDA operation");
  }
  Lock lock(state_mutex);
  check_context();
  if (state_of(stream).capture) {
    fail_capture(kCaptureUnsupported);
  }
  host_time = std::max(host_time, state_of(stream).busy_until);
}

inline void synchronize_device(int device) {
  Lock lock(state_mutex);
  check_context();
  for (const auto& [key, state] : streams) {
    if (key.first != device) {
      continue;
    }
    if (state.capture) {
      fail_capture(kCaptureUnsupported);
    }
    host_time = std::max(host_time, state.busy_until);
  }
}

}  // namespace card
