// Stands in for cuRAND's device functions where those are not installed. They are only declared,
// so the other kernels of a source are checked, and one that calls them is refused by name.
#pragma once

#include <cuda_runtime.h>
#include <curand.h>

struct curandStatePhilox4_32_10_t {};

extern "C" {
__device__ void curand_init(unsigned long long seed, unsigned long long sequence,
                            unsigned long long offset, curandStatePhilox4_32_10_t* state);
__device__ float curand_uniform(curandStatePhilox4_32_10_t* state);
__device__ float4 curand_uniform4(curandStatePhilox4_32_10_t* state);
}
