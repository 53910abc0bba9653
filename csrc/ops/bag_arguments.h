// The arguments that describe bags as torch's EmbeddingBag does.
#pragma once

#include "core/bags.h"
#include "device/checks.h"
#include "ops/call.h"

namespace tsg {

Mode parse_mode(Name name, const std::string& text);

// In a list of numbers, a mode is Mode's value or one of these.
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
  const char* key = nullptr;  // or the feature's name

  // Checks the shapes now. The contents are checked when `checks` runs, which owns the result, and
  // may simplify it.
  const Bags& read(Call& call, Checks& checks, int64_t num_rows, DType dtype) const;

  // The same, but the caller checks the ids.
  Bags& read_but_trust_ids(Call& call, Checks& checks, int64_t num_rows, DType dtype) const;
};

// Lists cannot hold None for a number, so they spell it -1.
inline std::optional<int64_t> listed_padding(int64_t value) {
  return value == kNoPadding ? std::nullopt : std::optional(value);
}

// How the private ops take the bags of many lookups, in two lists, as each list costs time.
// `arrays` has the ids, offsets and weights of each. `layouts` has its table's position, its mode,
// include_last_offset and padding_idx. Resolved bags have their handle in place of the ids, and the
// number of their part in place of padding_idx.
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

// For an op over features: each has its three tensors, and names one of `num_tables` tables.
void require_features(const std::vector<int64_t>& feature_tables, size_t num_tables, size_t ids,
                      size_t offsets, size_t weights);

}  // namespace tsg
