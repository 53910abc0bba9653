// A stack's input in which some features hold the keys of hash tables.
#pragma once

#include "ops/hash_arguments.h"
#include "ops/stack_arguments.h"

namespace tsg {

// For each feature, `feature_indexes` has the position of its hash index among the call's
// `num_indexes`, or -1 if the feature has no hash index. `column` may be called once `log` has
// given its verdict.
class KeyedInput {
 public:
  KeyedInput(Call& call, const std::vector<int64_t>& feature_indexes, int64_t num_indexes,
             const Tensor& ids, const OptionalTensor& offsets, FaultLog& log)
      : checks_(call),
        input_(StackArguments{ids, offsets, std::nullopt}.read(
            call, count_of(feature_indexes, num_indexes), DType::kFloat32, checks_, log.record())),
        columns_(call, input_, std::ssize(feature_indexes), log.reads()) {}

  Indices all_ids() const { return input_.bags.ids; }
  KeyColumn column(int64_t feature) const { return columns_[feature]; }

 private:
  static int64_t count_of(const std::vector<int64_t>& feature_indexes, int64_t num_indexes) {
    const int64_t count = std::ssize(feature_indexes);
    require(count > 0, "feature_indexes is empty, but must name at least one feature");
    for (int64_t i = 0; i < count; ++i) {
      require(feature_indexes[i] >= -1 && feature_indexes[i] < num_indexes,
              Name("feature_indexes", i), " is ", feature_indexes[i], ", but there are ",
              num_indexes, " indexes");
    }
    return count;
  }

  Checks checks_;
  StackInput input_;
  FeatureColumns columns_;
};

}  // namespace tsg
