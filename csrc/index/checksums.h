// A checksum for each row of a table, to find the rows that have changed.
#pragma once

#include "core/views.h"
#include "device/context.h"

namespace tsg {

struct RowIds {
  Indices listed;  // absent: row i has the id first + i * step
  int64_t first;
  int64_t step;
};

// Writes a checksum of each row's id and values, which is 0 for a row of zeros of either sign.
// Shipped changes carry sums of these checksums, so the formula is frozen. `table` has contiguous
// rows of floats.
void row_checksums(const Context& context, const Matrix& table, RowIds ids, int64_t* out);

}  // namespace tsg
