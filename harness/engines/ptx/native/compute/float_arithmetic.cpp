// Float arithmetic. "float.add" and its like serve every format and mode, by way of float64. The
// usual forms of float32 have quicker handlers of their own, such as "add.f32" and "add.ftz.f32".
#include "floats.h"
#include "table.h"

namespace ptx {
namespace {

template <class Compute>
[[gnu::flatten]] void on_all_lanes(const Floats* sources, const Execution&, Floats& result) {
  Floats values;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    values.lanes[lane] = apply_to_lane<Compute>(sources, lane);
  }
  result = values;
}

// A product of floats of up to 32 bits is exact in float64. Where the sum is not, this gives the
// odd one of its neighbours, so that narrowing it rounds correctly.
double multiply_add_to_odd(double a, double b, double c) {
  const double product = a * b;
  const double sum = product + c;
  const double part = sum - product;
  const double error = (product - (sum - part)) + (c - part);
  const u64 bits = std::bit_cast<u64>(sum);
  const u64 inwards = (std::bit_cast<u64>(error) ^ bits) >> 63;
  return std::fabs(error) > 0 ? std::bit_cast<double>((bits - inwards) | 1) : sum;
}

void multiply_add(const Floats* sources, const Execution& execution, Floats& result) {
  const auto fused = [](double a, double b, double c) { return std::fma(a, b, c); };
  const auto to_odd = [](double a, double b, double c) { return multiply_add_to_odd(a, b, c); };
  const FloatMode mode = float_mode(execution.instruction);
  const bool is_narrowed = mode.result != Format::kFloat64 && !execution.is_exact();
  if (is_narrowed && mode.direction == Direction::kNearest) {
    on_all_lanes<decltype(to_odd)>(sources, execution, result);
  } else {
    on_all_lanes<decltype(fused)>(sources, execution, result);
  }
}

// These two ignore a NaN, and put -0 below +0.
template <class T>
T smaller(T a, T b) {
  const T of_equals = std::copysign(T{1}, a) < 0 ? a : b;
  const T of_others = (a < b) | (b != b) ? a : b;
  return a == b ? of_equals : of_others;
}

template <class T>
T larger(T a, T b) {
  return -smaller(-a, -b);
}

// `div.approx` multiplies by a reciprocal, which is zero where it would be subnormal.
void divide_approximately(const Floats* sources, const Execution& execution, Floats& result) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const double a = sources[0].lanes[lane];
    const double b = sources[1].lanes[lane];
    const bool vanishes = std::fabs(b) > 0x1p126 && !execution.is_exact();
    result.lanes[lane] = vanishes ? a * std::copysign(0.0, b) : a / b;
  }
}

template <class Compute, class... Sources>
void add_for_float32(HandlerTable& table, const std::string& name) {
  const Handler exact = table["float." + name].run_exactly;
  const auto plain = [](Sources... values) { return with_canonical_nan(Compute{}(values...)); };
  const auto flushing = [](Sources... values) {
    return with_canonical_nan(flushed(Compute{}(flushed(values)...)));
  };
  table[name + ".f32"] = {lanewise(plain), exact};
  table[name + ".ftz.f32"] = {lanewise(flushing), exact};
}

template <Arithmetic kArithmetic, class Compute>
void add_for_every_format(HandlerTable& table, const std::string& name, Compute) {
  table["float." + name] = for_both_runs(run_on_floats<on_all_lanes<Compute>, kArithmetic>);
}

template <Arithmetic kArithmetic, class... Sources, class Compute>
void add_both(HandlerTable& table, const std::string& name, Compute compute) {
  add_for_every_format<kArithmetic>(table, name, compute);
  add_for_float32<Compute, Sources...>(table, name);
}

}  // namespace

void add_float_handlers(HandlerTable& table) {
  using enum Arithmetic;
  add_both<kSum, float, float>(table, "add", [](auto a, auto b) { return a + b; });
  add_both<kSum, float, float>(table, "sub", [](auto a, auto b) { return a - b; });
  add_both<kProduct, float, float>(table, "mul", [](auto a, auto b) { return a * b; });
  add_both<kOther, float, float>(table, "div", [](auto a, auto b) { return a / b; });
  add_both<kLossless, float, float>(table, "min", [](auto a, auto b) { return smaller(a, b); });
  add_both<kLossless, float, float>(table, "max", [](auto a, auto b) { return larger(a, b); });
  add_both<kLossless, float>(table, "neg", [](auto a) { return -a; });
  add_both<kLossless, float>(table, "abs", [](auto a) { return std::fabs(a); });
  add_both<kOther, float>(table, "rcp", [](auto a) { return 1 / a; });
  add_both<kOther, float>(table, "sqrt", [](auto a) { return std::sqrt(a); });

  const auto fused = [](float a, float b, float c) { return std::fma(a, b, c); };
  table["float.fma"] = for_both_runs(run_on_floats<multiply_add, kProductAndSum>);
  add_for_float32<decltype(fused), float, float, float>(table, "fma");

  table["float.div.approx"] = for_both_runs(run_on_floats<divide_approximately, kOther>);
  add_for_every_format<kOther>(table, "rsqrt", [](double a) { return 1 / std::sqrt(a); });
  add_for_every_format<kLossless>(table, "copysign",
                                  [](double a, double b) { return std::copysign(b, a); });
  add_for_every_format<kLossless>(table, "min.NaN", [](double a, double b) {
    return std::isunordered(a, b) ? a + b : smaller(a, b);
  });
  add_for_every_format<kLossless>(table, "max.NaN", [](double a, double b) {
    return std::isunordered(a, b) ? a + b : larger(a, b);
  });
}

}  // namespace ptx
