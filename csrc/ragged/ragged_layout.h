// Kernels that rearrange a ragged tensor's values. They take any element type, unless their comment
// says otherwise. `splits` includes the last offset, and outputs are contiguous.
#pragma once

#include <optional>

#include "core/views.h"
#include "device/context.h"

namespace tsg {

// Repeats row i of `rows` once for each value of ragged row i. If `average` is set, `rows` must
// hold floats, and each is divided by the number of repeats.
void expand_rows(const Context& context, const Matrix& rows, Indices splits, bool average,
                 const Matrix& out);

// Writes the length of each row. This is safe on splits that have not been checked yet.
void row_lengths(const Context& context, Indices splits, int64_t* lengths);

// Returns the first row that is longer than `length`, if any. On CUDA this waits for the stream.
std::optional<int64_t> first_row_longer(const Context& context, Indices splits, int64_t length);

// Describes a dense matrix with `length` rows for each ragged row. A longer ragged row is truncated
// and a shorter one is padded: at its end, or at its start if `at_start` is set.
struct Padding {
  int64_t length;
  bool at_start = false;
};

// Pads with the element that `value` points to, or with zeros if `value` is null.
void pad_rows(const Context& context, const Matrix& values, Indices splits, Padding padding,
              const void* value, const Matrix& padded);

// Inverts pad_rows. Truncated positions are filled with zeros.
void unpad_rows(const Context& context, const Matrix& padded, Indices splits, Padding padding,
                const Matrix& values);

// Reverses each row.
void flip_rows(const Context& context, const Matrix& values, Indices splits, const Matrix& out);

// Writes the position of each row's value number `index`. A negative index counts from the row's
// end. Returns the first row that is too short, if any. On CUDA this waits for the stream.
std::optional<int64_t> positions_at(const Context& context, Indices splits, int64_t index,
                                    Indices out);

// Writes the index.size + 1 splits of the ragged tensor that consists of the rows in `index`.
void taken_splits(const Context& context, Indices splits, Indices index, int64_t* out);

// Writes the original position of each value of the rows in `index`. `taken` is the result of
// taken_splits.
void taken_positions(const Context& context, Indices splits, Indices index, const int64_t* taken,
                     Indices out);

// Returns the first position at which `a` and `b` differ, if any. On CUDA this waits for the
// stream.
std::optional<int64_t> first_difference(const Context& context, Indices a, Indices b);

}  // namespace tsg
