// No handler says where its result's bits come from. This finds out by running it again with a bit
// of one half flipped: a half of the result that follows both an exponent bit and the lowest bit is
// that half, moved or rounded.
#include "bits.h"

#include <algorithm>

#include "../compute/lanewise.h"
#include "reading.h"

namespace ptx {
namespace {

constexpr int kMostRehearsedSources = 4;
constexpr u32 kExponentBit = 0x4000;
constexpr u32 kLowestBit = 0x0001;
constexpr u32 kBfloatStep = 0x1'0000;  // These two are in units of a float32's last bit.
constexpr u32 kTf32Step = 0x2000;

int words_of(const Instruction& instruction, int operand) {
  return 1 + (instruction.wide >> operand & 1);
}

Lanes lanes_with_shadows(const double* shadows) {
  return lanes_where([&](int lane) { return is_shadow(shadows[lane]); });
}

bool is_float32(u32 word, double shadow) {
  const double size = std::fabs(float_of(word));
  return std::fabs(size - std::fabs(shadow)) <= size * 0x1p-21;
}

// A copy of an instruction's operands, on which it can run again and again.
class Rehearsal {
 public:
  Rehearsal(Handler run, const Registers& registers, const Instruction& instruction)
      : run_(run), instruction_(instruction), result_words_(words_of(instruction, 0)) {
    instruction_.operands[0] = 0;
    for (int place = 0; place < instruction.source_count; ++place) {
      instruction_.operands[1 + place] = 2 + 2 * place;
      std::copy_n(registers.words + instruction.source(place), words_of(instruction, 1 + place),
                  words_ + 2 + 2 * place);
    }
    run_once();
    std::copy_n(words_, result_words_, result_);
  }

  const Word& result(int word) const {
    return result_[word];
  }

  // Flips `bit` in one half of a source, and sets `followed` to the lanes of each half of the
  // result in which the same bit flips. Returns the lanes in which anything changes.
  Lanes flip(int place, int half, u32 bit, Lanes* followed) {
    Word& source = words_[2 + 2 * place + half / 2];
    const Word before = source;
    for (u32& bits : source.lanes) {
      bits ^= bit << 16 * (half % 2);
    }
    run_once();
    source = before;
    Lanes changed = 0;
    for (int word = 0; word < result_words_; ++word) {
      const auto differing = [&](u32 mask) {
        return lanes_where([&](int lane) {
          return ((words_[word].lanes[lane] ^ result_[word].lanes[lane]) & mask) != 0;
        });
      };
      changed |= differing(~0u);
      followed[2 * word] = differing(bit);
      followed[2 * word + 1] = differing(bit << 16);
    }
    return changed;
  }

 private:
  void run_once() {
    Registers registers;
    registers.words = words_;
    run_(registers, instruction_, kAllLanes);
  }

  Handler run_;
  Instruction instruction_;
  int result_words_;
  Word words_[2 + 2 * kMostRehearsedSources];
  Word result_[2];
};

// One half of a source that has shadows.
struct SourceHalf {
  const Word& word;
  const WordShadows& shadows;
  int half;
};

// A float32 whose low bits are added to or cut off is being rounded in software. That is a site,
// which `values` pass. Returns the lanes that keep their shadows.
Lanes pass_software_rounding(ExactRun& run, const Instruction& instruction,
                             const SourceHalf& origin, const Word& result, int half, Lanes lanes,
                             Floats& values) {
  const Lanes packed = lanes_with_shadows(origin.shadows.halves[0]);
  Lanes rounded = 0;
  bool is_bfloat = false;
  for (int lane : LanesOf(origin.half == 1 ? lanes & ~packed : 0)) {
    const u32 before = origin.word.lanes[lane] & ~kSignBit;
    const u32 after = result.lanes[lane] << 16 * (1 - half) & ~kSignBit;
    const u32 change = std::max(before, after) - std::min(before, after);
    if (change > 1 && change <= kBfloatStep && is_float32(before, values.lanes[lane])) {
      rounded |= 1u << lane;
      is_bfloat |= change > kTf32Step || half == 0;
    }
  }
  if (rounded == 0) {
    return lanes;
  }
  if (run.is_literal != 0) {
    return lanes & ~rounded;
  }
  run.has_restored = 1;
  const Format format = is_bfloat ? Format::kBfloat : Format::kTf32;
  const Rounded kind = kind_of_result(run, instruction, Rounded::kCast, format);
  round_at_site(run, {line_of(run, instruction), kind, format}, lanes, values);
  return lanes;
}

// Moves the shadows of one half of a source into `found`, wherever the result has that half.
void follow_half(ExactRun& run, const Instruction& instruction, Rehearsal& rehearsal, int place,
                 int half, const SourceHalf& origin, Lanes lanes, WordShadows* found) {
  Lanes by_exponent[4];
  Lanes by_lowest[4];
  Lanes lost = lanes & rehearsal.flip(place, half, kExponentBit, by_exponent);
  if (lost == 0) {
    return;
  }
  rehearsal.flip(place, half, kLowestBit, by_lowest);
  const double* shadows = origin.shadows.halves[origin.half];
  for (int to = 0; to < 2 * words_of(instruction, 0); ++to) {
    if (const Lanes moved = lanes & by_exponent[to] & by_lowest[to]) {
      Floats values;
      std::copy_n(shadows, kWarpSize, values.lanes);
      const Lanes kept = pass_software_rounding(run, instruction, origin, rehearsal.result(to / 2),
                                                to % 2, moved, values);
      set_shadows(found[to / 2].halves[to % 2], values.lanes, kept);
      lost &= ~moved;
    }
  }
  // One lane with low bits shows that these are float32, though another's may happen to be zero.
  const Lanes packed = lanes_with_shadows(origin.shadows.halves[0]);
  const Lanes with_low_bits =
      lanes_where([&](int lane) { return origin.word.lanes[lane] & 0xffff; });
  if (origin.half == 1 && (lost & with_low_bits & ~packed) != 0) {
    run.has_lost_bits = 1;
    return;
  }
  for (int lane : LanesOf(lost)) {
    lose_shadow(run, line_of(run, instruction), origin.word.lanes[lane], origin.half,
                {origin.shadows.halves[0][lane], origin.shadows.halves[1][lane]});
  }
}

bool has_shadowed_source(const Registers& registers, const Instruction& instruction) {
  u64 differences = 0;
  for (int place = 0; place < instruction.source_count; ++place) {
    for (int word = 0; word < words_of(instruction, 1 + place); ++word) {
      for (const auto& half : registers.shadows[instruction.source(place) + word].halves) {
        for (double shadow : half) {
          differences |= std::bit_cast<u64>(shadow) ^ kNoShadowBits;
        }
      }
    }
  }
  return differences != 0;
}

}  // namespace

void set_shadows(double* to, const double* from, Lanes lanes) {
  if (lanes != kAllLanes) {
    for (int lane : LanesOf(lanes)) {
      to[lane] = from != nullptr ? from[lane] : kNoShadow;
    }
  } else if (from != nullptr) {
    std::memcpy(to, from, sizeof(Floats));
  } else {
    std::fill_n(to, kWarpSize, kNoShadow);
  }
}

void clear_result_shadows(Registers& registers, const Instruction& instruction, Lanes lanes) {
  for (int word = 0; word < words_of(instruction, 0); ++word) {
    for (double* half : registers.shadows[instruction.result() + word].halves) {
      set_shadows(half, nullptr, lanes);
    }
  }
}

void follow_floats(Handler run, Registers& registers, const Instruction& instruction, Lanes lanes) {
  if (instruction.source_count > kMostRehearsedSources ||
      !has_shadowed_source(registers, instruction)) {
    run(registers, instruction, lanes);
    clear_result_shadows(registers, instruction, lanes);
    return;
  }
  Rehearsal rehearsal(run, registers, instruction);
  WordShadows found[2];
  for (int half = 0; half < 2 * words_of(instruction, 0); ++half) {
    set_shadows(found[half / 2].halves[half % 2], nullptr, kAllLanes);
  }
  for (int place = 0; place < instruction.source_count; ++place) {
    for (int half = 0; half < 2 * words_of(instruction, 1 + place); ++half) {
      const u32 word = instruction.source(place) + half / 2;
      const SourceHalf origin = {registers.words[word], registers.shadows[word], half % 2};
      if (const Lanes shadowed = lanes & lanes_with_shadows(origin.shadows.halves[origin.half])) {
        follow_half(*registers.exact, instruction, rehearsal, place, half, origin, shadowed, found);
      }
    }
  }
  for (int word = 0; word < words_of(instruction, 0); ++word) {
    const u32 to = instruction.result() + word;
    copy_lanes(registers.words[to], rehearsal.result(word), lanes);
    for (int half = 0; half < 2; ++half) {
      set_shadows(registers.shadows[to].halves[half], found[word].halves[half], lanes);
    }
  }
}

ValueShadows shadows_in_lane(const Registers& registers, u32 word, int bytes, int lane) {
  ValueShadows shadows = {kNoShadow, kNoShadow, kNoShadow, kNoShadow};
  for (int half = 0; half < bytes / 2; ++half) {
    shadows[half] = registers.shadows[word + half / 2].halves[half % 2][lane];
  }
  return shadows;
}

int order_of_shadows(u64 bits, int halves, const ValueShadows& a, const ValueShadows& b) {
  for (int half = halves - 1; half >= 0; --half) {
    if (!(std::fabs(a[half]) < std::fabs(b[half]) || std::fabs(a[half]) > std::fabs(b[half]))) {
      continue;
    }
    for (Format format : {Format::kFloat32, Format::kHalf, Format::kBfloat}) {
      const int lowest = format == Format::kFloat32 ? half & ~1 : half;
      const double value = widen(format, bits >> 16 * lowest);
      if (agrees(value, a[half], format) && agrees(value, b[half], format)) {
        return std::fabs(a[half]) < std::fabs(b[half]) ? -1 : 1;
      }
    }
  }
  return 0;
}

void lose_shadow(ExactRun& run, u32 line, u32 word, int half, std::array<double, 2> shadows) {
  const double size = std::fabs(shadows[half]);
  const auto is_held_by = [&](Format format) {
    return size == widen(format, narrow(format, size));
  };
  if (half == 1 && !is_shadow(shadows[0]) && ((word & 0xffff) != 0 || is_float32(word, size))) {
    run.has_lost_bits = 1;
  } else if (!std::isnan(size) && !is_held_by(Format::kBfloat) && !is_held_by(Format::kHalf) &&
             run.narrow_loss == 0) {
    run.narrow_loss = 1 + line;
  }
}

}  // namespace ptx
