// The registers of a warp, and the decoded instructions that act on them.
//
// This is all that a handler which only computes needs to know of the machine.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <unordered_map>

namespace ptx {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s8 = std::int8_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

// A set of lanes has one bit for each.
using Lanes = u32;
constexpr int kWarpSize = 32;
constexpr Lanes kAllLanes = ~Lanes{0};

// A word is 32 bits of each lane. A 64-bit register is two consecutive words, the low one first.
// A narrower value lies in the low bits, and a predicate is 0 or 1.
struct alignas(64) Word {
  u32 lanes[kWarpSize];
};

// In an exact run each half of a word has a float64 shadow. A float's lies on its top half.
struct alignas(64) WordShadows {
  double halves[2][kWarpSize];
};

constexpr u64 kNoShadowBits = 0x7ff8'5ad0'0000'0001;
constexpr double kNoShadow = std::bit_cast<double>(kNoShadowBits);

inline bool is_shadow(double value) {
  return std::bit_cast<u64>(value) != kNoShadowBits;
}

// The state of an exact run, which only the handlers that compute look into.
struct ExactRun;

struct Registers {
  Word* words = nullptr;
  WordShadows* shadows = nullptr;  // These two are null except in an exact run.
  ExactRun* exact = nullptr;
  bool sums_as_the_card = false;  // Matrix products have an A100's own bits.
};

constexpr int kMostOperands = 24;

// `decode/program.py` fills this record, and must agree with it.
struct Instruction {
  u32 handler;     // Its place in the table.
  u32 index;       // Its place in the program.
  u32 guard;       // The word of its predicate.
  u32 flags;       // These are for the machine: see `program.h`.
  u32 mode;        // The decoder and the handler agree on the meaning of this and `immediate`.
  u32 wide;        // Bit n is set if operand n is two words.
  u32 predicates;  // Bit n is set if operand n is a predicate.
  u16 result_count;
  u16 source_count;
  s64 immediate;
  u32 operands[kMostOperands];  // The first word of each result, and then of each source.

  u32 result(int place = 0) const {
    return operands[place];
  }
  u32 source(int place) const {
    return operands[result_count + place];
  }
};

// A handler writes the given lanes of its results, and nothing else. It must accept any bits in
// any lane, because the machine also calls it on scrambled sources to see what a result depends on.
using Handler = void (*)(Registers&, const Instruction&, Lanes);

struct Handlers {
  Handler run;
  // If this is null, an exact run calls `run` and leaves the results with no shadows.
  Handler run_exactly = nullptr;
};

using HandlerTable = std::unordered_map<std::string, Handlers>;

void add_computing_handlers(HandlerTable& table);

inline bool has_lane(Lanes lanes, int lane) {
  return (lanes >> lane & 1) != 0;
}

inline int first_lane(Lanes lanes) {
  return std::countr_zero(lanes);
}

// `for (int lane : LanesOf(lanes))` visits the lanes of a set in rising order.
class LanesOf {
 public:
  explicit LanesOf(Lanes lanes) : rest_(lanes) {}
  LanesOf begin() const {
    return *this;
  }
  LanesOf end() const {
    return LanesOf(0);
  }
  int operator*() const {
    return first_lane(rest_);
  }
  void operator++() {
    rest_ &= rest_ - 1;
  }
  bool operator==(const LanesOf&) const = default;

 private:
  Lanes rest_;
};

// Reads one lane of the register that starts at `word`.
template <class T>
inline T get(const Word* word, int lane) {
  if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(word[0].lanes[lane] | u64{word[1].lanes[lane]} << 32);
  } else if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(word->lanes[lane]);
  } else {
    return static_cast<T>(word->lanes[lane]);
  }
}

// Writes one lane. A narrow integer is extended to the whole word, by its sign if it has one.
template <class T>
inline void put(Word* word, int lane, T value) {
  if constexpr (sizeof(T) == 8) {
    const u64 bits = std::bit_cast<u64>(value);
    word[0].lanes[lane] = static_cast<u32>(bits);
    word[1].lanes[lane] = static_cast<u32>(bits >> 32);
  } else if constexpr (std::is_same_v<T, float>) {
    word->lanes[lane] = std::bit_cast<u32>(value);
  } else {
    word->lanes[lane] = static_cast<u32>(value);
  }
}

// Copies the given lanes of a word, for a warp of which some lanes are inactive.
void blend_lanes(Word& to, const Word& from, Lanes lanes);

inline void copy_lanes(Word& to, const Word& from, Lanes lanes) {
  if (lanes == kAllLanes) {
    to = from;
  } else {
    blend_lanes(to, from, lanes);
  }
}

// Calls `compute(lane)` for all 32 lanes, which vectorises, and keeps the given ones. The result
// may be one of the sources.
template <class T, class Compute>
inline void fill(Word* result, Lanes lanes, Compute compute) {
  constexpr int kWords = sizeof(T) == 8 ? 2 : 1;
  Word values[kWords];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    put<T>(values, lane, compute(lane));
  }
  for (int word = 0; word < kWords; ++word) {
    copy_lanes(result[word], values[word], lanes);
  }
}

}  // namespace ptx
