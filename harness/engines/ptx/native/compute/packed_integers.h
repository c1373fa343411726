// Words that hold several narrow integers.
#pragma once

#include <algorithm>

#include "../registers.h"

namespace ptx {

struct PackedMode {
  int width;  // of an element, in bits
  bool is_a_signed;
  bool is_b_signed;
  bool is_result_signed;
  bool saturates;
  bool adds;  // The result is the sum of the elements and of the last source.
};

// `packed_mode` in `decode/compute/forms.py` writes this.
inline PackedMode packed_mode(const Instruction& instruction) {
  const auto has = [&](int bit) { return (instruction.mode >> (8 + bit) & 1) != 0; };
  const int width = std::clamp<int>(instruction.mode & 0xff, 1, 16);
  return {width, has(0), has(1), has(2), has(3), has(4)};
}

inline s32 packed_element(u32 word, int width, int place, bool is_signed) {
  const u32 sign = is_signed ? 1u << (width - 1) : 0;
  return static_cast<s32>(((word >> width * place & ~(~0u << width)) ^ sign) - sign);
}

}  // namespace ptx
