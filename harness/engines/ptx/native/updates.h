// What the mode of an atomic update says.
#pragma once

#include <cmath>

#include "program.h"

namespace ptx {

// `decode/atomics.py` has the same orders.
enum Update : u32 {
  kAdd,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
  kIncrement,
  kDecrement,
  kExchange,
  kCompareAndSwap,
  kArrive,
  kArriveAndDrop,
};
enum Operand : u32 { kInteger, kFloat32, kFloat64, kHalf, kBfloat };

inline Update update_of(u32 mode) {
  return static_cast<Update>(mode >> kOperationShift & 0xff);
}

inline Operand operand_of(u32 mode) {
  return static_cast<Operand>(mode >> (kOperationShift + 8));
}

template <class T>
T combine_floats(Update update, T old, T operand) {
  if (update == kAdd) {
    return old + operand;
  }
  return update == kMin ? std::fmin(old, operand) : std::fmax(old, operand);
}

}  // namespace ptx
