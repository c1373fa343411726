// The functions that `library.py` calls. No exception leaves them.
#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <exception>

#include "exact/buffers.h"
#include "machine.h"

namespace ptx {
namespace {

struct Operations {
  Operations() {
    OperationTable table;
    for (auto add : {add_moves, add_transfers, add_atomics, add_copies, add_collectives,
                     add_barriers, add_services}) {
      add(table);
    }
    HandlerTable computing;
    add_computing_handlers(computing);
    for (const auto& [name, handlers] : computing) {
      table[name].compute = handlers;
    }
    for (const auto& [name, operation] : table) {
      names += name + "\n";
      list.push_back(operation);
    }
  }

  std::string names;
  std::vector<Operation> list;
};

const Operations& operations() {
  static const Operations instance;
  return instance;
}

}  // namespace
}  // namespace ptx

#define EXPORTED extern "C" __attribute__((visibility("default")))

// The handlers' names in the order of their numbers, one on each line.
EXPORTED const char* ptx_handler_names() {
  return ptx::operations().names.c_str();
}

// Returns null if there is no memory.
EXPORTED ptx::Launch* ptx_create(const ptx::Setup* setup) {
  try {
    return new ptx::Launch(*setup, ptx::operations().list.data());
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORTED bool ptx_add_region(ptx::Launch* launch, ptx::u32 region, ptx::u32 storage,
                             const ptx::StorageLayout* layout, ptx::u64 low, ptx::u64 high) {
  try {
    launch->memory.add_region(region, storage, *layout, low, high);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Runs for a short while. Once the launch has ended, it fills the outcome and returns true.
EXPORTED bool ptx_advance(ptx::Launch* launch, ptx::Outcome* outcome) {
  ptx::Fault fault;
  try {
    if (!launch->advance()) {
      return false;
    }
  } catch (const ptx::Fault& thrown) {
    fault = thrown;
  } catch (const std::exception&) {
    fault.problem = ptx::kTooLarge;
  }
  const ptx::Pass& pass = launch->pass;
  *outcome = {
      .fault = fault,
      .waived = pass.waived.data(),
      .waived_count = pass.waived.size(),
      .touched = pass.touched.data(),
      .touched_count = pass.touched.size(),
      .prints = pass.prints.data(),
      .print_count = pass.prints.size(),
      .has_race_gap = pass.has_race_gap,
      .thread_instructions = pass.thread_instructions,
  };
  return true;
}

EXPORTED void ptx_destroy(ptx::Launch* launch) {
  delete launch;
}

EXPORTED bool ptx_mirrors(ptx::u8* data, const double* shadows, ptx::u64 count,
                          ptx::Format format) {
  return ptx::mirrors(data, shadows, count, format);
}

EXPORTED void ptx_settle(ptx::ExactRun* run, ptx::u8* data, double* shadows, ptx::u64 count,
                         ptx::Format format) {
  ptx::settle(*run, data, shadows, count, format);
}

// Returns the length of the readable name, or 0 if the name is not mangled or does not fit.
EXPORTED size_t ptx_demangle(const char* name, char* readable, size_t capacity) {
  char* text = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  const size_t length = text != nullptr && std::strlen(text) <= capacity ? std::strlen(text) : 0;
  std::copy_n(text, length, readable);
  std::free(text);
  return length;
}
