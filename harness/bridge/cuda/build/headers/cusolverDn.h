// Stands in for cuSOLVER's header where that is not installed, with what torch's headers need.
#pragma once

#include <cusolver_common.h>

using cusolverDnHandle_t = struct cusolverDnContext*;
