// Finds the stored row of each id in a table that keeps only its non-zero rows.
//
// The index has two levels of words. `coarse` has a word for every 1,024 ids and marks runs of 32;
// `fine` has one for each marked run and marks its ids. Position 0 of `fine` and of the rows is all
// zeros, and stands for whatever is absent. Exported models hold this layout, so it is frozen.
#pragma once

#include "core/bags.h"
#include "kernels/context.h"

namespace tsg {

inline constexpr int64_t kIdsPerCoarseWord = 1024;

// The low and high halves of an int64.
struct [[gnu::may_alias]] CompactWord {
  uint32_t marks;  // which of 32 things are present, from the highest bit down
  uint32_t end;    // one past the position of the last of them in the level below
};

struct CompactIndex {
  const CompactWord* coarse;
  const CompactWord* fine;
  uint64_t num_embeddings;
  uint64_t fine_words;
  uint64_t stored_rows;
};

// The lookup, for bags whose ids alone are unchecked. Returns false, having read nothing out of
// bounds, if an id is out of range or the index is damaged. On CUDA this waits for the stream.
bool pool_compact(const Context& context, const CompactIndex& index, const Matrix& rows, Bags bags,
                  const Matrix& out);

}  // namespace tsg
