// Transcendental functions: the `.approx` instructions, and the calls of libdevice. Each gives the
// true value, rounded once, where a card is a few ulps off.
#include <limits>
#include <numbers>

#include "floats.h"
#include "table.h"

namespace ptx {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kMostSteps = 20;  // Each of the iterations below converges in far fewer.

// exp(x^2) * erfc(x).
double scaled_erfc(double x) {
  if (x < -27) {
    return kInfinity;
  }
  if (x < 25) {
    const double square = x * x;
    return std::exp(square) * std::erfc(x) * (1 + std::fma(x, x, -square));
  }
  double sum = 1;
  for (int term = 8; term > 0; --term) {
    sum = 1 - sum * (term - 0.5) / (x * x);
  }
  return sum * inv_sqrtpi / x;
}

// Newton's method, for a size of up to 0.5.
double inverse_erf_near_zero(double y) {
  double x = y / (2 * inv_sqrtpi);
  for (int step = 0; step < 6; ++step) {
    x -= (std::erf(x) - y) * std::exp(x * x) / (2 * inv_sqrtpi);
  }
  return x;
}

// Newton's method on the logarithm, which keeps its digits far out in the tail.
double inverse_erfc(double y) {
  if (y > 1.5) {
    return -inverse_erfc(2 - y);
  }
  if (y >= 0.5) {
    return inverse_erf_near_zero(1 - y);
  }
  const double target = std::log(y);
  double x = std::sqrt(-target);
  for (int step = 0; step < kMostSteps && std::isfinite(x); ++step) {
    const double scaled = scaled_erfc(x);
    const double change = (std::log(scaled) - x * x - target) * scaled / (2 * inv_sqrtpi);
    x += change;
    if (std::fabs(change) < 1e-12 * x) {
      break;
    }
  }
  return x;
}

double inverse_erf(double y) {
  const double size = std::fabs(y);
  return std::copysign(size <= 0.5 ? inverse_erf_near_zero(size) : inverse_erfc(1 - size), y);
}

// These two reduce the argument exactly, so that whole numbers and halves give true zeros.
double sine_of_half_turns(double x) {
  const double reduced = std::remainder(x, 2.0);
  const double size = std::fabs(reduced);
  return std::copysign(std::sin(pi * (size > 0.5 ? 1 - size : size)), reduced);
}

double cosine_of_half_turns(double x) {
  return std::sin(pi * (0.5 - std::fabs(std::remainder(x, 2.0))));
}

template <class Compute>
void on_active_lanes(const Floats* sources, const Execution& execution, Floats& result) {
  result = {};
  for (int lane : LanesOf(execution.lanes)) {
    result.lanes[lane] = apply_to_lane<Compute>(sources, lane);
  }
}

template <class Compute>
Handlers function(Compute) {
  return for_both_runs(run_on_floats<on_active_lanes<Compute>, Arithmetic::kOther>);
}

}  // namespace

void add_function_handlers(HandlerTable& table) {
  table["float.exp"] = function([](double x) { return std::exp(x); });
  table["float.exp2"] = function([](double x) { return std::exp2(x); });
  table["float.expm1"] = function([](double x) { return std::expm1(x); });
  table["float.log"] = function([](double x) { return std::log(x); });
  table["float.log2"] = function([](double x) { return std::log2(x); });
  table["float.log10"] = function([](double x) { return std::log10(x); });
  table["float.log1p"] = function([](double x) { return std::log1p(x); });
  table["float.sin"] = function([](double x) { return std::sin(x); });
  table["float.cos"] = function([](double x) { return std::cos(x); });
  table["float.tan"] = function([](double x) { return std::tan(x); });
  table["float.asin"] = function([](double x) { return std::asin(x); });
  table["float.acos"] = function([](double x) { return std::acos(x); });
  table["float.atan"] = function([](double x) { return std::atan(x); });
  table["float.sinh"] = function([](double x) { return std::sinh(x); });
  table["float.cosh"] = function([](double x) { return std::cosh(x); });
  table["float.tanh"] = function([](double x) { return std::tanh(x); });
  table["float.asinh"] = function([](double x) { return std::asinh(x); });
  table["float.acosh"] = function([](double x) { return std::acosh(x); });
  table["float.atanh"] = function([](double x) { return std::atanh(x); });
  table["float.erf"] = function([](double x) { return std::erf(x); });
  table["float.erfc"] = function([](double x) { return std::erfc(x); });
  table["float.lgamma"] = function([](double x) { return std::lgamma(x); });
  table["float.tgamma"] = function([](double x) { return std::tgamma(x); });
  table["float.cbrt"] = function([](double x) { return std::cbrt(x); });
  table["float.exp10"] = function([](double x) { return std::pow(10.0, x); });
  table["float.rcbrt"] = function([](double x) { return 1 / std::cbrt(x); });
  table["float.sinpi"] = function([](double x) { return sine_of_half_turns(x); });
  table["float.cospi"] = function([](double x) { return cosine_of_half_turns(x); });
  table["float.erfcx"] = function([](double x) { return scaled_erfc(x); });
  table["float.erfinv"] = function([](double x) { return inverse_erf(x); });
  table["float.erfcinv"] = function([](double x) { return inverse_erfc(x); });
  table["float.normcdf"] = function([](double x) { return std::erfc(-x / sqrt2) / 2; });
  table["float.normcdfinv"] = function([](double x) { return -sqrt2 * inverse_erfc(2 * x); });
  table["float.pow"] = function([](double x, double y) { return std::pow(x, y); });
  table["float.atan2"] = function([](double y, double x) { return std::atan2(y, x); });
}

}  // namespace ptx
