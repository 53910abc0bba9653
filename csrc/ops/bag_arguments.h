// The arguments that describe bags as torch's EmbeddingBag does.
#pragma once

#include "core/bags.h"
#include "kernels/checks.h"
#include "ops/call.h"

namespace tsg {

Combiner parse_combiner(Name name, const std::string& text);

struct BagArguments {
  const Tensor& ids;  // [ids] with offsets, or [bags, ids a bag] without
  const OptionalTensor& offsets;
  const OptionalTensor& weights;  // shaped like ids
  Combiner combiner;
  bool include_last_offset;
  std::optional<int64_t> padding_idx;
  int64_t index = -1;  // the position in a list of features, for messages

  // Checks the shapes now. The contents are checked when `checks` runs, which owns the result, and
  // may simplify it.
  const Bags& read(Call& call, Checks& checks, int64_t num_rows, DType dtype) const;

  // The same, but the caller checks the ids.
  const Bags& read_but_trust_ids(Call& call, Checks& checks, int64_t num_rows, DType dtype) const;
};

// Lists cannot hold None for a number, so they spell it -1.
inline std::optional<int64_t> listed_padding(int64_t value) {
  return value == kNoPadding ? std::nullopt : std::optional(value);
}

// For an op over features: each has its three tensors, and names one of `num_tables` tables.
void require_features(const std::vector<int64_t>& feature_tables, size_t num_tables, size_t ids,
                      size_t offsets, size_t weights);

}  // namespace tsg
