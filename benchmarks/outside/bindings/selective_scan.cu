// Mamba's unchanged scan, for bfloat16 with a real A, and lengths up to 128: 48 of 1,440 kernels.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "leave_out.h"
#include "selective_scan.h"
#include "selective_scan_common.h"

#define ONLY_SHORT_BFLOAT16(function, launch, Params)                \
  template <typename Input, typename Weight>                         \
  void function(Params&, cudaStream_t);                              \
  LEAVE_OUT(function, Params, float, float)                          \
  LEAVE_OUT(function, Params, float, complex_t)                      \
  LEAVE_OUT(function, Params, at::Half, float)                       \
  LEAVE_OUT(function, Params, at::Half, complex_t)                   \
  LEAVE_OUT(function, Params, at::BFloat16, complex_t)               \
  template <int Threads, int Items, typename Input, typename Weight> \
  void launch(Params&, cudaStream_t);                                \
  LEAVE_OUT(launch, Params, 32, 8, at::BFloat16, float)              \
  LEAVE_OUT(launch, Params, 32, 16, at::BFloat16, float)             \
  LEAVE_OUT(launch, Params, 64, 16, at::BFloat16, float)             \
  LEAVE_OUT(launch, Params, 128, 16, at::BFloat16, float)

ONLY_SHORT_BFLOAT16(selective_scan_fwd_cuda, selective_scan_fwd_launch, SSMParamsBase)
ONLY_SHORT_BFLOAT16(selective_scan_bwd_cuda, selective_scan_bwd_launch, SSMParamsBwd)

#include "selective_scan_bwd_bf16_real.cu"
#include "selective_scan_fwd_bf16.cu"
