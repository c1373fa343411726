// Each file of handlers that compute adds its own to the table.
#pragma once

#include "../registers.h"

namespace ptx {

void add_integer_handlers(HandlerTable& table);
void add_bit_handlers(HandlerTable& table);
void add_packed_integer_handlers(HandlerTable& table);
void add_comparison_handlers(HandlerTable& table);
void add_float_handlers(HandlerTable& table);
void add_function_handlers(HandlerTable& table);
void add_conversion_handlers(HandlerTable& table);
void add_fragment_handlers(HandlerTable& table);
void add_matrix_product_handlers(HandlerTable& table);

}  // namespace ptx
