#include "errors.h"

#include <utility>

namespace {

struct Description {
  cudaError_t error;
  const char* name;
  const char* text;
};

// These are all the errors that the stand-in gives.
constexpr Description kDescriptions[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
};
constexpr Description kUnknown = {cudaErrorUnknown, "cudaErrorUnknown", "unknown error"};

thread_local cudaError_t last_error = cudaSuccess;

const Description& describe(cudaError_t error) {
  for (const Description& description : kDescriptions) {
    if (description.error == error) {
      return description;
    }
  }
  return kUnknown;
}

}  // namespace

cudaError_t kernelgauge::kept(cudaError_t error) {
  if (error != cudaSuccess) {
    last_error = error;
  }
  return error;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorName(cudaError_t error) {
  return describe(error).name;
}

const char* cudaGetErrorString(cudaError_t error) {
  return describe(error).text;
}
