// The forms of `cvt`.
#include <algorithm>
#include <limits>

#include "floats.h"
#include "table.h"

namespace ptx {
namespace {

void round_to_whole(Direction direction, Floats& values) {
  const auto apply = [&](auto round) {
    for (double& value : values.lanes) {
      value = round(value);
    }
  };
  switch (direction) {
    case Direction::kToZero:
      return apply([](double value) { return std::trunc(value); });
    case Direction::kDown:
      return apply([](double value) { return std::floor(value); });
    case Direction::kUp:
      return apply([](double value) { return std::ceil(value); });
    default:
      return apply([](double value) { return std::rint(value); });
  }
}

// A pair is made of one register that holds two floats, or of two registers, the high one first.
template <bool kToWhole>
void convert_float(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Execution execution{registers, instruction, lanes};
  const FloatMode mode = float_mode(instruction);
  const bool may_round = mode.result != mode.source && mode.source != Format::kE4m3 &&
                         mode.source != Format::kE5m2 &&
                         !(mode.result == Format::kFloat32 && is_16_bit(mode.source));
  const bool has_two_sources = instruction.source_count == 2;
  Floats values[2];
  for (int part = 0; part < mode.parts(); ++part) {
    execution.read(has_two_sources ? 1 - part : 0, mode.source, has_two_sources ? 0 : part,
                   mode.has(kFlushesSources), values[part]);
    if (kToWhole) {
      round_to_whole(mode.direction, values[part]);
    }
    clamp_result(mode, execution.is_exact(), values[part]);
    if (may_round) {
      // A value is narrowed to tf32 only for a matrix product.
      const Rounded kind = mode.result == Format::kTf32 ? Rounded::kOperand : Rounded::kCast;
      execution.pass_result_site(kind, mode.result, values[part]);
    }
  }
  execution.write(0, mode.result, mode.direction, std::span(values).first(mode.parts()));
}

// What is out of range saturates. NaN gives 0, or the top bit alone if either type has 64 bits.
template <class T>
void convert_to_integer(Registers& registers, const Instruction& instruction, Lanes lanes) {
  using Limits = std::numeric_limits<T>;
  constexpr double kBeyond = 2.0 * static_cast<double>(Limits::max() / 2 + 1);
  constexpr T kTopBit = std::is_signed_v<T> ? Limits::min() : Limits::max() / 2 + 1;
  const FloatMode mode = float_mode(instruction);
  const T of_nan = sizeof(T) == 8 || mode.source == Format::kFloat64 ? kTopBit : 0;
  Floats values;
  Execution{registers, instruction, lanes}.read(0, mode.source, 0, mode.has(kFlushesSources),
                                                values);
  round_to_whole(mode.direction, values);
  fill<T>(registers.words + instruction.result(), lanes, [&](int lane) -> T {
    const double value = values.lanes[lane];
    if (value != value) {
      return of_nan;
    }
    return value >= kBeyond ? Limits::max()
                            : static_cast<T>(std::max<double>(value, Limits::min()));
  });
  if (registers.exact != nullptr) {
    clear_result_shadows(registers, instruction, lanes);
  }
}

// For a narrower format, an inexact value is made odd, so that narrowing it rounds correctly.
double from_64_bits(__int128 value, FloatMode mode) {
  const double nearest = static_cast<double>(value);
  const __int128 whole = static_cast<__int128>(nearest);
  if (whole == value) {
    return nearest;
  }
  const double other = std::nextafter(nearest, whole < value ? 0x1p70 : -0x1p70);
  if (mode.result != Format::kFloat64) {
    return (std::bit_cast<u64>(nearest) & 1) != 0 ? nearest : other;
  }
  if (mode.direction == Direction::kNearest) {
    return nearest;
  }
  const bool goes_up =
      mode.direction == Direction::kUp || (mode.direction == Direction::kToZero && value < 0);
  return goes_up ? std::max(nearest, other) : std::min(nearest, other);
}

template <class T>
void convert_from_integer(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Execution execution{registers, instruction, lanes};
  const FloatMode mode = float_mode(instruction);
  const Word* source = registers.words + instruction.source(0);
  Floats values;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if constexpr (sizeof(T) == 8) {
      values.lanes[lane] = from_64_bits(get<T>(source, lane), mode);
    } else {
      values.lanes[lane] = get<T>(source, lane);
    }
  }
  clamp_result(mode, execution.is_exact(), values);
  execution.pass_site(Rounded::kCast, mode.result, values);
  execution.write(0, mode.result, mode.direction, {&values, 1});
}

// A conversion between integers is a truncation to the narrower type, or an extension from it.
template <class T>
void add_conversions_of_integer(HandlerTable& table) {
  const std::string type = suffix_of<T>();
  table["float.to" + type] = for_both_runs(convert_to_integer<T>);
  table["float.from" + type] = for_both_runs(convert_from_integer<T>);
  table["extend.64" + type] = on_bits([](T a) { return static_cast<u64>(a); });
  if constexpr (sizeof(T) < 8) {
    table["extend.32" + type] = on_bits([](T a) { return static_cast<u32>(a); });
  }
}

// Quicker handlers for the usual conversions of one 16-bit format.
template <float kWiden(u32), u32 kNarrow(float)>
void add_for_16_bits(HandlerTable& table, const std::string& type) {
  const Handler exact = convert_float<false>;
  table["cvt.f32." + type] = {lanewise([](u32 a) { return kWiden(a); }), exact};
  table["cvt." + type + ".f32"] = {lanewise([](float a) { return kNarrow(a); }), exact};
  table["cvt." + type + "x2.f32"] = {
      lanewise([](float high, float low) { return kNarrow(high) << 16 | kNarrow(low); }), exact};
}

}  // namespace

void add_conversion_handlers(HandlerTable& table) {
  table["float.cvt"] = for_both_runs(convert_float<false>);
  table["float.round"] = for_both_runs(convert_float<true>);
  add_for_16_bits<half_to_float, float_to_half>(table, "f16");
  add_for_16_bits<bfloat_to_float, float_to_bfloat>(table, "bf16");
  add_conversions_of_integer<u8>(table);
  add_conversions_of_integer<s8>(table);
  add_conversions_of_integer<u16>(table);
  add_conversions_of_integer<s16>(table);
  add_conversions_of_integer<u32>(table);
  add_conversions_of_integer<s32>(table);
  add_conversions_of_integer<u64>(table);
  add_conversions_of_integer<s64>(table);
}

}  // namespace ptx
