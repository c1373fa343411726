// Stands in for cuBLASLt's header where that is not installed, with what torch's headers need.
#pragma once

#include <cublas_v2.h>

using cublasLtHandle_t = struct cublasLtContext*;
