// The unchanged kernels of causal-conv1d, for bfloat16 alone. All types make over 1,200 kernels.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "causal_conv1d.h"
#include "leave_out.h"

#define ONLY_BFLOAT16(function, Params)               \
  template <typename Input, typename Weight>          \
  void function(Params&, cudaStream_t);               \
  LEAVE_OUT(function, Params, float, float)           \
  LEAVE_OUT(function, Params, float, at::Half)        \
  LEAVE_OUT(function, Params, float, at::BFloat16)    \
  LEAVE_OUT(function, Params, at::Half, float)        \
  LEAVE_OUT(function, Params, at::Half, at::Half)     \
  LEAVE_OUT(function, Params, at::Half, at::BFloat16) \
  LEAVE_OUT(function, Params, at::BFloat16, float)    \
  LEAVE_OUT(function, Params, at::BFloat16, at::Half)

ONLY_BFLOAT16(causal_conv1d_fwd_cuda, ConvParamsBase)
ONLY_BFLOAT16(causal_conv1d_channellast_fwd_cuda, ConvParamsBase)
ONLY_BFLOAT16(causal_conv1d_bwd_cuda, ConvParamsBwd)
ONLY_BFLOAT16(causal_conv1d_channellast_bwd_cuda, ConvParamsBwd)
ONLY_BFLOAT16(causal_conv1d_update_cuda, ConvParamsBase)

// With channels last, each width has 32 backward kernels. Mamba's width of 4 is kept.
template <int Threads, int Width, typename Input, typename Weight>
void causal_conv1d_channellast_bwd_launch(ConvParamsBwd&, cudaStream_t);
LEAVE_OUT(causal_conv1d_channellast_bwd_launch, ConvParamsBwd, 128, 2, at::BFloat16, at::BFloat16)
LEAVE_OUT(causal_conv1d_channellast_bwd_launch, ConvParamsBwd, 128, 3, at::BFloat16, at::BFloat16)

#include "causal_conv1d_bwd.cu"
#include "causal_conv1d_fwd.cu"
#include "causal_conv1d_update.cu"
