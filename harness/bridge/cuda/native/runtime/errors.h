#pragma once

#include <cuda_runtime_api.h>

#include "../requests.h"

namespace kernelgauge {

// Keeps an error for cudaGetLastError, and returns it. A fault of the kernel's is no such error:
// Python raises it after the call, since code that meets an error often ends the process.
cudaError_t kept(cudaError_t error);

// For a request that Python answers with a cudaError_t.
template <typename... Arguments>
cudaError_t forward(const char* request, Arguments... arguments) {
  return kept(static_cast<cudaError_t>(ask(request, arguments...)));
}

}  // namespace kernelgauge
