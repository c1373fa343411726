// The roundings here are those of `engines/core/rounders.py`.
#include "run.h"

#include "../compute/lanewise.h"

namespace ptx {
namespace {

constexpr u32 kKinds = 6;
constexpr u32 kFormats = 4;
constexpr u64 kBeyondFloat32 = (u64{1} << 29) - 1;

void round_to_bits(const SiteRounding& rounding, Floats& values) {
  const u64 lost = (u64{1} << (53 - rounding.precision)) - 1;
  const double stretch = rounding.stretch;
  const u64 always_moved = rounding.spares_lossless != 0 ? 0 : 1;
  for (double& value : values.lanes) {
    const u64 bits = (std::bit_cast<u64>(value * stretch) + (lost >> 1)) & ~lost;
    const double moved = std::bit_cast<double>(bits) / stretch;
    const bool is_spared = ((std::bit_cast<u64>(value) & kBeyondFloat32) | always_moved) == 0;
    value = is_spared | (value != value) ? value : moved;
  }
}

Floats in_format(const Floats& values, Format format) {
  Floats rounded;
  if (format == Format::kTf32) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      rounded.lanes[lane] =
          std::bit_cast<double>(std::bit_cast<u64>(values.lanes[lane]) >> 42 << 42);
    }
    return rounded;
  }
  Word bits;
  narrow_lanes(values, format, Direction::kNearest, &bits);
  widen_lanes(&bits, format, 0, rounded);
  return rounded;
}

void scale(double factor, Floats& values) {
  for (double& value : values.lanes) {
    value *= factor;
  }
}

void round_to_format(const SiteRounding& rounding, Floats& values) {
  const Format format = static_cast<Format>(rounding.precision);
  const double stretch = rounding.stretch;
  const Floats plain = in_format(values, format);
  if (stretch == 1) {
    values = plain;
    return;
  }
  Floats stretched = values;
  scale(stretch, stretched);
  stretched = in_format(stretched, format);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const double moved = stretched.lanes[lane] / stretch;
    values.lanes[lane] = plain.lanes[lane] == values.lanes[lane] ? plain.lanes[lane] : moved;
  }
}

void call_back(ExactRun& run, u32 site, Lanes lanes, Floats& values) {
  Floats packed;
  u32 count = 0;
  for (int lane : LanesOf(lanes)) {
    packed.lanes[count++] = values.lanes[lane];
  }
  run.round(site, packed.lanes, count);
  count = 0;
  for (int lane : LanesOf(lanes)) {
    values.lanes[lane] = packed.lanes[count++];
  }
}

void apply(const SiteRounding& rounding, Floats& values) {
  if (rounding.method == SiteRounding::kScale) {
    scale(rounding.stretch, values);
  } else if (rounding.method == SiteRounding::kToBits) {
    round_to_bits(rounding, values);
  } else if (rounding.method == SiteRounding::kToFormat) {
    round_to_format(rounding, values);
  }
}

}  // namespace

bool round_at_site(ExactRun& run, Site site, Lanes lanes, Floats& values) {
  const u32 index =
      (site.line * kKinds + static_cast<u32>(site.kind)) * kFormats + static_cast<u32>(site.format);
  const SiteRounding& rounding = run.sites[index];
  if (rounding.method == SiteRounding::kNotAsked) {
    run.plan(index);
  }
  if (rounding.method == SiteRounding::kCallBack) {
    call_back(run, index, lanes, values);
  } else if (rounding.watches == 0) {
    apply(rounding, values);
  } else {
    Floats planned = values;
    apply(rounding, planned);
    if ((lanes & lanes_where([&](int lane) { return !std::isfinite(planned.lanes[lane]); })) != 0) {
      call_back(run, index, lanes, values);
    } else {
      values = planned;
    }
  }
  return rounding.method != SiteRounding::kLeave;
}

}  // namespace ptx
