// Makes a handler of a lambda that computes one lane. Its signature gives the operands' types.
#pragma once

#include <utility>

#include "../exact/bits.h"
#include "../lanes.h"

namespace ptx {

template <class Compute, class Result, class... Sources, std::size_t... kPlaces>
inline void run_with_types(Registers& registers, const Instruction& instruction, Lanes lanes,
                           Result (*)(Sources...), std::index_sequence<kPlaces...>) {
  const Word* const sources[] = {registers.words + instruction.source(kPlaces)...};
  fill<Result>(registers.words + instruction.result(), lanes,
               [&](int lane) { return Compute{}(get<Sources>(sources[kPlaces], lane)...); });
}

template <class Result, class... Sources>
constexpr auto places_of(Result (*)(Sources...)) {
  return std::index_sequence_for<Sources...>{};
}

template <class Compute>
[[gnu::flatten, gnu::noinline]] void run_lanewise(Registers& registers,
                                                  const Instruction& instruction, Lanes lanes) {
  run_with_types<Compute>(registers, instruction, lanes, +Compute{}, places_of(+Compute{}));
}

template <Handler kRun>
void run_following_floats(Registers& registers, const Instruction& instruction, Lanes lanes) {
  follow_floats(kRun, registers, instruction, lanes);
}

// The handlers of an instruction with one result, whose sources may be the bits of floats.
template <Handler kRun>
constexpr Handlers kOnBits = {kRun, run_following_floats<kRun>};

template <class Compute>
Handlers on_bits(Compute) {
  return kOnBits<run_lanewise<Compute>>;
}

// For an instruction whose exact run is another handler's, or needs none.
template <class Compute>
Handler lanewise(Compute) {
  return run_lanewise<Compute>;
}

// The name of an integer type in PTX, with its dot.
template <class T>
std::string suffix_of() {
  return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

}  // namespace ptx
