// Follows unknown and wrapped values through the instructions that compute.
#include <algorithm>
#include <cstdlib>

#include "surveyor.h"

namespace ptx {
namespace {

// Bits that are no further below zero are taken for a negative number. Lower ones may as well be a
// large unsigned one.
constexpr s64 kLeastPlainlyNegative = -(1 << 24);
// A larger value is no index into any card's memory, but a pointer or a hash.
constexpr s64 kLargestIndex = s64{1} << 44;
constexpr s64 kLargestTrueValue = s64{1} << 62;
constexpr u32 kLeastHash = 1 << 16;  // A smaller scrambled value is a swizzled index.
constexpr double kInt32Max = 0x7fff'ffff;
constexpr s64 kUint32Max = 0xffff'ffff;

bool is_wide(const Instruction& instruction, int operand) {
  return has_lane(instruction.wide, operand);
}

bool is_arithmetic(Role role) {
  return role >= Role::kCopy && role <= Role::kSelection;
}

bool reads_sign(Role role) {
  return role == Role::kReadsSigned || role == Role::kReadsUnsigned;
}

}  // namespace

Doubt Surveyor::doubt_of(const Instruction& instruction, int place, int lane) const {
  const u32 word = instruction.source(place);
  const u32 last = word + is_wide(instruction, instruction.result_count + place);
  return std::max(facts_[word].doubt(lane), facts_[last].doubt(lane));
}

// Returns false if the value could be a signed or an unsigned one.
bool Surveyor::true_value(u32 word, int lane, s64& value) const {
  const WordFacts& facts = facts_[word];
  if (has_lane(facts.tracked, lane)) {
    value = facts.true_values[lane];
    return true;
  }
  value = has_lane(facts.doubted, lane) ? 0 : get<s32>(warp_->words + word, lane);
  return value >= kLeastPlainlyNegative;
}

// Unsigned arithmetic may wrap on purpose. It is taken for an index if a tensor is that large.
Doubt Surveyor::read_with_sign(const Instruction& instruction, int place, int lane,
                               bool is_signed) {
  const WordFacts& facts = facts_[instruction.source(place)];
  if (!has_lane(facts.tracked, lane)) {
    return 0;
  }
  const s64 value = facts.true_values[lane];
  const bool is_index = value <= 2 * static_cast<s64>(plan_.largest_bytes);
  if (is_signed ? fits_int32(value) : value <= kUint32Max || !is_index) {
    if (is_signed || is_index) {
      int32_share_ = std::max(int32_share_, value / (is_signed ? kInt32Max : kUint32Max));
    }
    return 0;
  }
  examples_.try_emplace(facts.culprits[lane], value);
  return kWrapped | facts.culprits[lane];
}

Doubt Surveyor::doubt_of_unknown(const Instruction& instruction) const {
  const bool loads_product = (plan_.steps[instruction.index].flags & kLoadsProduct) != 0;
  return loads_product ? kProductOfUnknown | instruction.index : kUnknown;
}

Doubt Surveyor::doubt_of_result(const Instruction& instruction, int lane) {
  const Role role = plan_.steps[instruction.index].role;
  const auto bits = [&](int place) { return warp_->words[instruction.source(place)].lanes[lane]; };
  if (role == Role::kUnknowable) {
    return doubt_of_unknown(instruction);
  }
  if (role == Role::kDivisorTest) {
    const Word* divisor = warp_->words + instruction.source(0);
    const bool is_zero = (get<u64>(divisor, lane) << (64 - instruction.mode)) == 0;
    return std::max<Doubt>(facts_[instruction.result()].doubt(lane), is_zero ? kUnknown : 0);
  }
  if (role == Role::kSelection && doubt_of(instruction, 2, lane) == 0) {
    return doubt_of(instruction, bits(2) != 0 ? 0 : 1, lane);
  }
  Doubt gravest = 0;
  for (int place = 0; place < instruction.source_count; ++place) {
    Doubt doubt = doubt_of(instruction, place, lane);
    if (doubt == 0 && role == (bits(place) != 0 ? Role::kEither : Role::kBoth)) {
      return 0;  // This predicate decides, whatever the other is.
    }
    if (role >= Role::kModular && role <= Role::kUnsignedPart) {
      doubt = doubt < kWrapped ? std::min(doubt, kUnknown) : 0;
    } else if (reads_sign(role)) {
      // A shift of 64 bits has this role if it extends the sign of its low word.
      doubt = std::max(doubt, read_with_sign(instruction, place, lane, role == Role::kReadsSigned));
    }
    const bool is_factor = role == Role::kLeftShift || (role == Role::kProduct && place < 2);
    if (is_factor && doubt == kUnknown) {
      doubt = kProductOfUnknown | instruction.index;
    }
    gravest = std::max(gravest, doubt);
  }
  return gravest;
}

// Returns false if the result has no true value other than its bits.
bool Surveyor::true_result(const Instruction& instruction, int lane, s64& value,
                           u32& culprit) const {
  const Role role = plan_.steps[instruction.index].role;
  if (!is_arithmetic(role)) {
    return false;
  }
  const auto bits = [&](int place) { return warp_->words[instruction.source(place)].lanes[lane]; };
  int first = 0;
  int count = instruction.source_count;
  if (role == Role::kSelection) {
    first = bits(2) != 0 ? 0 : 1;
  }
  if (role == Role::kSelection || role == Role::kAligning) {
    count = 1;
  }
  s64 terms[3] = {};
  culprit = instruction.index;
  for (int at = 0; at < count; ++at) {
    const u32 word = instruction.source(first + at);
    if (!true_value(word, lane, terms[at])) {
      return false;
    }
    if (!fits_int32(terms[at])) {
      culprit = facts_[word].culprits[lane];
    }
  }
  __int128 result = terms[0];
  if (role == Role::kSum || (role == Role::kUnion && (bits(0) & bits(1)) == 0)) {
    result += terms[1];
  } else if (role == Role::kDifference && doubt_of(instruction, 1, lane) == 0) {
    result -= terms[1];
  } else if (role == Role::kProduct) {
    result = result * terms[1] + terms[2];
  } else if (role == Role::kLeftShift && bits(1) < 32) {
    result *= s64{1} << bits(1);
  } else if (role == Role::kAligning) {
    result &= static_cast<s32>(bits(1));
  } else if (role == Role::kCopy || role == Role::kSelection) {
    value = terms[0];
    return has_lane(facts_[instruction.source(first)].tracked, lane);
  } else {
    return false;
  }
  value = static_cast<s64>(std::clamp<__int128>(result, -kLargestTrueValue, kLargestTrueValue));
  return true;
}

// A lane that has got the bits of a value beyond int32 from another lane gets that value too.
Lanes Surveyor::pass_on_true_values(const Instruction& instruction, const Word& before, Lanes lanes,
                                    s64* values, u32* culprits) const {
  const WordFacts& facts = facts_[instruction.source(0)];
  const Word& after = warp_->words[instruction.result()];
  Lanes tracked = 0;
  for (int from : LanesOf(facts.tracked & lanes)) {
    for (int to : LanesOf(fits_int32(facts.true_values[from]) ? 0 : lanes)) {
      if (after.lanes[to] == before.lanes[from]) {
        values[to] = facts.true_values[from];
        culprits[to] = facts.culprits[from];
        tracked |= lane_bit(to);
      }
    }
  }
  return tracked;
}

Lanes Surveyor::hashed_sources(const Instruction& instruction) const {
  Lanes hashed = 0;
  for (int place = 0; place < instruction.source_count; ++place) {
    hashed |= facts_[instruction.source(place)].hashed;
  }
  return hashed;
}

void Surveyor::set_doubts(const Instruction& instruction, int lane, Doubt doubt) {
  for (int place = 0; place < instruction.result_count; ++place) {
    const u32 first = instruction.result(place);
    for (u32 word = first; word <= first + is_wide(instruction, place); ++word) {
      facts_[word].set_doubt(lane, doubt);
      facts_[word].tracked &= ~lane_bit(lane);
      facts_[word].hashed &= ~lane_bit(lane);
    }
  }
}

void Surveyor::perform(const Instruction& instruction, Lanes lanes) {
  const Operation& operation = launch_.operations[instruction.handler];
  const Role role = plan_.steps[instruction.index].role;
  if (role == Role::kUnknowable) {
    for (int place = 0; place < instruction.result_count; ++place) {
      Word* result = warp_->words + instruction.result(place);
      copy_lanes(result[0], Word{}, lanes);
      copy_lanes(result[is_wide(instruction, place)], Word{}, lanes);
    }
  } else if (operation.compute.run != nullptr) {
    operation.compute.run(*warp_, instruction, lanes);
  } else if (operation.collective != nullptr) {
    Meeting meeting{lanes, {}};
    std::fill_n(meeting.at, kWarpSize, &instruction);
    operation.collective(*warp_, meeting);
  } else if (operation.control == Control::kActiveMask) {
    fill<u32>(warp_->words + instruction.result(), lanes, [&](int) { return lanes; });
  } else if (role != Role::kDivisorTest) {
    operation.effect(*warp_, instruction, lanes);
  }
}

void Surveyor::compute(const Instruction& instruction, Lanes lanes, Lanes unsure) {
  const StepPlan& step = plan_.steps[instruction.index];
  Doubt doubts[kWarpSize];
  s64 values[kWarpSize];
  u32 culprits[kWarpSize];
  Lanes tracked = 0;
  Doubt gravest = 0;
  for (int lane : LanesOf(lanes)) {
    const Doubt of_guard = has_lane(unsure, lane) ? facts_[instruction.guard].doubt(lane) : 0;
    doubts[lane] = std::max(doubt_of_result(instruction, lane), of_guard);
    gravest = std::max(gravest, doubts[lane]);
    tracked |= true_result(instruction, lane, values[lane], culprits[lane]) ? lane_bit(lane) : 0;
  }
  if (step.comparison != 0) {
    note_comparison(instruction, lanes);
  }
  if (step.role == Role::kUnsignedPart) {
    facts_[instruction.source(0)].tracked &= ~lanes;
  }
  Lanes hashed = is_arithmetic(step.role) ? hashed_sources(instruction) & lanes : 0;
  const bool crosses_lanes = launch_.operations[instruction.handler].collective != nullptr;
  if (crosses_lanes) {
    const Word before = warp_->words[instruction.source(0)];
    perform(instruction, lanes);
    tracked = pass_on_true_values(instruction, before, lanes, values, culprits);
  } else {
    perform(instruction, lanes);
  }
  const u32 word = instruction.result();
  if (step.role == Role::kScrambling) {
    const Word& result = warp_->words[word];
    hashed = lanes & lanes_where([&](int lane) { return result.lanes[lane] >= kLeastHash; });
  }
  if (crosses_lanes && (warp_->marked[word] != 0 || lanes != warp_->live)) {
    gravest = std::max(gravest, kUnknown);  // Lanes that are elsewhere may take part.
    warp_->marked[word] = 0;
  }
  for (int lane : LanesOf(lanes)) {
    set_doubts(instruction, lane, crosses_lanes ? gravest : doubts[lane]);
    if (is_wide(instruction, 0) && doubts[lane] == 0) {
      // The low word may be read alone, by a conversion to int.
      values[lane] = get<s64>(warp_->words + word, lane);
      culprits[lane] = instruction.index;
      const bool is_index = -kLargestIndex < values[lane] && values[lane] < kLargestIndex;
      tracked |= is_index ? lane_bit(lane) : 0;
    }
  }
  for (int lane : LanesOf(tracked)) {
    facts_[word].true_values[lane] = values[lane];
    facts_[word].culprits[lane] = culprits[lane];
  }
  facts_[word].tracked |= tracked & ~hashed;
  facts_[word].hashed |= hashed;
}

// After a guess the real warp may never get here. If all tensors are small, a right one cannot.
void Surveyor::require_no_wrap(Doubt doubt, const Instruction& user, int lane, Use use,
                               u32 region) {
  if (doubt >= kWrapped && (!has_guessed_ || plan_.has_huge_tensor != 0)) {
    const u32 culprit = instruction_of(doubt);
    throw Overflow{1, culprit, actor_of(*warp_, user, lane), use, region, examples_[culprit]};
  }
}

}  // namespace ptx
