// The arguments that describe bags as torch's EmbeddingBag does.
#pragma once

#include "core/bags.h"
#include "device/checks.h"
#include "ops/call.h"

namespace tsg {

Mode parse_mode(Name name, const std::string& text);

// In an op's list of integers, a mode is either a value of Mode or one of these two.
inline constexpr int64_t kUnpooledMode = 3;
inline constexpr int64_t kResolvedMode = 4;

struct BagArguments {
  const Tensor& ids;  // [ids] with offsets, or [bags, ids a bag] without
  const OptionalTensor& offsets;
  const OptionalTensor& weights;  // shaped like ids
  std::optional<Mode> mode;       // none: no pooling, so each id is a bag, and ids has any shape
  bool include_last_offset;
  std::optional<int64_t> padding_idx;
  int64_t index = -1;         // the position in a list of features, for messages
  const char* key = nullptr;  // the feature's name, which messages prefer to `index`

  // Checks the shapes now, and queues the checks of the contents on `checks`. The result belongs to
  // `checks`, which may simplify it when it runs.
  const Bags& read(Call& call, Checks& checks, int64_t num_rows, DType dtype) const;

  // Like `read`, but leaves the range of the ids for the caller to check.
  Bags& read_but_trust_ids(Call& call, Checks& checks, int64_t num_rows, DType dtype) const;
};

// An op's list of integers cannot hold None, so a missing padding_idx is passed as -1.
inline std::optional<int64_t> listed_padding(int64_t value) {
  return value == kNoPadding ? std::nullopt : std::optional(value);
}

// The bags of many lookups, as the private ops take them. They are packed into two lists, because
// each list argument costs time. For each lookup, `arrays` has the ids, offsets and weights, and
// `layouts` has the table's position, the mode, include_last_offset and padding_idx. Resolved bags
// have their handle in place of the ids, and the number of their part in place of padding_idx.
class ListedBags {
 public:
  ListedBags(const std::vector<OptionalTensor>& arrays, const std::vector<int64_t>& layouts,
             size_t num_tables);

  int64_t size() const { return std::ssize(*layouts_) / kLayoutSize; }
  int64_t table(int64_t i) const { return (*layouts_)[i * kLayoutSize]; }
  bool has_ids(int64_t i) const { return (*arrays_)[i * kArrays].has_value(); }
  bool is_resolved(int64_t i) const { return (*layouts_)[i * kLayoutSize + 1] == kResolvedMode; }
  int64_t part(int64_t i) const { return (*layouts_)[i * kLayoutSize + 3]; }
  BagArguments operator[](int64_t i) const;

 private:
  static constexpr int64_t kArrays = 3;
  static constexpr int64_t kLayoutSize = 4;

  const std::vector<OptionalTensor>* arrays_;
  const std::vector<int64_t>* layouts_;
};

// Checks the lists of an op over features. Each feature must have an entry in ids, offsets and
// weights, whose lengths are passed here, and must name one of `num_tables` tables.
void require_features(const std::vector<int64_t>& feature_tables, size_t num_tables, size_t ids,
                      size_t offsets, size_t weights);

}  // namespace tsg
