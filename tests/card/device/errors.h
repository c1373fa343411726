// CUDA's errors as torch raises them, and the sticky one that ends the context.
#pragma once

#include <c10/util/Exception.h>

#include <atomic>
#include <map>

namespace card {

// The values are those of cudaError_t.
enum Error : int {
  kSuccess = 0,
  kInitialization = 3,
  kInvalidDevice = 101,
  kIllegalAddress = 700,
  kLaunchTimeout = 702,
  kAssert = 710,
  kMisalignedAddress = 716,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureUnjoined = 904,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
};

inline const char* describe(int code) {
  static const std::map<int, const char*> messages = {
      {kInitialization, "initialization error"},
      {kInvalidDevice, "invalid device ordinal"},
      {kIllegalAddress, "an illegal memory access was encountered"},
      {kLaunchTimeout, "the launch timed out and was terminated"},
      {kAssert, "device-side assert triggered"},
      {kMisalignedAddress, "misaligned address"},
      {kCaptureUnsupported, "operation not permitted when stream is capturing"},
      {kCaptureInvalidated, "operation failed due to a previous error during capture"},
      {kCaptureUnjoined, "capturing stream has unjoined work"},
      {kCaptureImplicit,
       "operation would make the legacy stream depend on a capturing blocking stream"},
      {kCapturedEvent, "operation not permitted on an event last recorded in a capturing stream"},
  };
  return messages.at(code);
}

[[noreturn]] inline void fail(int code) {
  c10::SourceLocation here{__func__, __FILE__, __LINE__};
  throw c10::AcceleratorError(here, code, c10::str("CUDA error: ", describe(code)));
}

inline std::atomic<int> sticky_error = kSuccess;

// The kernel that calls this still returns normally. Every later call into CUDA fails.
inline void end_context(int code) {
  int expected = kSuccess;
  sticky_error.compare_exchange_strong(expected, code);
}

}  // namespace card
