// The stand-in library keeps little state of its own. It hands each request to Python.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace kernelgauge {

// Python's answer. If Python has kept a fault that must end the extension's call, this throws.
int64_t ask_with(const char* request, std::initializer_list<int64_t> arguments);

// Each argument is an integer, an enum or a pointer.
template <typename... Arguments>
int64_t ask(const char* request, Arguments... arguments) {
  return ask_with(request, {(int64_t)arguments...});
}

}  // namespace kernelgauge

// Leaves the op unchecked, because it calls the function of that name.
extern "C" void kernelgauge_refuse(const char* name);
