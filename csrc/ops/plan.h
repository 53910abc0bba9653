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
    int64_t hash_table = -1;  // the position among the call's hash tables, or -1
    int64_t position = 0;     // in a stack's input
  };

  std::vector<Feature> features;
  // A stack has a layout for each matrix, and its features share one input and one output. If
  // `layouts` is empty, each feature has an input and an output of its own.
  std::vector<SharedLayout> layouts;
  // For each matrix, the features that the last sharded lookup on a GPU pooled at their owners. The
  // next lookup tries the same choice first, which saves a wait.
  std::map<int64_t, std::vector<bool>> last_pooled = {};
  // The byte that a handle aliases. See ops/handles.h.
  char byte = 0;
};

// Builds a stack's plan from the layout strings that an exported model holds.
Plan plan_of_layouts(const std::vector<std::string>& layouts, size_t matrices);

// The bags of one lookup, checked and copied, with table rows in place of ids. The gradient ops use
// them without checking them again.
struct ResolvedBags {
  // The bags of one feature, or of one matrix of a stack.
  struct Part {
    int64_t matrix;
    int64_t num_rows;
    int64_t width;
    ScalarType type;
    int64_t output_rows;
    int64_t output_columns;
    Bags bags;
    std::shared_ptr<const StackedBags> stacked = nullptr;
    Indices input_positions = {};  // in a stack with weights, each entry's place in the input
  };

  // Pairs a part with the gradient of its output. `memory` must outlive the result, as it may be
  // given arrays that the result points to.
  Term term(Call& call, int64_t part, Name name, const Tensor& grad,
            std::vector<std::shared_ptr<void>>& memory) const;

  std::vector<Part> parts;
  int32_t device_index = -1;
  Shape stack_input;  // the shape of a stack's input ids
  std::vector<std::shared_ptr<void>> memory;
  char byte = 0;
};

}  // namespace tsg
