// What a module looks up, and what one call's ids have been resolved to. Python holds handles.
#pragma once

#include <map>

#include "ops/handles.h"
#include "ops/stack_arguments.h"

namespace tsg {

// torch_sparsegrad/_tables/plan.py describes the fields.
struct Plan {
  struct Feature {
    int64_t matrix;
    std::optional<Mode> mode;  // none: a row for each id
    bool include_last_offset;
    std::optional<int64_t> padding_idx;
    int64_t hash_table = -1;  // its position among the call's, if it has one
    int64_t position = 0;     // in a stack's input
  };

  std::vector<Feature> features;
  // A stack's features share one input and one output, and it has a layout for each matrix. Without
  // layouts, each feature has an input and an output of its own.
  std::vector<SharedLayout> layouts;
  // By matrix: which features its last sharded lookup on a GPU pooled at their owners.
  std::map<int64_t, std::vector<bool>> last_pooled = {};
  char byte = 0;
};

// A stack's, as an exported model holds it.
Plan plan_of_layouts(const std::vector<std::string>& layouts, size_t matrices);

// The bags of one lookup: checked, copied, and with rows for ids. Its gradients use them as they
// are.
struct ResolvedBags {
  // Those of one feature, or of one of a stack's matrices.
  struct Part {
    int64_t matrix;
    int64_t num_rows;
    int64_t width;
    ScalarType type;
    int64_t output_rows;
    int64_t output_columns;
    Bags bags;
    std::shared_ptr<const StackedBags> stacked = nullptr;
    Indices input_positions = {};  // of a stack's entries, if they have weights
  };

  // A part with the gradient of its output. `memory` may come to own some of the result.
  Term term(Call& call, int64_t part, Name name, const Tensor& grad,
            std::vector<std::shared_ptr<void>>& memory) const;

  std::vector<Part> parts;
  int32_t device_index = -1;
  Shape stack_input;  // the shape of its ids
  std::vector<std::shared_ptr<void>> memory;
  char byte = 0;
};

}  // namespace tsg
