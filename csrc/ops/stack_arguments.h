// The arguments that describe a stack: its layouts, and its input.
//
// An exported model holds each layout as text, which is a constant to every compiler and exporter.
// The text's form is frozen, and docs/ops.md describes it.
#pragma once

#include "device/checks.h"
#include "lookup/stack.h"
#include "ops/call.h"

namespace tsg {

using SharedLayout = std::shared_ptr<const StackLayout>;

// A StackFeature whose numbers have not been checked yet.
struct WideFeature {
  std::string name;
  int64_t position;
  int64_t column;
  int64_t first_row;
  int64_t rows;
  int64_t padding_id;
  Mode mode;
};

// make_layout and parse_layout both throw if the layout is not valid.
SharedLayout make_layout(Name name, int64_t num_inputs, int64_t num_columns, int64_t width,
                         const std::vector<WideFeature>& features);
SharedLayout parse_layout(Name name, const std::string& text);

// Checks that the layout fits a matrix of this size, and returns the layout to use. If the matrix
// holds only one table, and that table has holes, the layout is cut down to the matrix's rows. Such
// a layout therefore stays valid when the matrix changes size.
SharedLayout fit_layout(Name name, SharedLayout layout, int64_t rows,
                        std::optional<int64_t> width = std::nullopt);

// Checks that the layouts agree on the input, and write each column of the output exactly once.
void require_whole_output(const std::vector<SharedLayout>& layouts);

struct StackArguments {
  const Tensor& ids;  // [ids] with offsets, or [batch, features] without
  const OptionalTensor& offsets;
  const OptionalTensor& weights;  // shaped like ids

  // Checks everything but the ids' values. If `fault` is given, a GPU records bad offsets there and
  // does not wait. `checks` must outlive the result, as it may own the result's memory.
  StackInput read(Call& call, int64_t features, DType dtype, Checks& checks,
                  Fault* fault = nullptr) const;
};

// Checks that `grad` has the shape of the stack's whole output.
void require_output_shape(const Matrix& grad, const StackLayout& layout, const StackInput& input);

}  // namespace tsg
