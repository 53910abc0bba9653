// The arguments that describe a compacted table.
#pragma once

#include "core/limits.h"
#include "kernels/compact_index.h"
#include "ops/call.h"

namespace tsg {

inline CompactIndex read_compact_index(Call& call, const Tensor& coarse, const Tensor& fine,
                                       int64_t num_embeddings, const Matrix& rows) {
  const auto read_words = [&](Name name, const Tensor& words) {
    const Indices values = call.index_vector(name, words);
    require_type(name, words, ScalarType::Long);
    return static_cast<const CompactWord*>(values.data);
  };
  require_count("the number of stored rows", rows.rows, kMaxIds);
  const CompactIndex index{read_words("coarse", coarse), read_words("fine", fine),
                           uint64_t(num_embeddings), uint64_t(fine.numel()), uint64_t(rows.rows)};
  require_shape("coarse", coarse, {divide_up(num_embeddings, kIdsPerCoarseWord)});
  return index;
}

[[noreturn]] inline void fail_damaged(const CompactIndex& index) {
  fail("coarse and fine are damaged: they point past the ", index.fine_words,
       " words of fine or the ", index.stored_rows, " stored rows");
}

}  // namespace tsg
