// Stands in for cuSPARSE's header where that is not installed, with what torch's headers need.
#pragma once

using cusparseHandle_t = struct cusparseContext*;

enum cusparseStatus_t { CUSPARSE_STATUS_SUCCESS };
