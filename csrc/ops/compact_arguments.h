// The arguments that describe a compacted table.
#pragma once

#include <algorithm>

#include "core/limits.h"
#include "device/device.h"
#include "index/compact_index.h"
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

// `missed` has the word of each of `count` calls of pool_compact. On CUDA this waits for the
// stream.
inline std::optional<int64_t> first_to_miss(const Call& call, int64_t* missed, int64_t count) {
  const std::vector<int64_t> words = download(call, Indices(missed, count));
  const auto found = std::ranges::find(words, 1);
  return found == words.end() ? std::nullopt : std::optional(found - words.begin());
}

[[noreturn]] inline void fail_damaged(const CompactIndex& index) {
  fail("coarse and fine are damaged: they point past the ", index.fine_words,
       " words of fine or the ", index.stored_rows, " stored rows");
}

}  // namespace tsg
