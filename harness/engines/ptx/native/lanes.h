// Turns a condition on each lane into a set of lanes.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "registers.h"

namespace ptx {

inline Lanes lane_bit(int lane) {
  return Lanes{1} << lane;
}

inline Lanes nonzero_lanes(const Word& word) {
  Lanes zeros = 0;
#if defined(__SSE2__)
  const __m128i* quads = reinterpret_cast<const __m128i*>(word.lanes);
  const __m128i zero = _mm_setzero_si128();
  for (int half = 0; half < 2; ++half, quads += 4) {
    const __m128i low = _mm_packs_epi32(quads[0], quads[1]);
    const __m128i high = _mm_packs_epi32(quads[2], quads[3]);
    const __m128i bytes = _mm_cmpeq_epi8(_mm_packs_epi16(low, high), zero);
    zeros |= static_cast<Lanes>(_mm_movemask_epi8(bytes)) << (16 * half);
  }
#else
  for (int lane = 0; lane < kWarpSize; ++lane) {
    zeros |= static_cast<Lanes>(word.lanes[lane] == 0) << lane;
  }
#endif
  return ~zeros;
}

// Calls `test(lane)` for all 32 lanes. Its result must be a bool or 32 bits.
template <class Test>
inline Lanes lanes_where(Test test) {
  Word results;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    results.lanes[lane] = test(lane);
  }
  return nonzero_lanes(results);
}

}  // namespace ptx
