// A stack's input in which some features hold the keys of hash tables.
#pragma once

#include "ops/hash_arguments.h"
#include "ops/stack_arguments.h"

namespace tsg {

// For each feature, `feature_indexes` has the position of its hash index among the call's
// `num_indexes`, or -1 if the feature has no hash index.
class KeyedInput {
 public:
  KeyedInput(Call& call, const std::vector<int64_t>& feature_indexes, int64_t num_indexes,
             const Tensor& ids, const OptionalTensor& offsets) {
    const int64_t count = std::ssize(feature_indexes);
    require(count > 0, "feature_indexes is empty, but must name at least one feature");
    Checks checks(call);
    const StackInput input =
        StackArguments{ids, offsets, std::nullopt}.read(call, count, DType::kFloat32, checks);
    all_ids = input.bags.ids;
    columns = feature_columns(call, input, count);
    for (int64_t i = 0; i < count; ++i) {
      require(feature_indexes[i] >= -1 && feature_indexes[i] < num_indexes,
              Name("feature_indexes", i), " is ", feature_indexes[i], ", but there are ",
              num_indexes, " indexes");
    }
  }

  Indices all_ids;
  std::vector<KeyColumn> columns;
};

}  // namespace tsg
