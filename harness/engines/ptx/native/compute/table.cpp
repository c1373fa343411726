#include "table.h"

namespace ptx {

void add_computing_handlers(HandlerTable& table) {
  add_integer_handlers(table);
  add_bit_handlers(table);
  add_packed_integer_handlers(table);
  add_comparison_handlers(table);
  add_float_handlers(table);
  add_function_handlers(table);
  add_conversion_handlers(table);
  add_fragment_handlers(table);
  add_matrix_product_handlers(table);
}

}  // namespace ptx
