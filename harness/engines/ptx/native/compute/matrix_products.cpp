// The forms of `mma`.
//
// Every shape but float16's m8n8k4 is a grid of tiles of 8 rows, with one register of A for each
// and one of B for each step along k. Lane l holds a few consecutive k of row l / 4 of A, the same
// k of column l / 4 of B, and columns 2 * (l % 4) and the next of row l / 4 of C and of D.
#include <algorithm>
#include <limits>

#include "floats.h"
#include "packed_integers.h"
#include "table.h"

namespace ptx {
namespace {

constexpr int kMostBands = 2;
constexpr int kMostSlices = 4;

// `decode/compute/matrices.py` packs this into the immediate.
struct ProductShape {
  int bands;  // of 8 rows
  int steps;  // registers of B
  Format accumulator;

  explicit ProductShape(const Instruction& instruction)
      : bands(1 + (instruction.immediate & 1)),
        steps(1 + (instruction.immediate >> 1 & 1)),
        accumulator(static_cast<Format>(instruction.immediate >> 8)) {}

  // These give the places of sources.
  int a(int step, int band) const {
    return step * bands + band;
  }
  int b(int step) const {
    return steps * bands + step;
  }
  int c(int index) const {
    return steps * bands + steps + index;
  }
};

// A slice is one element of each lane's register, and so four values of k.
template <class Values>
struct FactorsOf {
  int slices = 0;
  int slices_in_step = 0;
  Values a[kMostBands][kMostSlices];
  Values b[kMostSlices];
};

using Factors = FactorsOf<Floats>;

void read_factor(const Execution& execution, int place, int part, Floats& values) {
  const Format format = float_mode(execution.instruction).source;
  execution.read(place, format, part, false, values);
  execution.pass_site(Rounded::kOperand, format, values);
}

void read_sums(const Execution& execution, int first, Format format, std::span<Floats> sums) {
  const int parts = is_16_bit(format) ? 2 : 1;
  for (std::size_t at = 0; at < sums.size(); ++at) {
    execution.read(first + at / parts, format, at % parts, false, sums[at]);
  }
}

void write_sums(const Execution& execution, std::span<Floats> sums) {
  const Format format = float_mode(execution.instruction).result;
  const std::size_t parts = is_16_bit(format) ? 2 : 1;
  for (Floats& values : sums) {
    execution.pass_site(parts == 2 ? Rounded::kAccumulator : Rounded::kResult, format, values);
  }
  for (std::size_t at = 0; at < sums.size() / parts; ++at) {
    execution.write(at, format, Direction::kNearest, sums.subspan(at * parts, parts));
  }
}

template <class Values>
void add_ideally(const FactorsOf<Values>& factors, int bands, Values* sums) {
  using Number = std::remove_extent_t<decltype(Values::lanes)>;
  // Left to itself, the compiler vectorises across rows, which takes more shuffles than products.
  typedef Number Vector __attribute__((vector_size(32)));
  constexpr int kInVector = sizeof(Vector) / sizeof(Number);
  // The even columns come first, as they lie in the registers of a row's sums.
  Vector columns[8 / kInVector][kMostSlices][4];
  for (int slice = 0; slice < factors.slices; ++slice) {
#pragma GCC unroll 32
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int place = lane / 4 % 2 * 4 + lane / 8;
      columns[place / kInVector][slice][lane % 4][place % kInVector] = factors.b[slice].lanes[lane];
    }
  }
  for (int row = 0; row < 8 * bands; ++row) {
    const int band = row / 8;
    const int first = row % 8 * 4;
    for (int vector = 0; vector < 8 / kInVector; ++vector) {
      Vector total = {};
      for (int slice = 0; slice < factors.slices; ++slice) {
        const Number* a = factors.a[band][slice].lanes + first;
        const Vector* b = columns[vector][slice];
        total += (a[0] * b[0] + a[1] * b[1]) + (a[2] * b[2] + a[3] * b[3]);
      }
#pragma GCC unroll 8
      for (int at = 0; at < kInVector; ++at) {
        sums[2 * band + (vector * kInVector + at) / 4].lanes[first + at % 4] += total[at];
      }
    }
  }
}

// A subnormal has the exponent of the least normal.
int exponent_of(double value, Format format) {
  return value == 0 ? -4096 : std::ilogb(std::max(std::fabs(value), least_normal(format)));
}

// An A100 aligns the products of one step and the accumulator to their largest exponent, cuts each
// to 24 bits below that, and adds them exactly. See `engines/ttir/ops/tensor_cores.py`.
double add_step_as_the_card(std::span<const double> a, const double* b, double sum,
                            FloatMode mode) {
  double plain = sum;
  for (std::size_t k = 0; k < a.size(); ++k) {
    plain += a[k] * b[k];
  }
  if (!std::isfinite(plain)) {
    return plain;
  }
  int largest = exponent_of(sum, mode.result);
  for (std::size_t k = 0; k < a.size(); ++k) {
    largest = std::max(largest, exponent_of(a[k], mode.source) + exponent_of(b[k], mode.source));
  }
  const double scale = std::ldexp(1.0, 24 - std::max(largest, -500));
  double total = std::trunc(sum * scale);
  for (std::size_t k = 0; k < a.size(); ++k) {
    total += std::trunc(a[k] * b[k] * scale);
  }
  total /= scale;
  if (mode.result == Format::kFloat32) {
    total = std::bit_cast<double>(std::bit_cast<u64>(total) >> 29 << 29);
  }
  return widen(mode.result, narrow(mode.result, total));
}

void add_as_the_card(const Factors& factors, int bands, FloatMode mode, Floats* sums) {
  const std::size_t terms = 4 * factors.slices_in_step;
  for (int index = 0; index < 2 * bands; ++index) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int column = lane % 4 * 2 + index % 2;
      for (int first = 0; first < factors.slices; first += factors.slices_in_step) {
        double a[8];
        double b[8];
        for (std::size_t k = 0; k < terms; ++k) {
          a[k] = factors.a[index / 2][first + k / 4].lanes[lane / 4 * 4 + k % 4];
          b[k] = factors.b[first + k / 4].lanes[4 * column + k % 4];
        }
        sums[index].lanes[lane] =
            add_step_as_the_card({a, terms}, b, sums[index].lanes[lane], mode);
      }
    }
  }
}

void multiply_floats(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Execution execution{registers, instruction, lanes};
  const FloatMode mode = float_mode(instruction);
  const ProductShape shape(instruction);
  Factors factors;
  factors.slices_in_step = is_16_bit(mode.source) ? 2 : 1;
  for (int step = 0; step < shape.steps; ++step) {
    for (int part = 0; part < factors.slices_in_step; ++part) {
      for (int band = 0; band < shape.bands; ++band) {
        read_factor(execution, shape.a(step, band), part, factors.a[band][factors.slices]);
      }
      read_factor(execution, shape.b(step), part, factors.b[factors.slices++]);
    }
  }
  Floats sums[2 * kMostBands];
  const std::span<Floats> used(sums, 2 * shape.bands);
  read_sums(execution, shape.c(0), shape.accumulator, used);
  if (registers.sums_as_the_card && mode.source != Format::kFloat64) {
    add_as_the_card(factors, shape.bands, mode, sums);
  } else {
    add_ideally(factors, shape.bands, sums);
  }
  write_sums(execution, used);
}

// A quicker handler for 16-bit factors and float32 sums. Their products are exact in float32.
template <float kWiden(u32)>
void multiply_in_float32(Registers& registers, const Instruction& instruction, Lanes lanes) {
  struct alignas(64) Singles {
    float lanes[kWarpSize];
  };
  if (registers.sums_as_the_card) {
    return multiply_floats(registers, instruction, lanes);
  }
  const ProductShape shape(instruction);
  const auto read = [&](int place, Singles* halves) {
    const Word word = registers.words[instruction.source(place)];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      halves[0].lanes[lane] = kWiden(word.lanes[lane]);
      halves[1].lanes[lane] = kWiden(word.lanes[lane] >> 16);
    }
  };
  FactorsOf<Singles> factors;
  for (int step = 0; step < shape.steps; ++step, factors.slices += 2) {
    for (int band = 0; band < shape.bands; ++band) {
      read(shape.a(step, band), factors.a[band] + 2 * step);
    }
    read(shape.b(step), factors.b + 2 * step);
  }
  Singles sums[2 * kMostBands];
  for (int index = 0; index < 2 * shape.bands; ++index) {
    sums[index] = std::bit_cast<Singles>(registers.words[instruction.source(shape.c(index))]);
  }
  add_ideally(factors, shape.bands, sums);
  for (int index = 0; index < 2 * shape.bands; ++index) {
    fill<float>(registers.words + instruction.result(index), lanes,
                [&](int lane) { return with_canonical_nan(sums[index].lanes[lane]); });
  }
}

// In float16's m8n8k4, lanes 4 * q and on, with those 16 above them, make product q of four.
// Bits 0 and 1 of the immediate are set if each lane holds a row of A, and a column of B.
void multiply_in_quads(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Execution execution{registers, instruction, lanes};
  const Format accumulator = ProductShape(instruction).accumulator;
  const Format result = float_mode(instruction).result;
  Floats factors[2][4];
  for (int at = 0; at < 8; ++at) {
    read_factor(execution, at / 2, at % 2, factors[at / 4][at % 4]);
  }
  const auto factor = [&](int side, int quad, int index, int k) {
    const bool holds_all_k = (instruction.immediate >> side & 1) != 0;
    const int first = 4 * quad + index / 4 * 16;
    return holds_all_k ? factors[side][k].lanes[first + index % 4]
                       : factors[side][index % 4].lanes[first + k];
  };
  // The row and the column of a lane's element of C or of D.
  const auto place_of = [](Format format, int lane, int at) {
    if (is_16_bit(format)) {
      return std::pair(lane % 4 + lane / 16 * 4, at);
    }
    return std::pair((lane & 1) + (at & 2) + lane / 16 * 4, (at & 5) + (lane & 2));
  };
  Floats sums[8];
  read_sums(execution, 4, accumulator, sums);
  double totals[4][8][8];
  for (int at = 0; at < 8 * kWarpSize; ++at) {
    const int quad = at / 8 / 4 % 4;
    const auto [row, column] = place_of(accumulator, at / 8, at % 8);
    double& total = totals[quad][row][column] = sums[at % 8].lanes[at / 8];
    for (int k = 0; k < 4; ++k) {
      total += factor(0, quad, row, k) * factor(1, quad, column, k);
    }
  }
  for (int at = 0; at < 8 * kWarpSize; ++at) {
    const auto [row, column] = place_of(result, at / 8, at % 8);
    sums[at % 8].lanes[at / 8] = totals[at / 8 / 4 % 4][row][column];
  }
  write_sums(execution, sums);
}

// `Multiply` gives the sum of the products of the elements of two words.
template <class Multiply>
void multiply_integers(Registers& registers, const Instruction& instruction, Lanes lanes) {
  using Limits = std::numeric_limits<s32>;
  const PackedMode mode = packed_mode(instruction);
  const ProductShape shape(instruction);
  const auto source = [&](int place) { return registers.words[instruction.source(place)].lanes; };
  Word sums[2 * kMostBands];
  for (int index = 0; index < 2 * shape.bands; ++index) {
    fill<s32>(sums + index, kAllLanes, [&](int lane) {
      const int column = lane % 4 * 2 + index % 2;
      s64 sum = static_cast<s32>(source(shape.c(index))[lane]);
      for (int step = 0; step < shape.steps; ++step) {
        const u32* a = source(shape.a(step, index / 2)) + lane / 4 * 4;
        const u32* b = source(shape.b(step)) + 4 * column;
        for (int at = 0; at < 4; ++at) {
          sum += Multiply{}(a[at], b[at], mode);
        }
      }
      return static_cast<s32>(mode.saturates ? std::clamp<s64>(sum, Limits::min(), Limits::max())
                                             : sum);
    });
  }
  for (int index = 0; index < 2 * shape.bands; ++index) {
    copy_lanes(registers.words[instruction.result(index)], sums[index], lanes);
  }
}

template <int kWidth>
struct PackedProduct {
  s32 operator()(u32 a, u32 b, PackedMode mode) const {
    s32 sum = 0;
#pragma GCC unroll 8
    for (int place = 0; place < 32 / kWidth; ++place) {
      sum += packed_element(a, kWidth, place, mode.is_a_signed) *
             packed_element(b, kWidth, place, mode.is_b_signed);
    }
    return sum;
  }
};

}  // namespace

void add_matrix_product_handlers(HandlerTable& table) {
  const auto count_of_and = [](u32 a, u32 b, PackedMode) { return std::popcount(a & b); };
  const auto count_of_xor = [](u32 a, u32 b, PackedMode) { return std::popcount(a ^ b); };
  table["mma.floats"] = for_both_runs(multiply_floats);
  table["mma.f32.f16"] = {multiply_in_float32<half_to_float>, multiply_floats};
  table["mma.f32.bf16"] = {multiply_in_float32<bfloat_to_float>, multiply_floats};
  table["mma.quads"] = for_both_runs(multiply_in_quads);
  table["mma.8"] = {multiply_integers<PackedProduct<8>>};
  table["mma.4"] = {multiply_integers<PackedProduct<4>>};
  table["mma.and"] = {multiply_integers<decltype(count_of_and)>};
  table["mma.xor"] = {multiply_integers<decltype(count_of_xor)>};
}

}  // namespace ptx
