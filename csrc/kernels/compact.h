// Finds the stored row of each id in a table that keeps only its non-zero rows.
//
// The index has two levels of words. A word's low 32 bits mark which of 32 things are present,
// and its high 32 bits give the position of the first of them in the level below. `coarse` has a
// word for every 1,024 ids and marks runs of 32; `fine` has one for each marked run and marks its
// ids. Position 0 of `fine` and of the rows is all zeros, and stands for whatever is absent.
#pragma once

#include "core/bags.h"
#include "kernels/context.h"

namespace tsg {

inline constexpr int64_t kIdsPerCoarseWord = 1024;

struct CompactIndex {
  const uint64_t* coarse;
  const uint64_t* fine;
  uint64_t num_embeddings;
  uint64_t fine_words;
  uint64_t stored_rows;
};

// A padding id gets the position stored_rows. Returns false, having read nothing out of bounds, if
// an id is out of range or the index is damaged. On CUDA this waits for the stream.
bool locate_rows(const Context& context, const CompactIndex& index, const Bags& bags,
                 int32_t* positions);

}  // namespace tsg
