// CUDA graphs. A captured node holds addresses and no tensors, and first runs when it is replayed.
#pragma once

#include "allocator.h"
#include "generator.h"

namespace card {

class Graph {
 public:
  ~Graph() {
    Lock lock(state_mutex);
    if (pool_ != 0) {
      pools_in_use.erase(pools_in_use.find(pool_));
    }
  }

  void register_generator(const at::Generator& generator) {
    random_states_.push_back(random_state(generator));
  }

  void begin(Pool pool) {
    Lock lock(state_mutex);
    check_context();
    TORCH_CHECK(!is_captured_, "This CUDAGraph instance already owns a captured graph. ",
                "To capture a new graph, create a new instance.");
    TORCH_CHECK(!running_capture, "Cannot register the state during capturing stage.");
    register_generator(default_generator(current_device));
    set_capturing(true);
    stream_ = current_stream(current_device);
    TORCH_CHECK(stream_->id() != 0, "CUDA graphs must be captured on a non-default stream. ",
                "(However, after capture, it's ok to replay them on the default stream.)");
    pool_ = pool;
    pools_in_use.insert(pool);
    running_capture = std::make_shared<Capture>();
    running_capture->pool = pool;
    state_of(*stream_).capture = running_capture;
  }

  // Returns the number of nodes. A failure leaves the generators capturing, as in torch 2.11.
  size_t end() {
    Lock lock(state_mutex);
    TORCH_CHECK(running_capture && stream_ == current_stream(current_device),
                "Capture must end on the same stream it began on.");
    auto capture = std::exchange(running_capture, nullptr);
    bool is_joined = state_of(*stream_).follows.size() == capture->nodes.size();
    for (auto& [key, stream] : streams) {
      stream.capture = nullptr;
      stream.follows.clear();
    }
    if (!capture->is_valid) {
      fail(kCaptureInvalidated);
    }
    if (!is_joined) {
      fail(kCaptureUnjoined);
    }
    set_capturing(false);
    nodes_ = std::move(capture->nodes);
    is_captured_ = true;
    return nodes_.size();
  }

  void replay() {
    TORCH_CHECK(is_captured_, "Called CUDAGraph::replay without a preceding successful capture.");
    check_context();
    int home = std::exchange(current_device, stream_->device_index());
    auto go_home = c10::make_scope_exit([home] { current_device = home; });
    TORCH_CHECK(!is_capturing(current_device), "Cannot prepare for replay during capturing stage.");
    for (size_t index = 0; index < nodes_.size() && sticky_error == kSuccess; index++) {
      nodes_[index]();
    }
  }

 private:
  void set_capturing(bool is_capturing) {
    for (const auto& state : random_states_) {
      state->is_capturing = is_capturing;
    }
  }

  Pool pool_ = 0;
  bool is_captured_ = false;
  std::optional<c10::Stream> stream_;
  std::vector<std::shared_ptr<RandomState>> random_states_;
  std::vector<std::function<void()>> nodes_;
};

}  // namespace card
