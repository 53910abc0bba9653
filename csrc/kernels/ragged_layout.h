// Moving a ragged tensor's values about. Any element type will do, unless it says otherwise.
// `splits` includes the last offset, and outputs are contiguous.
#pragma once

#include "core/views.h"
#include "kernels/context.h"

namespace tsg {

// Repeats each row of `rows` for each value of that row. To `average`, it takes floats, and
// divides by their number.
void expand_rows(const Context& context, const Matrix& rows, Indices splits, bool average,
                 const Matrix& out);

// Safe on splits that are not yet checked.
void row_lengths(const Context& context, Indices splits, int64_t* lengths);

// `padded` has `length` rows for each ragged row. A null `padding` is zero.
void pad_rows(const Context& context, const Matrix& values, Indices splits, int64_t length,
              const void* padding, const Matrix& padded);

void unpad_rows(const Context& context, const Matrix& padded, Indices splits, int64_t length,
                const Matrix& values);

// The splits of the rows that `index` names: index.size + 1 values.
void taken_splits(const Context& context, Indices splits, Indices index, int64_t* out);

// Where each value of those rows lies.
void taken_positions(const Context& context, Indices splits, Indices index, const int64_t* taken,
                     Indices out);

// a.size - i for the first position i at which the two differ, or 0. Waits for the stream.
int64_t first_difference_from_end(const Context& context, Indices a, Indices b);

}  // namespace tsg
