// One range of addresses, cut into segments and blocks with the sizes of torch's caching allocator.
#pragma once

#include <sys/mman.h>

#include <c10/util/Exception.h>

#include <map>
#include <set>
#include <tuple>

namespace card {

constexpr size_t kMiB = 1 << 20;

inline size_t round_up(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

inline size_t block_size(size_t bytes) {
  return round_up(bytes, 512);
}

inline size_t segment_size(size_t block) {
  if (block <= kMiB) {
    return 2 * kMiB;
  }
  return block < 10 * kMiB ? 20 * kMiB : round_up(block, 2 * kMiB);
}

// Pool 0 is the ordinary one. The others belong to graphs.
using Pool = int64_t;

class Heap {
 public:
  // `sharing` is MAP_SHARED for a card, whose memory must not count against RLIMIT_DATA.
  Heap(size_t span, int sharing) : span_(span + 2 * kMargin) {
    void* start = mmap(nullptr, span_, PROT_NONE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(start != MAP_FAILED, "the stand-in card cannot reserve ", span_, " bytes");
    base_ = static_cast<char*>(start);
  }

  char* base() const {
    return base_;
  }

  // A kernel may touch this many bytes from the base. The extent never shrinks.
  size_t extent() const {
    return extent_;
  }

  bool contains(const void* address) const {
    return address >= base_ && address < base_ + extent_;
  }

  // Returns the smallest cached block that fits, or null.
  char* take(size_t size, Pool pool) {
    bool is_small = size <= kMiB;
    auto found = cached_.lower_bound({pool, is_small, size, nullptr});
    if (found == cached_.end() || std::get<0>(*found) != pool || std::get<1>(*found) != is_small) {
      return nullptr;
    }
    char* address = std::get<3>(*found);
    cached_.erase(found);
    Block& block = blocks_.at(address);
    if (block.size > size) {
      cache(address + size, {block.size - size, block.segment, pool, is_small});
    }
    block.size = size;
    return address;
  }

  // Returns the size of the block.
  size_t put_back(char* address) {
    auto found = blocks_.find(address);
    Block merged = found->second;
    size_t size = merged.size;
    auto next = blocks_.erase(found);
    if (next != blocks_.end() && next->second.segment == merged.segment && uncache(*next)) {
      merged.size += next->second.size;
      next = blocks_.erase(next);
    }
    if (address != merged.segment && uncache(*std::prev(next))) {
      address = std::prev(next)->first;
      merged.size += std::prev(next)->second.size;
    }
    cache(address, merged);
    return size;
  }

  // Caches a new segment that has room for a block of this size.
  void grow(size_t size, Pool pool) {
    size_t length = segment_size(size);
    char* start = base_ + kMargin;
    for (const auto& [address, taken] : segments_) {
      if (start + length <= address) {
        break;
      }
      start = address + taken;
    }
    extent_ = std::max<size_t>(extent_, start - base_ + length + kMargin);
    bool is_mapped = extent_ <= span_ && mprotect(base_, extent_, PROT_READ | PROT_WRITE) == 0;
    TORCH_CHECK(is_mapped, "the stand-in card cannot map ", extent_, " bytes");
    segments_[start] = length;
    cache(start, {length, start, pool, size <= kMiB});
  }

  // Releases the idle segments of all but these pools, and returns their size.
  size_t shrink(const std::multiset<Pool>& kept) {
    size_t released = 0;
    for (auto segment = segments_.begin(); segment != segments_.end();) {
      auto [address, length] = *segment;
      auto block = blocks_.find(address);
      if (block->second.size == length && !kept.count(block->second.pool) && uncache(*block)) {
        madvise(address, length, MADV_REMOVE);
        blocks_.erase(block);
        segment = segments_.erase(segment);
        released += length;
      } else {
        ++segment;
      }
    }
    return released;
  }

 private:
  // The first and the last tensor have this much memory beside them.
  static constexpr size_t kMargin = 2 * kMiB;

  struct Block {
    size_t size;
    char* segment;
    Pool pool;
    bool is_small;
  };

  void cache(char* address, const Block& block) {
    blocks_[address] = block;
    cached_.insert({block.pool, block.is_small, block.size, address});
  }

  // Returns false if the block is in use.
  bool uncache(const std::pair<char* const, Block>& entry) {
    const auto& [address, block] = entry;
    return cached_.erase({block.pool, block.is_small, block.size, address}) > 0;
  }

  size_t span_;
  char* base_;
  size_t extent_ = 0;
  std::map<char*, size_t> segments_;
  std::map<char*, Block> blocks_;
  std::set<std::tuple<Pool, bool, size_t, char*>> cached_;
};

}  // namespace card
