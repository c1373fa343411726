#include "buffers.h"

#include <algorithm>

#include "../compute/lanewise.h"
#include "reading.h"

namespace ptx {
namespace {

// Up to 32 consecutive elements of a tensor, as the lanes of a register.
class Elements {
 public:
  Elements(u8* data, const double* all_shadows, u64 first, u64 total, Format format)
      : size_(is_16_bit(format) ? 2 : 4),
        data_(data + first * size_),
        count_(static_cast<int>(std::min<u64>(total - first, kWarpSize))) {
    if (size_ == 4) {
      std::memcpy(bits.lanes, data_, 4 * count_);
    } else {
      u16 halves[kWarpSize] = {};
      std::memcpy(halves, data_, 2 * count_);
      std::copy_n(halves, kWarpSize, bits.lanes);
    }
    widen_lanes(&bits, format, 0, values);
    std::copy_n(all_shadows + first, count_, shadows.lanes);
    narrow_lanes(shadows, format, Direction::kNearest, &mirrored);
  }

  // The lanes whose bits are not their shadow's. One NaN is as good as another.
  Lanes apart() const {
    const Lanes differing = lanes_where([&](int lane) {
      const double shadow = shadows.lanes[lane];
      const bool are_nan = (shadow != shadow) & (values.lanes[lane] != values.lanes[lane]);
      return (!is_shadow(shadow)) | ((!are_nan) & (bits.lanes[lane] != mirrored.lanes[lane]));
    });
    return differing & (kAllLanes >> (kWarpSize - count_));
  }

  void store(int lane, u32 element) {
    std::memcpy(data_ + lane * size_, &element, size_);
  }

  Word bits = {};
  Word mirrored;
  Floats values;
  Floats shadows = {};

 private:
  int size_;
  u8* data_;
  int count_;
};

}  // namespace

bool mirrors(u8* data, const double* shadows, u64 count, Format format) {
  for (u64 first = 0; first < count; first += kWarpSize) {
    if (Elements(data, shadows, first, count, format).apart() != 0) {
      return false;
    }
  }
  return true;
}

void settle(ExactRun& run, u8* data, double* shadows, u64 count, Format format) {
  for (u64 first = 0; first < count; first += kWarpSize) {
    Elements elements(data, shadows, first, count, format);
    const Lanes apart = elements.apart();
    if (apart == 0) {
      continue;
    }
    take_shadows(run, kNoLine, format, elements.shadows.lanes, apart, elements.values);
    for (int lane : LanesOf(apart)) {
      const double value = shadows[first + lane] = elements.values.lanes[lane];
      if (std::fabs(value) == std::fabs(elements.shadows.lanes[lane])) {
        elements.store(lane, static_cast<u32>(narrow(format, value)));
      }
    }
  }
}

}  // namespace ptx
