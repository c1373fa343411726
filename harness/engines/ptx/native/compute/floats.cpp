#include "floats.h"

#include <algorithm>
#include <cfenv>

#include "../exact/reading.h"

namespace ptx {
namespace {

constexpr int kMostSources = 3;

void flush(Format format, Floats& values) {
  const double least = least_normal(format);
  for (double& value : values.lanes) {
    value = std::fabs(value) < least ? std::copysign(0.0, value) : value;
  }
}

// Rounding twice in one direction is rounding once, so float64 arithmetic serves every format.
void compute_in_direction(FloatOperation operation, const Floats* sources,
                          const Execution& execution, Direction direction, Floats& result) {
  if (direction == Direction::kNearest) {
    operation(sources, execution, result);
    return;
  }
  std::fesetround(direction == Direction::kToZero ? FE_TOWARDZERO
                  : direction == Direction::kDown ? FE_DOWNWARD
                                                  : FE_UPWARD);
  operation(sources, execution, result);
  std::fesetround(FE_TONEAREST);
}

// Adding about 2^23 or 1.5 * 2^23 to a float32 is a way to round it to a whole number.
bool is_magic_addend(double value) {
  const double size = std::fabs(value);
  const bool is_near = std::fabs(size - 0x1.8p23) <= 0x1p10 || std::fabs(size - 0x1p23) <= 0x1p10;
  return is_near && size == std::floor(size);
}

bool rounds_on_purpose(Arithmetic arithmetic, const Floats* sources, int lane) {
  if (arithmetic == Arithmetic::kSum) {
    return is_magic_addend(sources[0].lanes[lane]) || is_magic_addend(sources[1].lanes[lane]);
  }
  return arithmetic == Arithmetic::kProductAndSum && is_magic_addend(sources[2].lanes[lane]);
}

void compute_exactly(FloatOperation operation, Arithmetic arithmetic, const Execution& execution,
                     Floats* sources, Floats& result) {
  const FloatMode mode = float_mode(execution.instruction);
  const bool multiplies =
      arithmetic == Arithmetic::kProduct || arithmetic == Arithmetic::kProductAndSum;
  if (multiplies && has_role(*execution.registers.exact, execution.instruction, kIsSummed)) {
    execution.pass_site(Rounded::kOperand, mode.source, sources[0]);
    execution.pass_site(Rounded::kOperand, mode.source, sources[1]);
  }
  const bool is_wide = mode.result == Format::kFloat64;
  compute_in_direction(operation, sources, execution,
                       is_wide ? mode.direction : Direction::kNearest, result);
  if (mode.result == Format::kFloat32 &&
      rounds_on_purpose(arithmetic, sources, first_lane(execution.lanes))) {
    for (double& value : result.lanes) {
      value = widen(mode.result, narrow(mode.result, value, mode.direction));
    }
  } else if (arithmetic != Arithmetic::kLossless) {
    execution.pass_result_site(Rounded::kResult, mode.result, result);
  }
}

}  // namespace

void Execution::read(int place, Format format, int part, bool flushes, Floats& values) const {
  const u32 word = instruction.source(place);
  if (is_exact() && format == Format::kTf32) {
    format = Format::kFloat32;
  }
  widen_lanes(registers.words + word, format, part, values);
  if (!is_exact()) {
    if (flushes) {
      flush(format, values);
    }
  } else if (has_shadows(format)) {
    const double* shadows = registers.shadows[word].halves[is_16_bit(format) ? part : 1];
    take_shadows(*registers.exact, line_of(*registers.exact, instruction), format, shadows, lanes,
                 values);
  }
}

void Execution::pass_site(Rounded kind, Format format, Floats& values) const {
  if (is_exact() && has_shadows(format)) {
    ExactRun& run = *registers.exact;
    round_at_site(run, {line_of(run, instruction), kind, format}, lanes, values);
  }
}

void Execution::pass_result_site(Rounded kind, Format format, Floats& values) const {
  if (is_exact()) {
    pass_site(kind_of_result(*registers.exact, instruction, kind, format), format, values);
  }
}

void Execution::write(int place, Format format, Direction direction,
                      std::span<const Floats> parts) const {
  const u32 word = instruction.result(place);
  const bool keeps_shadows = is_exact() && has_shadows(format);
  if (keeps_shadows) {
    format = format == Format::kTf32 ? Format::kFloat32 : format;
    direction = Direction::kNearest;
  }
  Word bits[2];
  narrow_lanes(parts[0], format, direction, bits);
  if (parts.size() == 2 && format != Format::kFloat64) {
    narrow_lanes(parts[1], format, direction, bits + 1);
    const int shift = is_16_bit(format) ? 16 : 8;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      bits[0].lanes[lane] |= bits[1].lanes[lane] << shift;
    }
  }
  for (int at = 0; at < (format == Format::kFloat64 ? 2 : 1); ++at) {
    copy_lanes(registers.words[word + at], bits[at], lanes);
    for (int half = 0; is_exact() && half < 2; ++half) {
      const std::size_t part = is_16_bit(format) ? half : 1 - half;
      const bool has_shadow = keeps_shadows && part < parts.size();
      set_shadows(registers.shadows[word + at].halves[half],
                  has_shadow ? parts[part].lanes : nullptr, lanes);
    }
  }
}

void clamp_result(FloatMode mode, bool is_exact, Floats& values) {
  if (mode.has(kClampsToUnit)) {
    for (double& value : values.lanes) {
      value = value > 0 ? std::min(value, 1.0) : 0;
    }
  }
  if (mode.has(kClampsNegative)) {
    for (double& value : values.lanes) {
      value = value <= 0 ? 0 : value;
    }
  }
  if (mode.has(kClampsToFinite)) {
    const double limit = largest_finite(mode.result);
    for (double& value : values.lanes) {
      value = std::fabs(value) > limit ? std::copysign(limit, value) : value;
    }
  }
  if (mode.has(kFlushesResult) && !is_exact) {
    flush(mode.result, values);
  }
}

void run_float_operation(FloatOperation operation, Arithmetic arithmetic,
                         const Execution& execution) {
  const FloatMode mode = float_mode(execution.instruction);
  const int source_count = std::min<int>(execution.instruction.source_count, kMostSources);
  Floats sources[kMostSources];
  Floats results[2];
  for (int part = 0; part < mode.parts(); ++part) {
    for (int place = 0; place < source_count; ++place) {
      execution.read(place, mode.source, part, mode.has(kFlushesSources), sources[place]);
    }
    if (execution.is_exact()) {
      compute_exactly(operation, arithmetic, execution, sources, results[part]);
    } else {
      compute_in_direction(operation, sources, execution, mode.direction, results[part]);
    }
    clamp_result(mode, execution.is_exact(), results[part]);
  }
  execution.write(0, mode.result, mode.direction, std::span(results).first(mode.parts()));
}

}  // namespace ptx
