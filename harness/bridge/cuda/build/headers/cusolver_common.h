// Stands in for cuSOLVER's header where that is not installed, with what torch's headers need.
#pragma once

enum cusolverStatus_t { CUSOLVER_STATUS_SUCCESS };
