// What libc10_cuda and libtorch_cuda give an extension. The parts are compiled as one, since each
// would take seconds to read torch's headers.

#include "allocator.h"
#include "aten_cuda.h"
#include "c10_cuda.h"
#include "generator.h"
#include "hooks.h"
#include "labels.h"
#include "stable_abi.h"
