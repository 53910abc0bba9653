// Finds the stored row of each id in a table that keeps only its non-zero rows.
//
// The index has two levels of words. `coarse` has a word for every 1,024 ids and marks runs of 32;
// `fine` has one for each marked run and marks its ids. Position 0 of `fine` and of the rows is all
// zeros, and stands for whatever is absent. Exported models hold this layout, so it is frozen.
#pragma once

#include "core/numbers.h"

namespace tsg {

inline constexpr int64_t kMarksPerWord = 32;
inline constexpr int64_t kIdsPerCoarseWord = kMarksPerWord * kMarksPerWord;

// In place of a row: the id is out of range, or the index is damaged.
inline constexpr int64_t kNoRow = -1;

// The low and high halves of an int64.
struct [[gnu::may_alias]] CompactWord {
  uint32_t marks;  // which of 32 things are present, from the highest bit down
  uint32_t end;    // one past the position of the last of them in the level below

  // Returns the position of `thing` in the level below, or 0 if it is absent. The code has no
  // branch, because whether an id is present cannot be predicted.
  TSG_HOST_DEVICE uint32_t position_below(uint64_t thing) const {
    const uint32_t from_here = marks << (thing % kMarksPerWord);
#ifdef __CUDA_ARCH__
    const uint32_t remaining = __popc(from_here);
#else
    const uint32_t remaining = __builtin_popcount(from_here);
#endif
    return (end - remaining) & static_cast<uint32_t>(static_cast<int32_t>(from_here) >> 31);
  }
};

struct CompactIndex {
  const CompactWord* coarse;
  const CompactWord* fine;
  uint64_t num_embeddings;
  uint64_t fine_words;
  uint64_t stored_rows;

  // For a position past the end of `fine`, returns a word whose ids all lie past any stored row.
  TSG_HOST_DEVICE CompactWord fine_word(uint64_t position) const {
    if (position >= fine_words) [[unlikely]] {
      return {.marks = ~0U, .end = 0};
    }
    return fine[position];
  }

  TSG_HOST_DEVICE CompactWord word_of(uint64_t run) const {
    return fine_word(coarse[run / kMarksPerWord].position_below(run));
  }
};

template <class Index>
TSG_HOST_DEVICE int64_t locate(const Index& index, int64_t signed_id) {
  const auto id = static_cast<uint64_t>(signed_id);
  if (id >= index.num_embeddings) {
    return kNoRow;
  }
  const uint32_t row = index.word_of(id / kMarksPerWord).position_below(id);
  return row < index.stored_rows ? int64_t{row} : kNoRow;
}

}  // namespace tsg
