// Stands in for one instance of a launcher, so that none of its kernels is compiled. It must come
// before the package's own source, whose explicit instantiation then has no effect.
#pragma once

#include <stdexcept>

#define LEAVE_OUT(function, Params, ...)                    \
  template <>                                               \
  void function<__VA_ARGS__>(Params&, cudaStream_t) {       \
    throw std::invalid_argument(#function " is not built"); \
  }
