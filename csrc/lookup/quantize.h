// Turns float32 rows into the smaller forms in which a table is served.
#pragma once

#include "core/quantized.h"
#include "device/context.h"

namespace tsg {

// `format` is kInt8Rows, kInt4Rows, kFloat16 or kBFloat16.
int64_t quantized_row_bytes(DType format, int64_t width);

// Writes `rows`, which is contiguous, to `out`, which has quantized_row_bytes for each row. Returns
// the position of the first value that the format cannot hold, or -1. On CUDA this waits for the
// stream.
int64_t quantize_rows(const Context& context, const Matrix& rows, DType format, uint8_t* out);

}  // namespace tsg
