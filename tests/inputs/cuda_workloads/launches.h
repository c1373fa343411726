// The kernels need none of torch's headers, so that an edit to one is quick to build.
#pragma once

#include <cstdint>

void launch_add(const float* x, const float* y, float* out, int64_t count, int index_bits);
void launch_scale_rows(const float* x, float* out, int64_t rows, int64_t cols, bool rows_along_y);
void launch_norm(const float* x, const float* weight, float* out, int64_t rows, int64_t cols);
void launch_negate(const float* x, float* out, int64_t count, bool is_wrong_when_large);
