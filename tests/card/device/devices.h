// The cards that this process sees, and each thread's current one.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <sstream>
#include <vector>

#include "errors.h"

namespace card {

// This guards all shared state. It is never held while an operator or Python code runs.
inline std::recursive_mutex state_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

inline thread_local int current_device = 0;

// An entry is an index or a uuid, which starts with the card's index plus one in hexadecimal.
inline long parse_card(const std::string& entry) {
  if (entry.rfind("GPU-", 0) == 0) {
    return std::strtol(entry.c_str() + 4, nullptr, 16) - 1;
  }
  char* end = nullptr;
  long index = std::strtol(entry.c_str(), &end, 10);
  return end == entry.c_str() ? -1 : index;
}

// As in the driver, the list ends at its first invalid entry, and a repeated entry empties it.
inline std::vector<int> read_visible_cards() {
  static const int installed = std::atoi(std::getenv("STAND_IN_CARD_COUNT"));
  std::vector<int> cards;
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) {
    for (int index = 0; index < installed; index++) {
      cards.push_back(index);
    }
    return cards;
  }
  std::istringstream entries(listed);
  for (std::string entry; std::getline(entries, entry, ',');) {
    long index = parse_card(entry);
    if (index < 0 || index >= installed) {
      break;
    }
    if (std::count(cards.begin(), cards.end(), index) > 0) {
      return {};
    }
    cards.push_back(index);
  }
  return cards;
}

inline std::atomic<pid_t> initialized_by = 0;

// The physical card behind each device. As with cuInit, the first call fixes the answer.
inline const std::vector<int>& visible_cards() {
  static const std::vector<int> cards = [] {
    initialized_by = getpid();
    return read_visible_cards();
  }();
  return cards;
}

inline int device_count() {
  return visible_cards().size();
}

// This does not initialise CUDA.
inline bool any_card_visible() {
  return initialized_by == 0 ? !read_visible_cards().empty() : device_count() > 0;
}

inline bool in_bad_fork() {
  return initialized_by != 0 && initialized_by != getpid() && device_count() > 0;
}

// An index of -1 stands for the current device.
inline int checked_device(int index) {
  int device = index < 0 ? current_device : index;
  if (device >= device_count()) {
    fail(kInvalidDevice);
  }
  return device;
}

inline void check_context() {
  if (in_bad_fork()) {
    fail(kInitialization);
  }
  if (sticky_error != kSuccess) {
    fail(sticky_error);
  }
}

}  // namespace card
