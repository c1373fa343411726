#include "memory.h"

#include "../updates.h"
#include "bits.h"
#include "reading.h"

namespace ptx {
namespace {

constexpr Lanes kFirstLane = 1;
constexpr ValueShadows kNoShadows = {kNoShadow, kNoShadow, kNoShadow, kNoShadow};

// One lane's value of up to 64 bits.
struct ShadowedValue {
  u64 bits;
  ValueShadows shadows;
};

void lose_half(ExactRun& run, u32 line, const ShadowedValue& value, u32 half) {
  if (is_shadow(value.shadows[half])) {
    const u32 low = half & ~1u;
    lose_shadow(run, line, static_cast<u32>(value.bits >> 16 * low), half % 2,
                {value.shadows[low], value.shadows[low + 1]});
  }
}

double float_in(ExactRun& run, u32 line, Format format, const ShadowedValue& value, u32 half) {
  Floats values = {{widen(format, is_16_bit(format) ? value.bits >> 16 * half : value.bits)}};
  const Floats shadows = {{value.shadows[half]}};
  take_shadows(run, line, format, shadows.lanes, kFirstLane, values);
  return values.lanes[0];
}

ShadowedValue updated_floats(ExactRun& run, u32 line, u32 mode, const ShadowedValue& old,
                             const ShadowedValue& operand) {
  const bool is_narrow = operand_of(mode) != kFloat32;
  const Format narrow_format = operand_of(mode) == kHalf ? Format::kHalf : Format::kBfloat;
  const Format format = is_narrow ? narrow_format : Format::kFloat32;
  ShadowedValue result = {0, kNoShadows};
  for (u32 half = is_narrow ? 0 : 1; half < element_bytes(mode) / 2; ++half) {
    Floats values = {{combine_floats(update_of(mode), float_in(run, line, format, old, half),
                                     float_in(run, line, format, operand, half))}};
    if (update_of(mode) == kAdd) {
      const Rounded kind = is_narrow ? Rounded::kAccumulator : Rounded::kResult;
      round_at_site(run, {line, kind, format}, kFirstLane, values);
    }
    result.shadows[half] = values.lanes[0];
    result.bits |= narrow(format, values.lanes[0]) << (is_narrow ? 16 * half : 0);
  }
  return result;
}

}  // namespace

void store_shadow(Warp& warp, const Instruction& instruction, const Area& area, u64 offset,
                  u32 word, u32 half, int lane) {
  const auto& halves = warp.shadows[word].halves;
  if (double* shadow = shadow_at(area, offset)) {
    *shadow = halves[half][lane];
  } else if (is_shadow(halves[half][lane])) {
    lose_shadow(*warp.exact, line_of(*warp.exact, instruction), warp.words[word].lanes[lane], half,
                {halves[0][lane], halves[1][lane]});
  }
}

u64 update_shadows(Warp& warp, const Instruction& instruction, const Target& target, int lane,
                   u64 old_bits, u64 bits) {
  ExactRun& run = *warp.exact;
  const u32 line = line_of(run, instruction);
  const u32 halves = target.bytes / 2;
  const auto in_memory = [&](u32 half) {
    return shadow_at(*target.area, target.offsets[lane] + 2 * half + 1);
  };
  const auto source = [&](int place) {
    const u32 word = instruction.source(place);
    return ShadowedValue{get<u64>(warp.words + word, lane) & ~u64{0} >> (64 - 16 * halves),
                         shadows_in_lane(warp, word, target.bytes, lane)};
  };
  ShadowedValue old = {old_bits, kNoShadows};
  for (u32 half = 0; half < halves; ++half) {
    old.shadows[half] = in_memory(half) != nullptr ? *in_memory(half) : kNoShadow;
  }
  const ShadowedValue operand = source(2);
  const bool is_tied = operand.bits == old.bits;
  const int order = is_tied ? order_of_shadows(old.bits, halves, operand.shadows, old.shadows) : 0;
  const Update update = update_of(instruction.mode);
  ShadowedValue result = {bits, old.shadows};
  if (operand_of(instruction.mode) == kFloat64) {
    result.shadows = kNoShadows;
  } else if (operand_of(instruction.mode) != kInteger) {
    result = updated_floats(run, line, instruction.mode, old, operand);
  } else if (update == kCompareAndSwap) {
    result = is_tied && order == 0 ? source(3) : old;
  } else if (update == kMin || update == kMax) {
    const bool wins = is_tied ? order == (update == kMin ? -1 : 1) : bits == operand.bits;
    result = wins ? operand : old;
  } else if (update == kExchange) {
    result = operand;
  } else {
    for (u32 half = 0; half < halves; ++half) {
      lose_half(run, line, operand, half);
    }
  }
  for (u32 half = 0; half < halves; ++half) {
    if (double* shadow = in_memory(half)) {
      *shadow = result.shadows[half];
    } else {
      lose_half(run, line, result, half);
    }
  }
  for (u32 half = 0; instruction.result_count == 1 && half < std::max(halves, 2u); ++half) {
    warp.shadows[instruction.result() + half / 2].halves[half % 2][lane] = old.shadows[half];
  }
  return result.bits;
}

}  // namespace ptx
