// Moving a ragged tensor's values about. Any element type will do, unless it says otherwise.
// `splits` includes the last offset, and outputs are contiguous.
#pragma once

#include <optional>

#include "core/views.h"
#include "device/context.h"

namespace tsg {

// Repeats each row of `rows` for each value of that row. To `average`, it takes floats, and
// divides by their number.
void expand_rows(const Context& context, const Matrix& rows, Indices splits, bool average,
                 const Matrix& out);

// Safe on splits that are not yet checked.
void row_lengths(const Context& context, Indices splits, int64_t* lengths);

// Waits for the stream.
std::optional<int64_t> first_row_longer(const Context& context, Indices splits, int64_t length);

// A dense matrix with `length` rows for each ragged row. A longer one is cut, and a shorter one
// padded, at its end or `at_start`.
struct Padding {
  int64_t length;
  bool at_start = false;
};

// A null `value` is zero.
void pad_rows(const Context& context, const Matrix& values, Indices splits, Padding padding,
              const void* value, const Matrix& padded);

// What was cut becomes zeros.
void unpad_rows(const Context& context, const Matrix& padded, Indices splits, Padding padding,
                const Matrix& values);

// Reverses each row.
void flip_rows(const Context& context, const Matrix& values, Indices splits, const Matrix& out);

// Where each row's value of this index lies, which counts from the end if it is negative. Returns
// the first row that is too short, if any is. Waits for the stream.
std::optional<int64_t> positions_at(const Context& context, Indices splits, int64_t index,
                                    Indices out);

// The splits of the rows that `index` names: index.size + 1 values.
void taken_splits(const Context& context, Indices splits, Indices index, int64_t* out);

// Where each value of those rows lies.
void taken_positions(const Context& context, Indices splits, Indices index, const int64_t* taken,
                     Indices out);

// The first position at which the two differ. Waits for the stream.
std::optional<int64_t> first_difference(const Context& context, Indices a, Indices b);

}  // namespace tsg
