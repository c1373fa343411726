// The formats of floats, and conversions between them. Those in this header have no branches, so
// that loops over lanes vectorise.
#pragma once

#include <cmath>

#include "../registers.h"

namespace ptx {

// `decode/compute/forms.py` has the same numbers. A rounding site has one of the first four.
enum class Format : u8 { kFloat32, kHalf, kBfloat, kTf32, kFloat64, kE4m3, kE5m2 };

enum class Direction : u8 { kNearest, kToZero, kDown, kUp, kNearestAway };

constexpr u32 kSignBit = 0x8000'0000;
constexpr u32 kInfinityBits = 0x7f80'0000;
constexpr u32 kTf32Bits = 0xffff'e000;

inline u32 bits_of(float value) {
  return std::bit_cast<u32>(value);
}

inline float float_of(u32 bits) {
  return std::bit_cast<float>(bits);
}

inline bool is_16_bit(Format format) {
  return format == Format::kHalf || format == Format::kBfloat;
}

// A card's arithmetic gives only this NaN.
inline float with_canonical_nan(float value) {
  return value != value ? float_of(~kSignBit) : value;
}

inline float flushed(float value) {
  const u32 bits = bits_of(value);
  return float_of((bits & kInfinityBits) == 0 ? bits & kSignBit : bits);
}

// These two read the low 16 bits.
inline float bfloat_to_float(u32 bits) {
  return float_of(bits << 16);
}

inline float half_to_float(u32 bits) {
  const u32 fields = (bits & 0x7fff) << 13;
  const u32 normal = fields + (fields >= 0x0f80'0000 ? 224u << 23 : 112u << 23);
  const u32 subnormal = bits_of(float_of(fields + (113u << 23)) - 0x1p-14f);
  return float_of((fields < (1u << 23) ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline u32 float_to_bfloat(float value) {
  const u32 bits = bits_of(value);
  const u32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return value != value ? 0x7fff : rounded;
}

inline u32 float_to_half(float value) {
  const u32 size = bits_of(value) & ~kSignBit;
  const u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // The last bit of a float near 0.5 is worth the least subnormal half, so this sum rounds it.
  const u32 subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
  const u32 finite = size < bits_of(0x1p-14f) ? subnormal : normal;
  const u32 rounded = size >= bits_of(65520.0f) ? 0x7c00 : finite;
  return size > kInfinityBits ? 0x7fff : rounded | (bits_of(value) & kSignBit) >> 16;
}

// Rounds in the one way that leaves a second rounding, to a narrower format, correct.
inline float rounded_to_odd(double value) {
  const float nearest = static_cast<float>(value);
  const float size = std::fabs(nearest);
  const float excess = static_cast<float>((double{size} - std::fabs(value)) * 0x1p100);
  return float_of((bits_of(nearest) - (excess > 0 ? 1 : 0)) | (std::fabs(excess) > 0 ? 1 : 0));
}

double widen(Format format, u64 bits);

// The 8-bit formats saturate, as every instruction that makes them does.
u64 narrow(Format format, double value, Direction direction = Direction::kNearest);

double largest_finite(Format format);

double least_normal(Format format);

// One float of each lane.
struct alignas(64) Floats {
  double lanes[kWarpSize];
};

// A register holds two floats of 16 or of 8 bits, and `part` picks one.
void widen_lanes(const Word* word, Format format, int part, Floats& values);

// Writes every lane of one word, or of two for float64.
void narrow_lanes(const Floats& values, Format format, Direction direction, Word* word);

}  // namespace ptx
