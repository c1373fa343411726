// Random generators, with the state and the capture rules of torch 2.11's CUDAGeneratorImpl.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include "streams.h"

namespace card {

struct RandomState {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;
  bool is_capturing = false;  // A capture sets this, and only one that succeeds clears it.

  // Returns a seed for the CPU's generator, which draws the values of one operator.
  uint64_t advance(bool in_capture) {
    if (in_capture) {
      TORCH_CHECK(is_capturing,
                  "Attempt to increase offset for a CUDA generator not in capture mode.");
      return 0;
    }
    TORCH_CHECK(!is_capturing, "Offset increment outside graph capture encountered unexpectedly.");
    offset += 4;
    uint64_t mixed = (seed ^ (offset * 0x9E3779B97F4A7C15)) * 0xBF58476D1CE4E5B9;
    return mixed ^ (mixed >> 32);
  }
};

struct CardGenerator : c10::GeneratorImpl {
  CardGenerator(c10::DeviceIndex device, std::shared_ptr<RandomState> shared)
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        state(std::move(shared)) {}

  void set_current_seed(uint64_t seed) override {
    if (is_capturing(current_device)) {
      TORCH_CHECK(state->seed == seed,
                  "CUDAGeneratorImpl::set_current_seed can be called during stream capture only "
                  "if new seed is the same as the original seed.");
      return;
    }
    state->seed = seed;
    state->offset = 0;
  }

  void set_offset(uint64_t offset) override {
    state->offset = offset;
  }

  uint64_t get_offset() const override {
    return state->offset;
  }

  uint64_t current_seed() const override {
    return state->seed;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == kStateBytes, "RNG state is wrong size");
    uint64_t words[2];
    std::memcpy(words, bytes.data(), kStateBytes);
    set_current_seed(words[0]);
    set_offset(words[1]);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({kStateBytes}, c10::kByte);
    uint64_t words[2] = {state->seed, state->offset};
    std::memcpy(bytes.mutable_data_ptr(), words, kStateBytes);
    return bytes.getIntrusivePtr();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    auto* generator = dynamic_cast<CardGenerator*>(other.get());
    TORCH_CHECK(generator != nullptr, "Expected a CUDA Generator");
    state = generator->state;
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<CardGenerator>(device().index(), state);
  }

  std::shared_ptr<RandomState> state;

 private:
  static constexpr int64_t kStateBytes = 16;

  CardGenerator* clone_impl() const override {
    TORCH_CHECK(!is_capturing(current_device),
                "Cannot call CUDAGeneratorImpl::clone_impl during CUDA graph capture.");
    auto copy = std::make_shared<RandomState>(RandomState{state->seed, state->offset});
    return new CardGenerator(device().index(), copy);
  }
};

inline at::Generator new_generator(int device) {
  return at::make_generator<CardGenerator>(device, std::make_shared<RandomState>());
}

inline const at::Generator& default_generator(int index) {
  static auto& generators = *new std::map<int, at::Generator>;
  Lock lock(state_mutex);
  int device = checked_device(index);
  if (!generators.count(device)) {
    generators[device] = new_generator(device);
    generators[device].seed();
  }
  return generators[device];
}

inline std::shared_ptr<RandomState> random_state(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  return generator.get<CardGenerator>()->state;
}

// While this lives, the CPU's default generator draws from a seed. Its own state is kept.
class SeededHost {
 public:
  explicit SeededHost(uint64_t seed)
      : host_(at::detail::getDefaultCPUGenerator()),
        saved_(host_.get<c10::GeneratorImpl>()->get_state()) {
    host_.set_current_seed(seed);
  }

  ~SeededHost() {
    host_.get<c10::GeneratorImpl>()->set_state(*saved_);
  }

 private:
  at::Generator host_;
  c10::intrusive_ptr<c10::TensorImpl> saved_;
};

}  // namespace card
