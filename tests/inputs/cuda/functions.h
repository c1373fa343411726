// One extension for all tests of the CUDA front end, since each build takes many seconds.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

using at::Tensor;

// faults.cu: each has a fault if it is asked to.
Tensor dequantise(const Tensor& x, const Tensor& codes, bool is_broken);
Tensor softmax(const Tensor& x, double scale, bool is_broken);
Tensor add_bias(const Tensor& x, const Tensor& bias, bool is_broken);
Tensor double_rows(const Tensor& x, bool is_broken);
Tensor triple(const Tensor& x, bool is_broken);
Tensor sum_rows(const Tensor& x, bool is_broken);

// runtime.cu: uses of the runtime and of torch.
Tensor scale(const Tensor& x, double factor);
void scale_into(const Tensor& x, const Tensor& out, int64_t count, int64_t offset);
void scale_all(const std::vector<Tensor>& tensors, bool with_table, int64_t extra);
void launch_with(std::vector<int64_t> grid, std::vector<int64_t> block, int64_t shared_bytes,
                 int64_t opt_in);
std::vector<int64_t> describe_card();
Tensor through_scratch(const Tensor& x, const std::string& how);
void copy_bytes(const Tensor& to, const Tensor& from, int64_t bytes);
void fill_bytes(const Tensor& to, int64_t byte, int64_t bytes);
Tensor scale_by_symbol(const Tensor& x, double factor);
Tensor scale_on_stream(const Tensor& x, const std::string& how);
std::vector<int64_t> draw_philox();
void call_unknown();
