#include "marks.h"

#include "machine.h"

namespace ptx {
namespace {

// Beyond this many causes in all resident blocks, an instruction's first one stands for its others.
constexpr u64 kMostCauses = 1 << 18;

// A round puts one of these in each marked byte. They give zero, NaN, and the largest and smallest
// values of every type.
constexpr u32 kFillers[] = {0x00, 0xff, 0x7b, 0xfb, 0x7f, 0x80};
enum Round { kInverted, kRandom, kRandomAgain, kLikeNeighbour, kFirstFiller };
constexpr int kRounds = kFirstFiller + std::size(kFillers);

u32 bits_of_bytes(u32 bytes) {
  return ((bytes & kMarkedBytes) * 0x0020'4081 & 0x0101'0101) * 0xff;
}

u32 bytes_of_bits(u32 bits) {
  u32 bytes = 0;
  for (int byte = 0; byte < 4; ++byte) {
    bytes |= static_cast<u32>((bits >> 8 * byte & 0xff) != 0) << byte;
  }
  return bytes;
}

// Finds the bytes of an instruction's results that depend on marked bytes, by running its handler
// on copies of its operands. Operand n has the words 2n and 2n + 1 here.
class Dependence {
 public:
  Dependence(const Warp& warp, const Instruction& instruction, Lanes lanes)
      : warp_(warp), original_(instruction), copy_(instruction), lanes_(lanes) {
    const int operands = instruction.result_count + instruction.source_count;
    for (int operand = 0; operand < operands; ++operand) {
      copy_.operands[operand] = 2 * operand;
      for (int half = 0; half < 2; ++half) {
        const int place = 2 * operand + half;
        const bool exists = half == 0 || has_lane(instruction.wide, operand);
        words_[place] = exists ? warp.words[word_at(place)] : Word{};
        if (exists && operand < instruction.result_count) {
          results_[result_count_++] = place;
          bits_[place] = Word{};
        } else if (exists) {
          take_marks(place);
        }
      }
    }
  }

  void probe(Handler run, Lanes suspect) {
    Registers registers = warp_;
    registers.words = words_;
    run(registers, copy_, lanes_);
    Word expected[2 * kMostOperands];
    for (int at = 0; at < result_count_; ++at) {
      expected[at] = words_[results_[at]];
    }
    for (int round = 0; round < kRounds && (suspect & ~wholly_marked()) != 0; ++round) {
      for (int at = 0; at < marked_count_; ++at) {
        disturb(marked_[at], round);
      }
      run(registers, copy_, lanes_);
      for (int at = 0; at < result_count_; ++at) {
        const int place = results_[at];
        for (int lane = 0; lane < kWarpSize; ++lane) {
          bits_[place].lanes[lane] |= words_[place].lanes[lane] ^ expected[at].lanes[lane];
        }
      }
    }
  }

  void mark_results(Warp& warp) const {
    for (int at = 0; at < result_count_; ++at) {
      const int place = results_[at];
      warp.marked[word_at(place)] &= ~lanes_;
      for (int lane : LanesOf(nonzero_lanes(bits_[place]) & lanes_)) {
        const Mark cause = causes_[lane] != 0 ? causes_[lane] : any_cause_;
        set_mark(warp, word_at(place), lane,
                 on_bytes(cause, bytes_of_bits(bits_[place].lanes[lane])));
      }
    }
  }

 private:
  u32 word_at(int place) const {
    return original_.operands[place / 2] + place % 2;
  }

  bool is_predicate(int place) const {
    return has_lane(original_.predicates, place / 2);
  }

  void take_marks(int place) {
    const Lanes marked = warp_.marked[word_at(place)] & lanes_;
    if (marked == 0) {
      return;
    }
    marked_[marked_count_++] = place;
    bits_[place] = Word{};
    for (int lane : LanesOf(marked)) {
      any_cause_ = mark_of(warp_, original_, word_at(place), lane);
      bits_[place].lanes[lane] = is_predicate(place) ? 1 : bits_of_bytes(any_cause_);
      if (causes_[lane] == 0) {
        causes_[lane] = any_cause_;
      }
    }
  }

  void disturb(int place, int round) {
    const u32 word = word_at(place);
    const Word& real = warp_.words[word];
    // Equality with the neighbouring source is what no other round would hit on.
    const int neighbour = (place / 2 - original_.result_count) ^ 1;
    Word other;
    if (round >= kFirstFiller) {
      fill<u32>(&other, kAllLanes,
                [&](int) { return kFillers[round - kFirstFiller] * 0x0101'0101; });
    } else if (round == kInverted) {
      fill<u32>(&other, kAllLanes, [&](int lane) { return ~real.lanes[lane]; });
    } else if (round == kLikeNeighbour && neighbour < original_.source_count) {
      other = warp_.words[original_.source(neighbour) + place % 2];
    } else {
      const u32 seed = static_cast<u32>(scramble(u64{word} << 8 | round));
      fill<u32>(&other, kAllLanes, [&](int lane) { return std::rotl(seed, lane); });
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const u32 bits = bits_[place].lanes[lane];
      words_[place].lanes[lane] = (real.lanes[lane] & ~bits) | (other.lanes[lane] & bits);
    }
  }

  Lanes wholly_marked() const {
    Lanes whole = kAllLanes;
    for (int at = 0; at < result_count_; ++at) {
      const Word& bits = bits_[results_[at]];
      if (is_predicate(results_[at])) {
        whole &= nonzero_lanes(bits);
      } else {
        whole &= lanes_where([&](int lane) {
          const u32 moved = bits.lanes[lane];
          return ((moved - 0x0101'0101) & ~moved & 0x8080'8080) == 0;  // No byte of it is zero.
        });
      }
    }
    return whole;
  }

  const Warp& warp_;
  const Instruction& original_;
  Instruction copy_;
  Lanes lanes_;
  Word words_[2 * kMostOperands];
  Word bits_[2 * kMostOperands];  // The marked bits of a source, or those of a result that moved.
  int results_[2 * kMostOperands];
  int result_count_ = 0;
  int marked_[2 * kMostOperands];
  int marked_count_ = 0;
  Mark causes_[kWarpSize] = {};
  Mark any_cause_ = 0;
};

}  // namespace

Mark explain(Warp& warp, const Fault& cause) {
  if (warp.exact != nullptr) {
    return 0;
  }
  Block& block = warp.block;
  u32 number = static_cast<u32>(block.causes.size());
  if (warp.launch.pass.cause_count >= kMostCauses) {
    const u64 key = u64{cause.actor.instruction} << 8 | cause.problem;
    number = block.first_causes.try_emplace(key, number).first->second;
  }
  if (number == block.causes.size()) {
    block.causes.push_back(cause);
    ++warp.launch.pass.cause_count;
  }
  return make_mark(kExplained, number);
}

Mark mark_of(const Warp& warp, const Instruction& reader, u32 word, int lane) {
  if (!has_lane(warp.marked[word], lane)) {
    return 0;
  }
  if (has_lane(warp.explained[word], lane)) {
    return warp.marks[word].lanes[lane];
  }
  return make_mark(kNeverSet, reader.index);
}

void set_mark(Warp& warp, u32 word, int lane, Mark mark) {
  if (mark == 0) {
    warp.marked[word] &= ~lane_bit(lane);
    return;
  }
  warp.marked[word] |= lane_bit(lane);
  warp.explained[word] |= lane_bit(lane);
  warp.marks[word].lanes[lane] = mark;
}

void report_use(Warp& warp, const Instruction& user, int lane, Mark mark, Use use) {
  Fault fault = fault_of(kUnsetRegister, warp, user, lane);
  if (kind_of(mark) == kExplained) {
    fault = warp.block.causes[number_of(mark)];
  } else {
    fault.actor.instruction = number_of(mark);
  }
  fault.use = use;
  fault.used_at = user.index;
  warp.launch.report(fault);
}

void require_unmarked(Warp& warp, const Instruction& user, u32 word, Lanes lanes, Use use) {
  for (int lane : LanesOf(warp.marked[word] & lanes)) {
    report_use(warp, user, lane, mark_of(warp, user, word, lane), use);
  }
}

void compute_marked(Warp& warp, const Instruction& instruction, Lanes lanes, Lanes suspect,
                    Handler run) {
  Dependence dependence(warp, instruction, lanes);
  const bool crosses_lanes = (instruction.flags & kWholeWarp) != 0;
  dependence.probe(run, crosses_lanes ? lanes : suspect);
  run(warp, instruction, lanes);
  dependence.mark_results(warp);
}

}  // namespace ptx
