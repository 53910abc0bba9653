// Conversions between the ways of describing bags, and exact row copies and integer sums.
#pragma once

#include "core/bags.h"
#include "device/context.h"

namespace tsg {

// Copies `to.size` values, converting between int32 and int64 if need be.
void copy_indices(const Context& context, Indices from, Indices to);

// Writes where each of the first `out.size` bags begins.
void write_offsets(const Context& context, const Bags& bags, Indices out);

// offsets[s] becomes the first position whose segment id is at least s. The ids are sorted.
void offsets_from_segment_ids(const Context& context, Indices segment_ids, Indices offsets);

// Writes the bag of each entry. This inverts offsets_from_segment_ids.
void bag_of_each_entry(const Context& context, const Bags& bags, Indices out);

// Returns the largest value, or 0 if none is positive. On CUDA this waits for the stream.
int64_t largest_index(const Context& context, Indices values);

// out[i] = table[ids[i]], for any element type. `out` has contiguous rows. On a GPU, an id that
// Checks has made negative gives zeros.
void gather_rows(const Context& context, const Matrix& table, Indices ids, const Matrix& out);

// The plain sum of each bag's rows, for integer tables. It wraps around, as torch's sums do.
void pool_integers(const Context& context, const Matrix& table, const Bags& bags,
                   const Matrix& out);

}  // namespace tsg
