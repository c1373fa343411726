// The kernels and variables that extensions register as they are loaded.
#pragma once

namespace kernelgauge {

struct DeviceSymbol {
  const void* fatbin;  // null, as is the name, if nothing was registered for the host's address
  const char* name;
};

DeviceSymbol symbol_at(const void* host_address);

}  // namespace kernelgauge
