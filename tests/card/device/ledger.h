// How much of a card's memory each process holds.
//
// A process has one file for each card, as long as the memory that it holds, and keeps a POSIX lock
// on it. The system drops that lock when the process dies, which gives the memory back.
#pragma once

#include <fcntl.h>
#include <sys/file.h>

#include <c10/util/ScopeExit.h>

#include <filesystem>
#include <functional>

#include "devices.h"

namespace card {

class Ledger {
 public:
  explicit Ledger(int physical_card)
      : capacity_(std::strtoull(std::getenv("STAND_IN_CARD_BYTES"), nullptr, 10)),
        folder_(std::filesystem::path(std::getenv("STAND_IN_CARD_LEDGER")) /
                std::to_string(physical_card)) {}

  size_t capacity() const {
    return capacity_;
  }

  size_t free_bytes() {
    auto unlock = lock_folder();
    return unheld_bytes();
  }

  bool take(size_t bytes) {
    auto unlock = lock_folder();
    if (bytes > unheld_bytes()) {
      return false;
    }
    publish(held_ + bytes);
    return true;
  }

  void give_back(size_t bytes) {
    publish(held_ - bytes);
  }

 private:
  static struct flock whole_file() {
    struct flock range{};
    range.l_type = F_WRLCK;
    return range;
  }

  c10::scope_exit<std::function<void()>> lock_folder() const {
    int folder = open(folder_.c_str(), O_RDONLY | O_CLOEXEC);
    flock(folder, LOCK_EX);
    return c10::make_scope_exit(std::function<void()>([folder] { close(folder); }));
  }

  size_t unheld_bytes() const {
    return capacity_ - std::min(capacity_, held_ + held_by_others());
  }

  std::filesystem::path own_path() const {
    return folder_ / std::to_string(getpid());
  }

  void publish(size_t bytes) {
    if (file_ < 0) {
      file_ = open(own_path().c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
      auto range = whole_file();
      fcntl(file_, F_SETLK, &range);
    }
    TORCH_CHECK(ftruncate(file_, bytes) == 0, "the stand-in card cannot write ", own_path());
    held_ = bytes;
  }

  size_t held_by_others() const {
    size_t total = 0;
    for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
      // Closing any descriptor of this process's own file would drop its lock.
      if (entry.path() == own_path()) {
        continue;
      }
      int file = open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
      auto range = whole_file();
      if (fcntl(file, F_GETLK, &range) == 0 && range.l_type != F_UNLCK) {
        total += lseek(file, 0, SEEK_END);
      } else {
        unlink(entry.path().c_str());
      }
      close(file);
    }
    return total;
  }

  size_t capacity_;
  std::filesystem::path folder_;
  size_t held_ = 0;
  int file_ = -1;
};

}  // namespace card
